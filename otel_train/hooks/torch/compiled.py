"""These hooks report the time that torch.compile takes, and the calls of compiled functions.

torch has no public hook for either. So each hook here checks the private names that it needs, and
stays off if they differ.
"""

import re
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch._dynamo import eval_frame

from otel_train.base import schema
from otel_train.base.guard import contained
from otel_train.hooks import missing
from otel_train.hooks.patching import Patches, current_machine, safely, threads, uncompiled
from otel_train.hooks.torch import inspection
from otel_train.hooks.torch.modules import modules
from otel_train.hooks.torch.unseen import process_groups, watch
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record
from otel_train.sensors.places import Place

_MARKER = "set_skip_guard_eval_unsafe"
_SET_AT_START = "prior_skip_guard_eval_unsafe"
"""The wrapper's variable that gets the result of its first call of `_MARKER`."""


class _Call:
    """The outermost call of a compiled function is a forward pass, unless it steps an optimizer.

    In an inspected step, a call inside a module also has one of these, so that nothing in it is
    timed.
    """

    def __init__(
        self, frame: FrameType, function: Callable[..., Any], machine: LoopMachine
    ) -> None:
        self.frame = frame
        self.function = function
        self._machine = machine
        self._handled = sys.exc_info()[1]
        self.takes_calls = threads.takes_calls
        self._is_outermost = self.takes_calls is machine
        self._forward = modules.begin_forward(machine, function) if self._is_outermost else None
        self._leave = inspection.begin_compiled(machine, function) if inspection.steps else None

    def end(self) -> None:
        if self._leave is not None:
            self._leave()
        if not self._is_outermost:
            return
        machine, forward, error = self._machine, self._forward, sys.exc_info()[1]
        error = None if error is self._handled else error
        if error is None and self.function in _stepping:
            machine.optimizers.end_compiled_step(id(self.function), forward)
        elif forward is not None:
            machine.end(forward, error)


class _Open(threading.local):
    compilation: tuple[LoopMachine, Record] | None = None
    call: _Call | None = None
    """The open call of the outermost compiled function."""


_open = _Open()
_stepping: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()
"""Compiled functions that step an optimizer. Its hooks are compiled away in them."""


def install(patches: Patches) -> None:
    for name, patch in (
        ("torch._dynamo.callback", _time_compilations),
        ("torch._dynamo.convert_frame", _note_recompiles),
        ("torch._dynamo.variables.nn_module", _hide_module_hook),
        ("torch._dynamo.eval_frame", _time_calls),
    ):
        if name in sys.modules:
            patches.apply(patch, sys.modules[name])
        else:
            missing.note(name)


def _time_compilations(patches: Patches, module: Any) -> None:
    # Not the registered callbacks, which `torch.compiler.reset` throws away. The end is hooked
    # first, so that no span is begun that nothing would end.
    handler = module.CompilationCallbackHandler
    if patches.after(handler, "run_end_callbacks", _end_compilation):
        patches.after(handler, "run_start_callbacks", _begin_compilation)


def _note_recompiles(patches: Patches, module: Any) -> None:
    patches.after(module, "get_and_maybe_log_recompilation_reasons", _note_recompile)


def _hide_module_hook(patches: Patches, module: Any) -> None:
    # Dynamo goes straight to a module's `forward` only if it knows its `__call__`. Otherwise it
    # would trace ours, and compile again as soon as that is gone.
    patches.replace(module, "unpatched_nn_module_call", lambda _: torch.nn.Module.__call__)


def _time_calls(patches: Patches, module: Any) -> None:
    """torch's wrapper of a compiled function calls `_MARKER` as it starts, and as it ends.

    Wrapping what `torch.compile` returns would be plainer. But it would change the user's object,
    and miss every function that was decorated before tracing began.
    """
    constants = module._TorchDynamoContext.__call__.__code__.co_consts
    wrappers = [each for each in constants if _MARKER in getattr(each, "co_names", ())]
    variables = [{*each.co_varnames, *each.co_freevars, *each.co_cellvars} for each in wrappers]
    if module.OptimizeContext and any(each >= {"self", "fn", _SET_AT_START} for each in variables):
        patches.wrap(module, _MARKER, _marking_calls)
    else:
        missing.note(f"{module.__name__}._TorchDynamoContext.__call__")


def is_running() -> bool:
    """Return whether this thread is in a compiled function."""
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
        machine.recompiled(Place.start_of(code), guard)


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
    # torch's wrapper can raise just before its second call, and is then no longer on the stack.
    if call is not None and (caller is call.frame or not _is_inside(caller, call.frame)):
        _open.call, threads.takes_calls = None, machine and call.takes_calls
        call.end()
        if caller is call.frame:
            return
        call = None
    outermost, distributed = call is None and threads.takes_calls, process_groups()
    if machine is None or not (outermost or distributed):
        return
    names = caller.f_locals
    starts = "fn" in names and _SET_AT_START not in names
    if starts and isinstance(names.get("self"), eval_frame.OptimizeContext):
        if outermost:
            _open.call = _Call(caller, names["fn"], machine)
            threads.takes_calls = None
        if distributed and watch.begin_call(caller, names["fn"]):
            _hide_waits(machine, names["fn"])


def _is_inside(frame: FrameType, outer: FrameType) -> bool:
    return any(each is outer for each, _ in traceback.walk_stack(frame))


def _hide_waits(machine: LoopMachine, function: Callable[..., Any] | None) -> None:
    machine.waits.hide(*([schema.OPTIMIZER_STEP] if function in _stepping else []))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def note_optimizer_step() -> None:
    """Note that the traced function steps. Dynamo runs this, and leaves it out of the graph."""
    with contained("a torch hook"):
        if _open.call is not None:
            _stepping.add(_open.call.function)
