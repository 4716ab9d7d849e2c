"""Turns the events that the patches report into spans, by the rules of docs/hooks.md."""

from collections.abc import Mapping
from typing import Any

from otel_train import schema
from otel_train.hooks.boundaries import ADVICE, Boundaries
from otel_train.hooks.forwards import PausedForward
from otel_train.hooks.modules import Modules, in_eval_mode
from otel_train.record.records import Failure, Record
from otel_train.record.structure import Structure
from otel_train.runtime.guard import warn_once

CHECKPOINTS = (schema.CHECKPOINT_SAVE, schema.CHECKPOINT_LOAD)
_OPAQUE = frozenset(
    {
        schema.DATALOADING,
        schema.FORWARD,
        schema.BACKWARD,
        schema.OPTIMIZER_INIT,
        schema.COMPILE,
        *CHECKPOINTS,
    }
)
"""What torch does inside these is part of them: a transform is no forward, nor is recomputation."""
_REPLACEABLE = _OPAQUE | {schema.OPTIMIZER_STEP}
_HIDE_WAITS = frozenset({*CHECKPOINTS, *schema.WAIT_PHASES, schema.COMPILE})


class Finder:
    """One thread's view of its loop. Phases that are placed by hand report here too."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self.recorder = structure.recorder
        self.paused = PausedForward(self.recorder)
        self._modules = Modules()
        self.boundaries = Boundaries(structure, self.paused, self._modules.trained)
        self.opens_loop = False
        """No call marks the training loop, so it starts with the first span."""
        self.will_sync = False
        """The last forward went through DDP, whose backward will wait for the other ranks."""
        self.last_backward: Record | None = None
        self.optimizer_depth = 0
        self.step: Record | None = None
        """The optimizer step that the hooks have open."""
        self._steps_before = structure.next_step
        self._updated = self._saw_forward = False

    # Events

    def begin_fetch(self, source: object, *, first: bool) -> Record | None:
        """A loader is asked for a batch; `first` if that begins a pass over it."""
        inside = self.inside()
        if inside is None:
            self._abandon_step()
            self.boundaries.before_fetch(id(source))
        if inside in (None, schema.DATALOADING) and (clues := self.boundaries.clues()) is not None:
            clues.source = clues.source or id(source)
            clues.new_pass |= first and clues.source == id(source)
        return self._open(schema.DATALOADING) if inside is None else None

    def end_fetch(self, fetch: Record, error: BaseException | None) -> None:
        exhausted = isinstance(error, StopIteration)
        fetch.void |= exhausted and not fetch.shared
        self.end(fetch, error)
        self.boundaries.after_fetch(exhausted=exhausted)

    def begin_forward(self, module: object) -> Record | None:
        """The outermost module, or a compiled function, is called. Such calls in a row are one."""
        inside = self.inside()
        if inside not in (None, schema.FORWARD):
            return None
        if inside is None and self.between_batches() and self._modules.is_accessory(module):
            return None
        self._saw_forward = True
        learns = self._modules.learns(module)
        if inside is None:
            self.boundaries.before_forward(id(module), not learns and in_eval_mode(module))
        if learns:
            self.boundaries.training()
        clues = self.boundaries.clues()
        if inside is not None or clues is None or clues.forward_by_hand:
            return None
        if (resumed := self.paused.resume()) is not None:
            return resumed
        self.paused.end()
        clues.unused_batch = False
        return self._open(schema.FORWARD)

    def end_forward(self, forward: Record, error: BaseException | None) -> None:
        stack = self.recorder.stack
        if error is None and not forward.void and stack and stack[-1] is forward:
            self.paused.pause(forward)
        else:
            self.end(forward, error)

    def begin_backward(self) -> Record | None:
        inside, top = self.inside(), self.recorder.stack[-1:]
        if inside is schema.FORWARD and top[0].name is schema.FORWARD and top[0].auto:
            # The module is a whole training step, as a LightningModule under DDP can be.
            self.end(top[0], None)
            inside = self.inside()
        if inside is not None:
            return None
        self.boundaries.before_backward()
        self.last_backward = self._open(schema.BACKWARD)
        return self.last_backward

    def begin_step(self, optimizer: object) -> Record | None:
        iteration, inside = self.structure.iteration, self.inside()
        self._updated = True
        if inside is schema.BACKWARD and iteration is not None:
            # The optimizer runs in gradient hooks, a parameter at a time.
            iteration.stepped = self.recorder.innermost(schema.BACKWARD)
        if inside is not None or self.recorder.innermost(schema.OPTIMIZER_STEP):
            return None
        if not self._saw_forward and iteration is not None and iteration.backwards:
            warn_once(
                "no forward",
                "found a backward pass but no forward pass, which the hooks know by the call of "
                "a module: put yours in `with ot.forward():`",
            )
        self.boundaries.before_step(id(optimizer))
        return self._open(schema.OPTIMIZER_STEP)

    def begin_checkpoint(self, name: str, attributes: Mapping[str, Any]) -> Record | None:
        if (outer := self.recorder.innermost(name)) is not None:
            # The user's own span may not know the path that we do.
            if schema.CHECKPOINT_PATH not in (outer.attributes or ()):
                self.recorder.describe(outer, {**attributes, **(outer.attributes or {})})
            return None
        if self.inside() is not None:
            return None
        self.boundaries.before_interlude()
        self._enter_loop()
        record = self.structure.open_checkpoint(name, attributes)
        record.auto = True
        return record

    def begin_wait(self, operation: str) -> Record | None:
        """This rank starts to wait for others."""
        for record in self.recorder.stack:
            if record.name in _HIDE_WAITS:
                return None
        timeline = self.recorder.timeline
        if timeline is not None and timeline.on_side_stream:
            return None
        if self.inside() is None:
            self.boundaries.leave_finished_validation()
        self._enter_loop()
        return self._open(schema.COLLECTIVE, {schema.COLLECTIVE_OP: operation})

    def end_wait(self, wait: Record, error: BaseException | None) -> None:
        forward = self.paused.record
        if error is None and forward and forward.parent is wait.parent:
            if wait in self.recorder.stack:
                self.paused.hold(wait)
        else:
            self.end(wait, error)

    def begin(self, name: str) -> Record | None:
        """Something begins that says nothing about the iteration."""
        if self.recorder.innermost(name):
            return None
        self._enter_loop()
        return self._open(name)

    def end(self, record: Record, error: BaseException | None) -> None:
        if record in self.recorder.stack:
            self.structure.close(record, None if error is None else Failure.of(error))

    def inside(self) -> str | None:
        """The outermost open phase that hides what torch does inside it."""
        for record in self.recorder.stack:
            if record.name in _OPAQUE and not record.void:
                return record.name
        return None

    def between_batches(self) -> bool:
        """Whether a backward pass has used up the last batch, and nothing has begun on another."""
        iteration = self.structure.iteration
        if iteration is None or not iteration.backwards or self.paused.record is not None:
            return False
        return iteration.clues is None or not iteration.clues.unused_batch

    @property
    def trained(self) -> bool:
        return self._updated or self.structure.next_step > self._steps_before + 1

    # What a trainer tells us

    def begin_update(self) -> None:
        if self.inside() is None:
            self.boundaries.before_update()

    def end_update(self) -> None:
        self._updated = True
        if self.inside() is None:
            self.boundaries.after_update()

    # The recorder's observer

    def before(self, name: str) -> None:
        """A phase is placed by hand."""
        boundaries = self.boundaries
        ours = self.recorder.innermost(name)
        if ours is not None and ours.auto and name in _REPLACEABLE:
            ours.void = True
            if name is schema.BACKWARD and self.structure.iteration is not None:
                self.structure.iteration.backwards -= 1
        elif self.inside() is not None:
            return
        elif name is schema.DATALOADING:
            self._abandon_step()
            boundaries.before_fetch(None)
            boundaries.after_fetch(exhausted=False)
        elif name is schema.FORWARD:
            boundaries.before_forward(None, False)
            self.paused.drop()
        elif name is schema.BACKWARD:
            boundaries.before_backward()
        elif name is schema.OPTIMIZER_STEP:
            self._updated = True
            boundaries.before_step(None)
        elif name is schema.ITERATION:
            self._updated = True
            boundaries.before_iteration()
        elif name is schema.VALIDATION_LOOP or name in CHECKPOINTS:
            boundaries.before_interlude(validation=name is schema.VALIDATION_LOOP)
        else:
            boundaries.leave_finished_validation()
        if name is schema.FORWARD:
            self._saw_forward = True
            if (clues := boundaries.clues()) is not None:
                clues.forward_by_hand, clues.unused_batch = True, False

    def settle(self, failure: Failure | None = None) -> None:
        """A block ends that may hold iterations of ours: decide what is still in doubt."""
        self.boundaries.settle(failure)

    def end_validation(self) -> None:
        """End a validation loop that the hooks found, as nothing more will come of it."""
        self.settle()
        validation = self.structure.validation
        if validation is not None and validation.auto:
            self.structure.close(validation)

    # The rest

    def _abandon_step(self) -> None:
        # torch does not call the hook after a step that raised.
        if self.step is not None and not self.recorder.innermost(schema.FORWARD):
            self.step.failure = Failure(message="the optimizer's step raised")
            if self.step in self.recorder.stack:
                self.recorder.close(self.step)
            self.step, self.optimizer_depth = None, 0

    def _enter_loop(self) -> None:
        if self.opens_loop and not self.structure.loops and not self.recorder.stack:
            self.structure.open_loop(auto=True)

    def _open(self, name: str, attributes: Mapping[str, Any] | None = None) -> Record:
        record = self.structure.open_phase(name, attributes)
        record.auto = True
        return record


def warn_of_no_iterations() -> None:
    warn_once("no iterations", f"found no training iterations: {ADVICE}")
