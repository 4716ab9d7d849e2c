"""An inspected step decides what can be measured, and takes the events of the other hooks."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.utils.checkpoint
from torch._dynamo.utils import counters

from otel_train.base import schema, skips
from otel_train.base.guard import contained
from otel_train.hooks import detours
from otel_train.hooks.patching import Patches, current_machine, followed, threads
from otel_train.hooks.torch.inspection import graphs
from otel_train.hooks.torch.inspection.setup import SetupProbe
from otel_train.hooks.torch.inspection.timer import ModuleTimer, has_private_names
from otel_train.record.inspected import Inspected
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Iteration, Record

Leave = Callable[[], None]


class Step:
    """The machine makes one before an inspected step, and ends it with `finish` or `abandon`."""

    def __init__(self, machine: LoopMachine) -> None:
        self._machine = machine
        self.seen = Inspected()
        self.setup = SetupProbe(machine)
        self.timer = ModuleTimer(self.seen, machine.clock)
        self.passes: list[graphs.Pass] = []
        """The open backward passes, the outermost first."""
        self.has_mixed_graph = False
        self._patches = Patches()
        steps[machine] = self
        # Two threads could not undo their patches in order.
        if len(steps) == 1:
            self._watch_new_hooks()
            if frame := getattr(torch.utils.checkpoint, "_CheckpointFrame", None):
                self._patches.after(frame, "__init__", self._note_checkpoint)

    def finish(self, iteration: Iteration) -> Inspected | None:
        self.abandon()
        with contained("an inspected step"):
            self.timer.names.settle()
            self.seen.setup = self.setup.finish(iteration)
            return self.seen
        return None

    def abandon(self) -> None:
        steps.pop(self._machine, None)
        with contained("an inspected step"):
            self._patches.close()
            while self.passes:
                self.passes.pop().end()
            self.timer.close()

    def phase(self, name: str) -> Record | None:
        """Return the open record of this phase of the step, if its modules can be timed."""
        machine, clock = self._machine, self._machine.clock
        if machine.inside() is not name or machine.validation is not None:
            return None
        if not has_private_names():
            self.seen.skipped.add(skips.OTHER_TORCH)
        elif torch._C._autograd._profiler_enabled():
            self.seen.skipped.add(skips.PROFILER)
        elif clock.untimed_device or (clock.timeline is not None and not clock.times_spans):
            self.seen.skipped.add(skips.UNTIMED_DEVICE)
        else:
            return machine.open_phase(name)
        return None

    def _watch_new_hooks(self) -> None:
        """The method stays the same object, as a tensor's subclass may look it up in a table."""
        register: Any = torch.Tensor.register_hook
        # Compiled code may have a guard on the method's code.
        if detours.is_possible(register) and not counters.get("frames"):
            detour = detours.Detour(register, lambda copy: followed(copy, self._note_hook))
            self._patches.callback(detour.off)
            detour.on()

    def _note_hook(self, handle: Any, tensor: Any, /, *_: Any, **__: Any) -> None:
        if current_machine() is self._machine and self.timer.is_open:
            self.timer.hooks.watch_tensor(handle.hooks_dict_ref())

    def _note_checkpoint(self, _: None, frame: Any, /, *__: Any, **___: Any) -> None:
        """Whichever node first needs a value sets off the recomputation, which is not its own."""
        if current_machine() is self._machine and self.timer.is_open:
            frame.recompute_fn = self.timer.recomputing(frame.recompute_fn)


steps: dict[LoopMachine, Step] = {}
"""The open inspected steps. The other hooks call the functions below only if there is one."""


def begin_call(machine: LoopMachine, module: Any, args: Any, kwargs: Any) -> Leave | None:
    """An outermost module is called."""
    if (step := steps.get(machine)) is None or machine.inside() is not schema.FORWARD:
        return None
    if machine.validation is None:
        with contained("an inspected step"):
            step.setup.note_call(module, args, kwargs)
    return _begin_root(step, module)


def begin_compiled(machine: LoopMachine, function: Callable[..., Any]) -> Leave | None:
    """A compiled function is called. Dynamo would take a watched hook for a changed one."""
    if (step := steps.get(machine)) is None:
        return None
    step.timer.hooks.restore_modules()
    if machine.inside() is schema.FORWARD:
        step.seen.skipped.add(skips.COMPILED)
    return _begin_root(step, function) if threads.takes_calls is machine else None


def _begin_root(step: Step, root: Any) -> Leave | None:
    phase = step.phase(schema.FORWARD)
    if phase is None or (depth := step.timer.enter_root(root, phase)) is None:
        return None
    threads.takes_calls = step.timer
    return functools.partial(step.timer.leave, depth)


def begin_pass(machine: LoopMachine, roots: Any, given: Mapping[str, Any], compiled: bool) -> bool:
    """A backward pass begins, with these arguments. Return whether it is timed."""
    if (step := steps.get(machine)) is None:
        return False
    with contained("an inspected step"):
        step.setup.note_backward(roots)
    if (phase := step.phase(schema.BACKWARD)) is None:
        return False
    if compiled or torch._dynamo.compiled_autograd.compiled_autograd_enabled:
        step.seen.skipped.add(skips.COMPILED_BACKWARD)
        step.timer.hooks.restore_all()
    elif torch._C._are_functorch_transforms_active():
        step.seen.skipped.add(skips.TRANSFORM)
    elif step.has_mixed_graph:
        step.seen.skipped.add(skips.MIXED_GRAPH)
    elif timed := graphs.begin(step.timer, roots, phase, pruned=given.get("inputs") is not None):
        step.passes.append(timed)
        return True
    return False


def begin_inner_pass(roots: Any) -> bool:
    """A reentrant checkpoint runs a pass of its own, maybe in a thread of the engine's."""
    step = steps.get(machine) if (machine := current_machine()) else None
    if step is None or not step.passes or not (timed := graphs.begin(step.timer, roots)):
        return False
    step.passes.append(timed)
    return True


def end_pass(machine: LoopMachine | None) -> None:
    if machine is not None and (step := steps.get(machine)) is not None and step.passes:
        step.passes.pop().end()
        if not step.passes:
            step.timer.end_microbatch()


def note_graph(machine: LoopMachine, given: Mapping[str, Any]) -> None:
    """On a GPU the engine's thread builds a gradient's graph, and numbers its nodes by itself."""
    if (step := steps.get(machine)) is not None and given.get("create_graph"):
        step.has_mixed_graph |= machine.clock.timeline is not None


def forget_in_child() -> None:
    for step in list(steps.values()):
        step.abandon()
