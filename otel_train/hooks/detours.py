"""A detour hooks a function in place, by giving it other code for a while.

It stays the same object. A replacement would be missed by `from torch.distributed import barrier`,
and would be a stranger to pickle, to `torch.export` and to every table that has functions as keys.
"""

import functools
import inspect
import linecache
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from torch._dynamo.eval_frame import skip_code

_TARGET = "_otel_train_target"
_DEFERS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SOURCE = """
def outer({cells}):
    def detour(*args, {target}, **kwargs):
        if False:
            [{cells}]
        return {target}(*args, **kwargs)
    return detour
"""


def is_possible(function: Any) -> bool:
    return type(function) is FunctionType and not function.__code__.co_flags & _DEFERS


def is_diverted(function: FunctionType) -> bool:
    return _TARGET in function.__code__.co_varnames


class Detour:
    """A detour leads the calls of `function` to `make(a copy of it)`, from `on` until `off`."""

    def __init__(self, function: FunctionType, make: Callable[[Any], Any]) -> None:
        self._function: Any = function
        self._code, self._keywords = function.__code__, function.__kwdefaults__
        self._inner = vars(function).get("__wrapped__")
        self._copy = _copy(function)
        self._detour = _code(len(self._code.co_freevars))
        self._target = make(self._copy)

    def fits(self, function: Any) -> bool:
        """Return whether the function is still the one that this detour was made for."""
        same = function is self._function and function.__defaults__ is self._copy.__defaults__
        return (
            same and function.__code__ is self._code and function.__kwdefaults__ is self._keywords
        )

    def on(self) -> None:
        function = self._function
        # `inspect` follows this to the signature and the source.
        function.__wrapped__ = self._inner or self._copy
        # In this order, and back in the other, as any thread may call it in between.
        function.__kwdefaults__ = {**(self._keywords or {}), _TARGET: self._target}
        function.__code__ = self._detour

    def off(self) -> None:
        if (function := self._function).__code__ is self._detour:
            function.__code__ = self._code
            function.__kwdefaults__ = self._keywords
            if self._inner is None:
                del function.__wrapped__


def _copy(function: FunctionType) -> FunctionType:
    parts = (function.__code__, function.__globals__, None, function.__defaults__)
    copy = FunctionType(*parts, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    copy.__dict__ = dict(vars(function))
    return copy


@functools.cache
def _code(cells: int) -> CodeType:
    """Python takes new code only if it has as many free variables as the function has cells."""
    names: dict[str, Any] = {}
    source = _SOURCE.format(cells=", ".join(f"_{n}" for n in range(cells)), target=_TARGET)
    file = f"{__file__}:detour"
    # A traceback would else show the line of that number in the hooked function's module.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), names)
    code: CodeType = names["outer"](*range(cells)).__code__
    skip_code(code)
    return code
