"""Patches replace functions of torch for a while, in a way that `torch.compile` does not see.

The wrappers are plain functions, because wrapt's cost about twice as much in each module's call.
"""

import functools
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol, TypeVar

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.eval_frame import skip_code
from torch.compiler import is_dynamo_compiling

from otel_train.base import imports
from otel_train.base.guard import contain
from otel_train.hooks import detours, missing
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record

F = TypeVar("F", bound=Callable[..., Any])
Begin = Callable[..., Record | None]
End = Callable[[LoopMachine, Record, BaseException | None], None]

_MISSING = object()
_NOT_THE_USERS = frozenset({*sys.stdlib_module_names, "torch", "numpy", "sympy", "otel_train"})


class InnerCalls(Protocol):
    """In an inspected step, this times the modules that other modules call."""

    def enter(self, module: Any) -> int | None: ...

    def leave(self, depth: int) -> None: ...


class _Threads(threading.local):
    machine: LoopMachine | None = None
    """Only a thread that runs an instrumented call has a machine. In others patches do nothing."""
    takes_calls: LoopMachine | InnerCalls | None = None
    """Who is told of a module's call: the machine, if it is an outermost one. Inside a module this
    is None, so inner calls cost one look-up, unless the step is inspected."""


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
    """Return this thread's machine, or that of the thread whose backward pass it runs."""
    if threads.machine is not None:
        return threads.machine
    machines = in_backward[:]
    return machines[0] if len(machines) == 1 and torch._C._current_graph_task_id() != -1 else None


def timed(original: F, begin: Begin, end: End = LoopMachine.end) -> F:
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


def unhooked(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `original`, so that the hooks see nothing of what it does."""

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        before = threads.machine, threads.takes_calls
        threads.machine = threads.takes_calls = None
        try:
            return original(*args, **kwargs)
        finally:
            threads.machine, threads.takes_calls = before

    return call


class _Replacement:
    """A replacement gives the name to `make(original)`, from `on` until `off`."""

    def __init__(self, owner: Any, name: str, original: Any, make: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._original = owner, name, original
        self._wrapper = wrapper = make(original)
        self._before: Any = _MISSING
        if isinstance(owner, ModuleType) and getattr(wrapper, "__wrapped__", 0) is original:
            # Where pickle finds it, as when Ray sends a function that has imported it by name.
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name

    def fits(self, original: Any) -> bool:
        return original is self._original

    def on(self) -> None:
        self._before = vars(self._owner).get(self._name, _MISSING)
        setattr(self._owner, self._name, self._wrapper)

    def off(self) -> None:
        # If somebody has wrapped our wrapper, it stays, and does nothing.
        if vars(self._owner).get(self._name) is self._wrapper:
            if self._before is _MISSING:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._before)


_Patch = _Replacement | detours.Detour


class Patches:
    """These hooks are in place until `close` puts the originals back."""

    def __init__(self, *, reused: bool = False) -> None:
        """If `reused`, the same hooks are asked for after each `close`, and are made only once."""
        self._undo: list[Callable[[], object]] = []
        self._made: dict[tuple[Any, str], _Patch] | None = {} if reused else None
        self._in_use: set[tuple[Any, str]] = set()

    def callback(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def close(self) -> None:
        self._in_use.clear()
        while self._undo:
            try:
                self._undo.pop()()
            except BaseException:
                self.close()
                raise

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> bool:
        """Lead the calls of `owner.name` to `make(original)`. Return False if there is none."""
        original: Any = getattr(owner, name, None)
        # A second hook on the same name is made each time.
        made = None if self._made is None or (owner, name) in self._in_use else self._made
        patch = made.get((owner, name)) if made else None
        if patch is None or not patch.fits(original):
            if original is None:
                _note_absent(owner, name)
                return False
            if isinstance(owner, ModuleType) and detours.is_possible(original):
                patch = detours.Detour(original, make)
            else:
                patch = _Replacement(owner, name, original, make)
        if made is not None:
            made[owner, name] = patch
            self._in_use.add((owner, name))
        self._use(patch)
        return True

    def replace(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """Give that name to `make(original)`, and leave the original as it is."""
        if (original := getattr(owner, name, None)) is None:
            _note_absent(owner, name)
        else:
            self._use(_Replacement(owner, name, original, make))

    def time(self, owner: Any, name: str, begin: Begin, end: End = LoopMachine.end) -> None:
        self.wrap(owner, name, functools.partial(timed, begin=begin, end=end))

    def after(self, owner: Any, name: str, listener: Callable[..., None]) -> bool:
        return self.wrap(owner, name, lambda original: followed(original, listener))

    def apply(self, patch: Callable[..., None], *arguments: Any) -> None:
        """Call `patch` with these patches. If it fails, all the others still apply."""
        patch_name = getattr(patch, "func", patch).__module__
        try:
            patch(self, *arguments)
        except AttributeError as error:
            missing.note(f"{getattr(error.obj, '__name__', patch_name)}.{error.name}")
        except Exception as error:
            contain(patch_name, error)

    def either(self, owner: Any, *names: str) -> list[str]:
        """Return the names that `owner` has, of those that versions give to one function."""
        return [name for name in names if hasattr(owner, name)] or [names[0]]

    def when_imported(self, name: str, patch: Callable[["Patches", Any], None]) -> None:
        """Patch a module now or when the user imports it, so that we never pay for its import."""
        if imports.is_imported(name):
            self.apply(patch, sys.modules[name])
            return
        if name not in _awaited:
            imports.after_import(name, functools.partial(_imported, name))
        _awaited[name] = functools.partial(self.apply, patch)
        self.callback(functools.partial(_awaited.__setitem__, name, None))

    def _use(self, patch: _Patch) -> None:
        self._undo.append(patch.off)
        patch.on()


_awaited: dict[str, Callable[[Any], None] | None] = {}


def awaited_modules() -> list[str]:
    return [name for name, patch in _awaited.items() if patch is not None]


def is_users(module_name: str) -> bool:
    return module_name.partition(".")[0] not in _NOT_THE_USERS


def _imported(name: str, module: Any) -> None:
    if (patch := _awaited.pop(name, None)) is not None:
        patch(module)


def _note_absent(owner: Any, name: str) -> None:
    within = f"{owner.__module__}." if isinstance(owner, type) else ""
    missing.note(f"{within}{getattr(owner, '__name__', owner)}.{name}")
