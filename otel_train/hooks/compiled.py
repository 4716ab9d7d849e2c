"""Hooks for torch.compile: the time that it takes, and the calls of compiled functions."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._dynamo.callback import CompilationCallbackHandler
from torch._dynamo.variables import nn_module

from otel_train import schema
from otel_train.hooks.finder import Finder
from otel_train.hooks.patching import Patches, current_finder, safely, threads, uncompiled
from otel_train.record.records import Record
from otel_train.runtime.guard import contained


class _Call:
    """The call of a compiled function: a forward pass, unless it steps an optimizer."""

    def __init__(self, frame: FrameType, function: Callable[..., Any], finder: Finder) -> None:
        self.frame = frame
        self.function = function
        self._finder = finder
        self._handled = sys.exc_info()[1]
        self._forward = finder.begin_forward(function)

    def end(self) -> None:
        finder, forward, error = self._finder, self._forward, sys.exc_info()[1]
        error = None if error is self._handled else error
        if error is None and self.function in _stepping:
            self._end_as_step()
        elif forward is not None:
            finder.end_forward(forward, error)

    def _end_as_step(self) -> None:
        finder, forward = self._finder, self._forward
        if forward is not None and forward in finder.recorder.stack:
            # Only the first call shows what a function does, so its span was opened as a forward.
            forward.name = schema.OPTIMIZER_STEP
            if finder.structure.iteration is not None:
                finder.structure.iteration.stepped = forward
            finder.end(forward, None)
            finder.end_update()
        elif (step := finder.begin_step(self.function)) is not None:
            # The function is a whole update, and its step is what came after the backward pass.
            if (backward := finder.last_backward) is not None:
                step.start_ns, step.start_mark = backward.end_ns, backward.end_mark
            finder.end(step, None)


class _Open(threading.local):
    compilation: tuple[Finder, Record] | None = None
    call: _Call | None = None
    """That of the outermost compiled function."""


_open = _Open()
_stepping: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()
"""Compiled functions that step an optimizer. Its hooks are compiled away in them."""


def install(patches: Patches) -> None:
    # Not the registered callbacks, which `torch.compiler.reset` throws away.
    patches.wrap(CompilationCallbackHandler, "run_start_callbacks", _then(_begin_compilation))
    patches.wrap(CompilationCallbackHandler, "run_end_callbacks", _then(_end_compilation))
    # Dynamo goes straight to a module's `forward` only if it knows its `__call__`. Otherwise it
    # would trace ours, and compile again as soon as that is gone.
    patches.wrap(nn_module, "unpatched_nn_module_call", lambda _: torch.nn.Module.__call__)
    # A compiled function has no hooks, but calls this once as it starts and once as it ends.
    patches.wrap(eval_frame, "set_skip_guard_eval_unsafe", _marking_calls)


def _then(ours: Callable[[], None]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def make(original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def run(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            with contained("a torch hook"):
                ours()

        return run

    return make


def _begin_compilation() -> None:
    finder = current_finder()
    if finder is not None and (record := finder.begin(schema.COMPILE)) is not None:
        _open.compilation = (finder, record)


def _end_compilation() -> None:
    if _open.compilation is not None:
        (finder, record), _open.compilation = _open.compilation, None
        finder.end(record, None)


def _marking_calls(original: Callable[..., Any]) -> Callable[..., Any]:
    @uncompiled
    def mark(*args: Any) -> Any:
        if _open.call is not None or threads.outside_modules is not None:
            safely(_mark, sys._getframe(1))
        return original(*args)

    return mark


def _mark(caller: FrameType) -> None:
    if (call := _open.call) is not None:
        if caller is call.frame:
            _open.call = None
            threads.outside_modules = threads.finder
            call.end()
        return
    names, finder = caller.f_locals, threads.outside_modules
    starts = "fn" in names and "prior_skip_guard_eval_unsafe" not in names
    if finder is not None and starts and isinstance(names.get("self"), eval_frame.OptimizeContext):
        _open.call = _Call(caller, names["fn"], finder)
        threads.outside_modules = None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def note_optimizer_step() -> None:
    """For code that Dynamo traces. It runs this there and then, and leaves it out of the graph."""
    with contained("a torch hook"):
        if _open.call is not None:
            _stepping.add(_open.call.function)
