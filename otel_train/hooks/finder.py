"""Works out iterations and validation from the order of fetches, forwards and optimizer steps.

docs/hooks.md states the rules. The patches in the modules beside this one report the events.
"""

from collections.abc import Mapping
from typing import Any

import torch

from otel_train import schema
from otel_train.guard import warn_once
from otel_train.record.records import Failure, Iteration, Record
from otel_train.record.structure import Structure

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

_MAX_HELD = 1000
_MAX_BACKWARDS = 2000
_MAX_MODULES = 1000
_ADVICE = (
    "wrap the batches in `ot.iterations(...)`, or each update in `with ot.iteration():`. "
    "The hooks need a `torch.optim` step in the thread of the instrumented call."
)


class Clues:
    """What has happened so far in one iteration."""

    found = False
    """The hooks began this iteration, so it is theirs to end."""
    source: int | None = None
    """The id of the iterator that its first batch came from."""
    fetched = False
    unused_batch = False
    new_pass = False
    worked = False
    forward_by_hand = False
    evaluated: tuple[int | None, ...] = ()
    optimizers: tuple[int, ...] = ()
    stepped_twice = False


class Finder:
    """One thread's view of its loop. Phases that are placed by hand report here too."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self.recorder = structure.recorder
        self.will_sync = False
        """The last forward went through DDP, whose backward will wait for the other ranks."""
        self.optimizer_depth = 0
        self.step: Record | None = None
        """The optimizer step that the hooks have open."""
        self._forward: Record | None = None
        self._learners: dict[int, bool] = {}
        self._trained: set[int] = set()
        self._steps_before = structure.next_step
        self._updated = False

    # Events

    def begin_fetch(self, source: object, *, first: bool) -> Record | None:
        """A loader is asked for a batch; `first` if that begins a pass over it."""
        inside = self.inside()
        if inside is None:
            self._before_fetch(id(source))
        if inside in (None, schema.DATALOADING) and (clues := self._clues()) is not None:
            clues.source = clues.source or id(source)
            clues.new_pass |= first and clues.source == id(source)
        return self._open(schema.DATALOADING) if inside is None else None

    def end_fetch(self, fetch: Record, error: BaseException | None) -> None:
        exhausted = isinstance(error, StopIteration)
        fetch.void |= exhausted and not fetch.shared
        self.end(fetch, error)
        iteration, clues = self.structure.iteration, self._clues()
        if iteration is not None and clues is not None:
            if not exhausted:
                clues.fetched = clues.unused_batch = True
            elif clues.found and not clues.fetched and not clues.worked:
                self.structure.discard_iteration(iteration)

    def begin_forward(self, module: object) -> Record | None:
        """The outermost module is called. Calls with nothing between them are one forward."""
        inside = self.inside()
        if inside not in (None, schema.FORWARD):
            return None
        learns = self._learns(module)
        evaluates = not learns and not getattr(module, "training", True)
        if inside is None:
            self._before_forward(id(module), evaluates)
        if learns:
            self._training()
        clues = self._clues()
        if inside is not None or clues is None or clues.forward_by_hand:
            return None
        paused, stack = self._forward, self.recorder.stack
        if paused is not None and paused.parent is stack[-1]:
            self._forward = None
            self.recorder.resume(paused)
            return paused
        self._end_forward()
        clues.unused_batch = False
        return self._open(schema.FORWARD)

    def end_forward(self, forward: Record, error: BaseException | None) -> None:
        if error is None and not forward.void and self.recorder.stack[-1] is forward:
            self.recorder.pause(forward)
            self._forward = forward
        else:
            self.end(forward, error)

    def begin_backward(self) -> Record | None:
        if self.inside() is not None:
            return None
        self._before_backward()
        return self._open(schema.BACKWARD)

    def begin_step(self, optimizer: object) -> Record | None:
        iteration, inside = self.structure.iteration, self.inside()
        self._updated = True
        if inside is schema.BACKWARD and iteration is not None:
            # The optimizer runs in gradient hooks, a parameter at a time.
            iteration.stepped = self.recorder.innermost(schema.BACKWARD)
        if inside is not None or self.recorder.innermost(schema.OPTIMIZER_STEP):
            return None
        self._before_step()
        if (clues := self._clues()) is not None:
            if id(optimizer) in clues.optimizers:
                clues.stepped_twice = True
            else:
                clues.optimizers += (id(optimizer),)
        return self._open(schema.OPTIMIZER_STEP)

    def begin_checkpoint(self, name: str, attributes: Mapping[str, Any]) -> Record | None:
        if (outer := self.recorder.innermost(name)) is not None:
            # The user's own span may not know the path that we do.
            if schema.CHECKPOINT_PATH not in (outer.attributes or ()):
                self.recorder.describe(outer, {**attributes, **(outer.attributes or {})})
            return None
        if self.inside() is not None:
            return None
        self._before_interlude()
        record = self.structure.open_checkpoint(name, attributes)
        record.auto = True
        return record

    def begin_wait(self, operation: str) -> Record | None:
        """This rank starts to wait for others."""
        for record in self.recorder.stack:
            if record.name in CHECKPOINTS or record.name in schema.WAIT_PHASES:
                return None
        timeline = self.recorder.timeline
        if timeline is not None and timeline.on_side_stream:
            return None
        if self.inside() is None:
            self._end_forward()
            self._leave_finished_validation()
        return self._open(schema.COLLECTIVE, {schema.COLLECTIVE_OP: operation})

    def begin(self, name: str) -> Record | None:
        """Something begins that says nothing about the iteration."""
        return None if self.recorder.innermost(name) else self._open(name)

    def end(self, record: Record, error: BaseException | None) -> None:
        if record in self.recorder.stack:
            self.structure.close(record, Failure.of(error))

    def inside(self) -> str | None:
        """The outermost open phase that hides what torch does inside it."""
        for record in self.recorder.stack:
            if record.name in _OPAQUE and not record.void:
                return record.name
        return None

    def finish(self) -> None:
        """The instrumented loop is over."""
        if not self._updated and self.structure.next_step <= self._steps_before + 1:
            warn_once("no iterations", f"found no training iterations: {_ADVICE}")

    # The recorder's observer

    def before(self, name: str) -> None:
        """A phase is placed by hand."""
        ours = self.recorder.innermost(name)
        if ours is not None and ours.auto and name in _OPAQUE | {schema.OPTIMIZER_STEP}:
            ours.void = True
            if name is schema.BACKWARD and self.structure.iteration is not None:
                self.structure.iteration.backwards -= 1
        elif self.inside() is not None:
            return
        elif name is schema.DATALOADING:
            self._before_fetch(None)
            if (clues := self._clues()) is not None:
                clues.fetched = clues.unused_batch = True
        elif name is schema.FORWARD:
            self._before_forward(None, False)
            self._forward = None
        elif name is schema.BACKWARD:
            self._before_backward()
        elif name is schema.OPTIMIZER_STEP:
            self._updated = True
            self._before_step()
        elif name is schema.ITERATION:
            self._updated = True
            self._before_iteration()
        elif name is schema.VALIDATION_LOOP or name in CHECKPOINTS:
            self._before_interlude()
        else:
            self._leave_finished_validation()
        if name is schema.FORWARD and (clues := self._clues()) is not None:
            clues.forward_by_hand, clues.unused_batch = True, False

    def settle(self, failure: Failure | None = None) -> None:
        """A block ends that may hold iterations of ours: decide what is still in doubt."""
        self._end_forward()
        iteration, clues = self.structure.iteration, self._clues()
        if iteration is None or clues is None or not clues.found or iteration.decided:
            return
        if failure is not None and iteration.validation is None:
            self._training()
        elif failure is not None or clues.worked:
            self.structure.make_validation(iteration)
        else:
            self.structure.discard_iteration(iteration)

    def end_validation(self) -> None:
        """End a validation loop that the hooks found, as nothing more will come of it."""
        self.settle()
        validation = self.structure.validation
        if validation is not None and validation.auto:
            self.structure.close(validation)

    # The rules

    def _before_fetch(self, source: int | None) -> None:
        self._end_forward()
        self._abandon_step()
        iteration, clues = self.structure.iteration, self._clues()
        if iteration is None or clues is None:
            self._start_iteration()
            return
        clues.forward_by_hand = False
        validates = iteration.validation is not None or not iteration.decided
        if clues.found and (iteration.stepped or (clues.worked and validates)):
            self._next_iteration(iteration)
        elif self.structure.held > _MAX_HELD:
            self._training()
        elif source is not None and clues.source not in (None, source):
            # Another loader, in mid-iteration: more of the same update, or a validation loop.
            apart = clues.worked or not torch.is_grad_enabled()
            if apart and iteration.validation is None:
                self._training()
                self._start_iteration()

    def _before_forward(self, module: int | None, evaluates: bool) -> None:
        """`evaluates` says that the module with this id is in eval mode, and gets no gradient."""
        iteration, clues = self.structure.iteration, self._clues()
        if iteration is None or clues is None:
            self._start_iteration()
        elif self.recorder.innermost(schema.OPTIMIZER_STEP):
            pass
        elif clues.found and iteration.stepped:
            led_by_fetch = clues.fetched and not clues.unused_batch and not clues.stepped_twice
            if not led_by_fetch or (evaluates and module in self._trained):
                self._next_iteration(iteration)
        elif not clues.fetched and not iteration.decided and module in clues.evaluated:
            # Without a loader, the only sign of a new batch is that the model is called again.
            self._next_iteration(iteration)
        if (clues := self._clues()) is not None:
            clues.worked = True
            if evaluates and module not in clues.evaluated:
                clues.evaluated += (module,)

    def _before_backward(self) -> None:
        self._end_forward()
        iteration, clues = self.structure.iteration, self._clues()
        if iteration is None or clues is None:
            self._start_iteration()
        elif clues.found and iteration.stepped and iteration.stepped.end_ns and not clues.fetched:
            self._next_iteration(iteration)
        self._training()
        iteration, clues = self.structure.iteration, self._clues()
        if iteration is not None and clues is not None:
            clues.worked, clues.forward_by_hand = True, False
            if clues.found and iteration.backwards >= _MAX_BACKWARDS:
                warn_once("no iterations", f"found no end of an iteration: {_ADVICE}")

    def _before_step(self) -> None:
        self._end_forward()
        self._training()
        if (clues := self._clues()) is not None:
            clues.worked = True

    def _before_iteration(self) -> None:
        """The user's iteration takes over one that has only fetched, and follows any other."""
        self._end_forward()
        iteration, clues = self.structure.iteration, self._clues()
        if iteration is not None and clues is not None and clues.found:
            if not clues.worked:
                self._count_pass(iteration, clues)
                return
            self._close(iteration)
        self._leave_finished_validation()

    def _before_interlude(self) -> None:
        self._end_forward()
        iteration, clues = self.structure.iteration, self._clues()
        if iteration is not None and clues is not None and clues.found:
            if not iteration.decided and clues.worked:
                self._close(iteration)
            else:
                self._training()
        self._leave_finished_validation()

    def _training(self) -> None:
        iteration, clues = self.structure.iteration, self._clues()
        if iteration is None or clues is None or not clues.found:
            return
        validation = self.structure.validation
        if validation is not None and not validation.auto:
            self.structure.release(iteration)
            return
        if not iteration.decided:
            self._count_pass(iteration, clues)
            self.structure.make_training(iteration)
            if (merged := self._clues()) is not None:
                merged.worked |= clues.worked

    def _count_pass(self, iteration: Iteration, clues: Clues) -> None:
        validation = self.structure.validation
        if clues.new_pass and (validation is None or validation.auto):
            self.structure.new_epoch()
            iteration.epoch = self.structure.epoch
        clues.new_pass = False

    def _start_iteration(self) -> None:
        iteration = self.structure.open_iteration(decided=False)
        iteration.auto = True
        iteration.clues = Clues()
        iteration.clues.found = True

    def _next_iteration(self, iteration: Iteration) -> None:
        self._close(iteration)
        self._start_iteration()

    def _close(self, iteration: Iteration) -> None:
        self._end_forward()
        if not iteration.decided:
            self.structure.make_validation(iteration)
        elif iteration.validation is None:
            # With accumulation, a pass can begin in mid-iteration.
            epoch = iteration.epoch
            self._count_pass(iteration, iteration.clues)
            iteration.epoch = epoch
        self.structure.close_iteration(iteration)

    def _leave_finished_validation(self) -> None:
        validation = self.structure.validation
        if validation is not None and validation.auto and self.structure.iteration is None:
            self.structure.close_validation(validation)

    def _end_forward(self) -> None:
        if self._forward is not None:
            self.recorder.publish(self._forward)
            self._forward = None

    def _abandon_step(self) -> None:
        # torch does not call the hook after a step that raised.
        if self.step is not None and not self.recorder.innermost(schema.FORWARD):
            self.step.failure = Failure(message="the optimizer's step raised")
            if self.step in self.recorder.stack:
                self.recorder.close(self.step)
            self.step, self.optimizer_depth = None, 0

    def _learns(self, module: object) -> bool:
        """Whether this call of `module` builds a graph that is meant for training."""
        if not torch.is_grad_enabled() or not isinstance(module, torch.nn.Module):
            return False
        key = id(module)
        if key not in self._learners:
            if len(self._learners) >= _MAX_MODULES:
                self._learners.clear()
                self._trained.clear()
            self._learners[key] = any(each.requires_grad for each in module.parameters())
        if not self._learners[key]:
            return False
        if module.training:
            self._trained.add(key)
        return module.training or key not in self._trained

    def _clues(self) -> Clues | None:
        iteration = self.structure.iteration
        if iteration is None:
            return None
        if iteration.clues is None:
            iteration.clues = Clues()
        clues: Clues = iteration.clues
        return clues

    def _open(self, name: str, attributes: Mapping[str, Any] | None = None) -> Record:
        record = self.structure.open_phase(name, attributes)
        record.auto = True
        return record
