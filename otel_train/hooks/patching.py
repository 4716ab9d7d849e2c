"""Replaces functions of torch for a while, in a way that `torch.compile` does not see."""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import torch
import wrapt
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.eval_frame import skip_code
from torch.compiler import is_dynamo_compiling

from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record
from otel_train.runtime.guard import contain, contained

F = TypeVar("F", bound=Callable[..., Any])
Begin = Callable[..., Record | None]
End = Callable[[LoopMachine, Record, BaseException | None], None]

_MISSING = object()
_NOT_THE_USERS = frozenset({*sys.stdlib_module_names, "torch", "numpy", "sympy", "otel_train"})


class _Threads(threading.local):
    machine: LoopMachine | None = None
    """Set in the threads that run an instrumented call. In all others the patches do nothing."""
    outside_modules: LoopMachine | None = None
    """The same, but None during a module's call, so that the calls inside it cost one look-up."""


threads = _Threads()
in_backward: list[LoopMachine] = []
"""The machines of the threads that are waiting for the autograd engine."""


def uncompiled(function: F) -> F:
    """Keep Dynamo from compiling `function` as a frame. What it calls may still be compiled."""
    skip_code(function.__code__)
    return function


@uncompiled
def safely(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call code of ours from a patch: hidden from Dynamo, and with its faults contained."""
    # What `torch.compiler.disable` does, at a fraction of the cost.
    dynamo = set_eval_frame(None)
    try:
        return function(*args, **kwargs)
    except Exception as error:
        contain("a torch hook", error)
        return None
    finally:
        if dynamo is not None:
            set_eval_frame(dynamo)


@uncompiled
def current_machine() -> LoopMachine | None:
    """This thread's machine, or that of the thread whose backward pass it runs, as on a GPU."""
    if threads.machine is not None:
        return threads.machine
    machines = in_backward[:]
    return machines[0] if len(machines) == 1 and torch._C._current_graph_task_id() != -1 else None


def timed(
    original: F,
    begin: Begin,
    end: End = LoopMachine.end,
    on_result: Callable[[LoopMachine, Any], None] | None = None,
) -> F:
    """Wrap `original` in the record that `begin(machine, *args, **kwargs)` opens, if any."""

    @functools.wraps(original)
    @uncompiled
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        machine = threads.machine or current_machine()
        record = machine and safely(begin, machine, *args, **kwargs)
        if machine is None or record is None:
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            safely(end, machine, record, error)
            raise
        if on_result is not None:
            safely(on_result, machine, result)
        safely(end, machine, record, None)
        return result

    return wrapper  # type: ignore[return-value]


def followed(original: F, listener: Callable[..., None]) -> F:
    """Wrap `original`, so that `listener` gets its result and then its arguments."""

    @functools.wraps(original)
    @uncompiled
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not is_dynamo_compiling():
            safely(listener, result, *args, **kwargs)
        return result

    return wrapper  # type: ignore[return-value]


class Patches(ExitStack):
    """The replacements that are in place. Closing it puts the originals back."""

    def __init__(self) -> None:
        super().__init__()
        self._aliased: dict[int, tuple[Any, Any]] = {}

    def wrap(
        self, owner: Any, name: str, make: Callable[[Any], Any], *, aliases: bool = False
    ) -> None:
        """Replace `owner.name`, if this version has it, by `make(original)`.

        With `aliases`, also in the modules that did `from owner import name`.
        """
        original = getattr(owner, name, None)
        if original is not None:
            wrapper = make(original)
            self._replace(owner, name, wrapper)
            if aliases:
                self._aliased[id(original)] = (original, wrapper)

    def time(
        self,
        owner: Any,
        name: str,
        begin: Begin,
        end: End = LoopMachine.end,
        *,
        aliases: bool = False,
    ) -> None:
        self.wrap(owner, name, lambda original: timed(original, begin, end), aliases=aliases)

    def after(self, owner: Any, name: str, listener: Callable[..., None]) -> None:
        self.wrap(owner, name, lambda original: followed(original, listener))

    def when_imported(self, name: str, patch: Callable[["Patches", Any], None]) -> None:
        """Patch a module now or when the user imports it, so that we never pay for its import."""
        if name in sys.modules:
            patch(self, sys.modules[name])
            return
        if name not in _awaited:
            wrapt.register_post_import_hook(functools.partial(_imported, name), name)
        _awaited[name] = functools.partial(patch, self)
        self.callback(_awaited.__setitem__, name, None)

    def patch_aliases(self) -> None:
        for name, module in list(sys.modules.items()):
            if type(module) is ModuleType and name.partition(".")[0] not in _NOT_THE_USERS:
                for alias, value in list(vars(module).items()):
                    if type(value) is FunctionType and id(value) in self._aliased:
                        self._replace(module, alias, self._aliased[id(value)][1])

    def _replace(self, owner: Any, name: str, wrapper: Any) -> None:
        self.callback(_restore, owner, name, wrapper, vars(owner).get(name, _MISSING))
        setattr(owner, name, wrapper)


_awaited: dict[str, Callable[[Any], None] | None] = {}


def _imported(name: str, module: Any) -> None:
    with contained(f"the hooks for {name}"):
        if (patch := _awaited.pop(name, None)) is not None:
            patch(module)


def _restore(owner: Any, name: str, wrapper: Any, original: Any) -> None:
    # If somebody has wrapped our wrapper, it stays, and does nothing.
    if vars(owner).get(name) is wrapper:
        if original is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
