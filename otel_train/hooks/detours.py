"""Hooks a function in place, by giving it other code for a while.

It stays the same object. A replacement would be missed by `from torch.distributed import barrier`,
and would be a stranger to pickle, to `torch.export` and to every table that has functions as keys.
"""

import functools
import inspect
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


def divert(function: FunctionType, make: Callable[[Any], Any]) -> Callable[[], None]:
    """Lead the calls of `function` to `make(a copy of it)`. Return what undoes that."""
    code, keywords = function.__code__, function.__kwdefaults__
    copy = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = keywords
    functools.update_wrapper(copy, function)
    # `inspect` follows `__wrapped__` to the signature and the source.
    if (inner := vars(function).get("__wrapped__")) is None:
        del copy.__wrapped__  # type: ignore[attr-defined]
    else:
        copy.__wrapped__ = inner  # type: ignore[attr-defined]
    target = make(copy)
    vars(function).setdefault("__wrapped__", copy)
    # In this order, and back in the other, as any thread may call it in between.
    function.__kwdefaults__ = {**(keywords or {}), _TARGET: target}
    function.__code__ = detour = _code(len(code.co_freevars))

    def undo() -> None:
        if function.__code__ is detour:
            function.__code__ = code
            function.__kwdefaults__ = keywords
            if inner is None:
                del function.__wrapped__  # type: ignore[attr-defined]

    return undo


@functools.cache
def _code(cells: int) -> CodeType:
    """Python takes new code only if it has as many free variables as the function has cells."""
    names: dict[str, Any] = {}
    source = _SOURCE.format(cells=", ".join(f"_{n}" for n in range(cells)), target=_TARGET)
    exec(compile(source, f"{__file__}:detour", "exec"), names)
    code: CodeType = names["outer"](*range(cells)).__code__
    skip_code(code)
    return code
