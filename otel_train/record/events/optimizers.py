"""The hooks report the steps of optimizers, and the state that a resumed one has loaded."""

from dataclasses import dataclass
from typing import Any

from otel_train.base import schema
from otel_train.base.guard import warn_once
from otel_train.record.events.trainer import TrainerEvents
from otel_train.record.graphs import Graphs
from otel_train.record.loops import OpenLoops
from otel_train.record.recorder import Attributes, Recorder
from otel_train.record.records import Record
from otel_train.record.rules import LoopRules
from otel_train.record.steps import StepCount
from otel_train.record.updates import Updates


@dataclass(slots=True, eq=False, repr=False)
class OptimizerEvents:
    _recorder: Recorder
    _loops: OpenLoops
    _rules: LoopRules
    _steps: StepCount
    _updates: Updates
    _graphs: Graphs
    _trainer: TrainerEvents

    def may_be_resumed(self, optimizer: int | None = None) -> bool:
        """Return whether a state that is loaded now, or this optimizer's, would tell the step."""
        if self._steps.updates or self._steps.is_given:
            return False
        if optimizer is None:
            return self._loops.iteration is None or not self._loops.iteration.backwards
        return optimizer not in self._steps.loaded

    def resumed(self, optimizer: int, counters: list[Any], *, loaded: bool = False) -> None:
        """An optimizer's state has these counts of its updates, as numbers or tensors."""
        self._steps.was_loaded |= loaded and not counters
        self._steps.load(optimizer, counters)

    def begin_step(self, optimizer: int) -> None:
        """An optimizer steps, until `end_step`. torch does not report the end if it raises."""
        updates = self._updates
        if updates.step is not None and not updates.step.end_ns:
            updates.inner_steps += 1
        else:
            updates.step, updates.inner_steps = self.begin_own_step(optimizer), 0

    def end_step(self) -> None:
        if self._updates.inner_steps:
            self._updates.inner_steps -= 1
        elif self._updates.step is not None:
            self._rules.end(self._updates.step)

    def begin_own_step(self, optimizer: int) -> Record | None:
        """An optimizer that is not torch's steps, until `end`."""
        if (record := self.open_step(optimizer)) is not None:
            return record
        outer = self._recorder.innermost(schema.OPTIMIZER_STEP)
        if outer is not None and outer.auto and outer.attributes:
            outer.attributes.pop(schema.SKIPPED, None)
        return None

    def begin_scaled_step(self, optimizer: int, *, scales: bool = True) -> Record | None:
        """A scaler steps. That ends the iteration even if it skips, so no `begin_step` follows."""
        if (iteration := self._loops.iteration) is not None:
            iteration.scaled = scales
        return self.open_step(optimizer, {schema.SKIPPED: True})

    def may_skip_step(self, overflowed: Any) -> None:
        """A fused optimizer skips the open step, on the device, if this tensor is not 0."""
        if (step := self._recorder.innermost(schema.OPTIMIZER_STEP)) is not None:
            step.set(schema.SKIPPED, self._recorder.clock.read(overflowed, step))

    def end_compiled_step(self, function: int, forward: Record | None) -> None:
        """A compiled function has returned, and has stepped an optimizer."""
        if forward is not None and forward in self._recorder.stack:
            # Only the first call shows what a function does, so its span was opened as a forward.
            forward.name = schema.OPTIMIZER_STEP
            if self._loops.iteration is not None:
                self._loops.iteration.stepped = forward
            self._rules.end(forward)
            self._trainer.end_update()
        elif (step := self.open_step(function)) is not None:
            # The function is a whole update, and its step is what came after the backward pass.
            backward = self._updates.backward
            if backward and step.parent and backward.end_ns >= step.parent.start_ns:
                step.start_ns, step.start_mark = backward.end_ns, backward.end_mark
            self._rules.end(step)

    def open_step(self, optimizer: int, attributes: Attributes = None) -> Record | None:
        """Open the step of an optimizer, or of a function or CUDA graph that holds one."""
        recorder, iteration = self._recorder, self._loops.iteration
        self._updates.seen = True
        if self._graphs.captured or self._graphs.replayed:
            self._graphs.note_step(iteration)
        if recorder.inside is schema.BACKWARD and iteration is not None:
            # The optimizer runs in gradient hooks, a parameter at a time.
            iteration.stepped = recorder.innermost(schema.BACKWARD)
        if recorder.inside is not None or recorder.innermost(schema.OPTIMIZER_STEP):
            return None
        if not self._rules.saw_forward and iteration is not None and iteration.backwards:
            warn_once(
                "no forward",
                "found a backward pass but no forward pass, which the hooks know by the call of "
                "a module: put yours in `with ot.forward():`",
            )
        self._rules.before_step(optimizer)
        record = recorder.open(Record(), schema.OPTIMIZER_STEP, attributes, True)
        if self._loops.iteration is not None:
            self._loops.iteration.stepped = record
            self._loops.iteration.takes_turns = self._updates.note_step(optimizer)
        return record
