"""The phases that the user places by hand, with `with` blocks or with `ot.iterations`."""

from dataclasses import dataclass

from otel_train.base import schema
from otel_train.base.guard import UNBALANCED, warn_once
from otel_train.base.phases import MARKED_PHASES, PAUSES
from otel_train.record.epochs import Epochs
from otel_train.record.forwards import PausedForward
from otel_train.record.loops import OpenLoops
from otel_train.record.recorder import OPAQUE, Attributes, Recorder
from otel_train.record.records import Failure, Iteration, LoaderPass, Record
from otel_train.record.rollouts import Rollouts
from otel_train.record.rules import LoopRules
from otel_train.record.startup import Startup
from otel_train.record.steps import StepCount

MAX_DEPTH = 100

_NEVER_NESTED = frozenset({*MARKED_PHASES, schema.OPTIMIZER_INIT})
_LOOPS = (schema.TRAINING_LOOP, schema.VALIDATION_LOOP)


@dataclass(slots=True, eq=False, repr=False)
class ManualPhases:
    """A phase that is placed by hand is the same sign as its hook, and wins over that hook."""

    _recorder: Recorder
    _loops: OpenLoops
    _rules: LoopRules
    _paused: PausedForward
    _startup: Startup
    _steps: StepCount
    _epochs: Epochs
    _rollouts: Rollouts

    # Blocks

    def enter(self, name: str, attributes: Attributes = None, step: int | None = None) -> None:
        """A phase is placed by hand. `step` is for an iteration."""
        recorder, loops = self._recorder, self._loops
        if self._rules.hooked:
            if self._startup.dormant:
                self._startup.wake(loops.iteration)
            self._apply_rules(name)
        if name in _NEVER_NESTED:
            stack = recorder.stack
            if stack and stack[-1].name is name and not stack[-1].suppressed:
                self._open_suppressed(name)
                return
            record = recorder.open(Record(), name, attributes)
            if loops.iteration is not None and name is schema.BACKWARD:
                loops.iteration.backwards += 1
            elif loops.iteration is not None and name is schema.OPTIMIZER_STEP:
                loops.iteration.stepped = record
        elif name is schema.ITERATION:
            self._enter_iteration(attributes, step)
        elif name is schema.TRAINING_LOOP:
            self._enter_loop(attributes)
        elif name not in PAUSES:
            recorder.open(Record(), name, attributes)
        elif recorder.innermost(name):
            self._open_suppressed(name)
        elif name is schema.VALIDATION_LOOP:
            loops.open_validation(attributes)
        else:
            loops.open_pause(name, attributes)

    def exit(self, name: str, error: BaseException | None = None) -> None:
        if (record := self._innermost(name)) is not None:
            self._rules.end(record, error)
        elif name is schema.ITERATION and self._loops.cut_short:
            self._loops.cut_short -= 1
        else:
            warn_once(UNBALANCED, f"{name!r} was stopped, but was not open")

    def end_forgotten(self, name: str) -> None:
        """`start` is called, so an open phase of this name was never stopped."""
        # A callback may start its loop inside an instrumented function. And an iteration outside
        # an open validation loop is not this one's predecessor.
        if name in _LOOPS or (name is schema.ITERATION and self._loops.iteration is None):
            return
        stack, forgotten = self._recorder.stack, self._innermost(name)
        if forgotten is None and len(stack) >= MAX_DEPTH:
            forgotten = stack[-1]
        if forgotten is not None:
            warn_once(UNBALANCED, f"{forgotten.name!r} was never stopped, so it ends here")
            self._rules.end(forgotten)

    def _apply_rules(self, name: str) -> None:
        """Do what this phase's hook would do, unless that hook has already opened the phase."""
        recorder, rules = self._recorder, self._rules
        replaces_hook = name in OPAQUE or name is schema.OPTIMIZER_STEP
        ours = recorder.innermost(name) if replaces_hook else None
        if ours is not None and ours.auto:
            ours.suppressed = True
            recorder.find_opaque()
            if name is schema.BACKWARD and self._loops.iteration is not None:
                self._loops.iteration.backwards -= 1
        elif recorder.inside is not None:
            return
        elif name is schema.DATALOADING:
            rules.before_fetch()
            rules.after_fetch(exhausted=False)
        elif name is schema.FORWARD:
            rules.before_forward()
            self._paused.drop()
        elif name is schema.BACKWARD:
            rules.before_backward()
        elif name is schema.OPTIMIZER_STEP:
            rules.before_step(None)
        elif name is schema.ROLLOUT:
            self._paused.end()
            self._rollouts.by_hand = True
            rules.before_rollout()
        elif name is schema.ITERATION:
            rules.before_iteration()
        elif name in PAUSES:
            rules.before_pause(name)
        else:
            self._loops.leave_finished_validation()
        if name is schema.FORWARD and (iteration := self._loops.iteration) is not None:
            iteration.forward_by_hand, iteration.unused_batch = True, False

    def _enter_loop(self, attributes: Attributes) -> None:
        loops = self._loops
        if loops.window is not None and loops.window.auto:
            self._rules.end(loops.window)
        if loops.window is None and loops.validation is None:
            loops.open_loop(attributes)
        else:
            self._open_suppressed(schema.TRAINING_LOOP)

    def _enter_iteration(self, attributes: Attributes, step: int | None) -> None:
        iteration = self._loops.iteration
        if iteration is None:
            iteration = self._loops.open_iteration(attributes)
        elif iteration.decided:
            self._open_suppressed(schema.ITERATION)
        else:
            # The hooks began this iteration at its fetch, just before the user's block.
            iteration.auto = iteration.found = iteration.unused_batch = False
            iteration.loader = None
            self._loops.make_training(iteration)
            self._recorder.describe(iteration, attributes or {})
        if step is not None and iteration.validation is None:
            iteration.step = step
            self._steps.is_given = self._steps.was_told = True
        elif step is not None:
            iteration.set(schema.BATCH, step)

    def _open_suppressed(self, name: str) -> None:
        """Open a phase inside itself. The two are one thing, and get one span."""
        record = Record()
        record.suppressed = True
        self._recorder.open(record, name)

    def _innermost(self, name: str) -> Record | None:
        for record in reversed(self._recorder.stack):
            if record.name == name and not record.auto:
                return record
        return None

    # `ot.iterations`

    def begin_batch(self, loader: LoaderPass) -> None:
        """`ot.iterations` asks its loader for a batch."""
        self._startup.wake(self._loops.iteration)
        self._recorder.clock.with_shared_event(self._open_fetch, loader)

    def _open_fetch(self, loader: LoaderPass) -> None:
        loops, hooked = self._loops, self._rules.hooked
        if (iteration := loader.open_iteration) is not None:
            loader.body_works = loader.body_works or self._body_worked(loader, iteration)
            if loader.batches >= loader.accumulate:
                self._rules.end(iteration)
        if loader.open_iteration is None:
            if hooked:
                self._apply_rules(schema.ITERATION)
            if loops.iteration is not None and loops.iteration.auto:
                self._rules.end(loops.iteration)
            loader.batches = 0
            if loops.iteration is None:
                if loader.fetch is None and loops.validation is None:
                    self._epochs.begin_pass()
                # It is undecided until the loader shows that it has another batch.
                loader.iteration = loops.open_iteration(auto=True)
        if hooked:
            self._apply_rules(schema.DATALOADING)
        loader.fetch = self._recorder.open(Record(), schema.DATALOADING)

    def end_batch(
        self, loader: LoaderPass, error: BaseException | None = None, batch: object = None
    ) -> None:
        """The loader has answered, with `StopIteration` if it has no more."""
        if (fetch := loader.fetch) is None:
            return
        iteration = loader.open_iteration
        if isinstance(error, StopIteration):
            fetch.suppressed = not fetch.shared
            self._rules.end(fetch)
            if iteration is not None and iteration.decided:
                self._rules.end(iteration)
            elif iteration is not None:
                self._loops.discard(iteration)
            return
        loader.batches += 1
        if self._loops.iteration is not None:
            self._loops.iteration.count_batch(batch, self._recorder.clock.read)
        if iteration is not None and not iteration.decided:
            self._loops.make_training(iteration)
        self._rules.end(fetch if error is None else iteration or fetch, error)

    def leave_batches(self, loader: LoaderPass) -> None:
        """The `for` loop over `ot.iterations` is left early."""
        if (iteration := loader.open_iteration) is not None:
            # After a `break` at the top of the body, the batch was fetched, but no update was done.
            idle = loader.batches == 1 and not self._body_worked(loader, iteration)
            left = Failure(message="break", interrupted=True, is_error=False)
            self._rules.end(iteration, left if idle and loader.body_works else None)
            # Python does not tell a generator why its loop was left. If it was an exception, that
            # reaches the enclosing span next, and then marks this iteration too.
            self._rules.abandoned = iteration

    def _body_worked(self, loader: LoaderPass, iteration: Iteration) -> bool:
        """Return whether anything was recorded since the last fetch."""
        moved = loader.fetch is None or self._recorder.moved_ns != loader.fetch.end_ns
        return moved or iteration.logs is not None
