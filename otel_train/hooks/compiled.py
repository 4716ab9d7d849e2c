"""Hooks for torch.compile: the time that it takes, and the calls of compiled functions."""

import re
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch._dynamo import convert_frame, eval_frame
from torch._dynamo.callback import CompilationCallbackHandler
from torch._dynamo.variables import nn_module

from otel_train import schema
from otel_train.hooks.modules import modules
from otel_train.hooks.patching import Patches, current_machine, safely, threads, uncompiled
from otel_train.hooks.unseen import process_groups, watch
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record
from otel_train.runtime.guard import contained
from otel_train.sensors.places import Place


class _Call:
    """The call of a compiled function: a forward pass, unless it steps an optimizer."""

    def __init__(
        self, frame: FrameType, function: Callable[..., Any], machine: LoopMachine
    ) -> None:
        self.frame = frame
        self.function = function
        self._machine = machine
        self._handled = sys.exc_info()[1]
        self._forward = modules.begin_forward(machine, function)

    def end(self) -> None:
        machine, forward, error = self._machine, self._forward, sys.exc_info()[1]
        error = None if error is self._handled else error
        if error is None and self.function in _stepping:
            machine.end_compiled_step(id(self.function), forward)
        elif forward is not None:
            machine.end(forward, error)


class _Open(threading.local):
    compilation: tuple[LoopMachine, Record] | None = None
    call: _Call | None = None
    """That of the outermost compiled function."""


_open = _Open()
_stepping: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()
"""Compiled functions that step an optimizer. Its hooks are compiled away in them."""


def install(patches: Patches) -> None:
    # Not the registered callbacks, which `torch.compiler.reset` throws away.
    patches.after(CompilationCallbackHandler, "run_start_callbacks", _begin_compilation)
    patches.after(CompilationCallbackHandler, "run_end_callbacks", _end_compilation)
    # torch 2.6 has no `s` at its end.
    reasons = "get_and_maybe_log_recompilation_reason"
    for name in patches.either(convert_frame, f"{reasons}s", reasons):
        patches.after(convert_frame, name, _note_recompile)
    # Dynamo goes straight to a module's `forward` only if it knows its `__call__`. Otherwise it
    # would trace ours, and compile again as soon as that is gone.
    patches.replace(nn_module, "unpatched_nn_module_call", lambda _: torch.nn.Module.__call__)
    # A compiled function has no hooks, but calls this once as it starts and once as it ends.
    patches.wrap(eval_frame, "set_skip_guard_eval_unsafe", _marking_calls)


def is_running() -> bool:
    """Whether this thread is in a compiled function."""
    return _open.call is not None


def _begin_compilation(*_: Any, **__: Any) -> None:
    machine = current_machine()
    if machine is not None and (record := machine.begin(schema.COMPILE)) is not None:
        _open.compilation = (machine, record)


def _end_compilation(*_: Any, **__: Any) -> None:
    watch.compiled()
    if _open.compilation is not None:
        (machine, record), _open.compilation = _open.compilation, None
        machine.end(record)


def _note_recompile(reasons: list[str], entries: Any, frame: Any, /, *_: Any, **__: Any) -> None:
    if reasons and (machine := current_machine()) is not None:
        code = frame.f_code
        # A reason starts with the number of the graph, and may go on with advice and a stack.
        guard = re.sub(r"^[\d/]+: ", "", reasons[0]).partition("\n")[0].partition("  #")[0]
        machine.recompiled(Place(code.co_filename, code.co_firstlineno, code.co_name, None), guard)


def _marking_calls(original: Callable[..., Any]) -> Callable[..., Any]:
    @uncompiled
    def mark(*args: Any) -> Any:
        if _open.call is not None or threads.machine is not None:
            safely(_mark, sys._getframe(1))
        return original(*args)

    return mark


def _mark(caller: FrameType) -> None:
    call, machine = _open.call, threads.machine
    if caller is watch.frame and watch.end_call() and machine is not None:
        _hide_waits(machine, call.function if call else None)
    if call is not None and caller is call.frame:
        _open.call = None
        threads.outside_modules = machine
        call.end()
        return
    outermost, distributed = call is None and threads.outside_modules, process_groups()
    if machine is None or not (outermost or distributed):
        return
    names = caller.f_locals
    starts = "fn" in names and "prior_skip_guard_eval_unsafe" not in names
    if starts and isinstance(names.get("self"), eval_frame.OptimizeContext):
        if outermost:
            _open.call = _Call(caller, names["fn"], machine)
            threads.outside_modules = None
        if distributed and watch.begin_call(caller, names["fn"]):
            _hide_waits(machine, names["fn"])


def _hide_waits(machine: LoopMachine, function: Callable[..., Any] | None) -> None:
    machine.hide_waits(*([schema.OPTIMIZER_STEP] if function in _stepping else []))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def note_optimizer_step() -> None:
    """For code that Dynamo traces. It runs this there and then, and leaves it out of the graph."""
    with contained("a torch hook"):
        if _open.call is not None:
            _stepping.add(_open.call.function)
