"""The rules infer where an iteration starts and ends, and what is validation or a rollout.

docs/hooks.md states them for users.
"""

from dataclasses import dataclass

from otel_train.base import schema
from otel_train.base.guard import UNBALANCED, warn_once
from otel_train.record import checkpoints
from otel_train.record.epochs import Epochs
from otel_train.record.forwards import PausedForward
from otel_train.record.loops import OpenLoops
from otel_train.record.recorder import Recorder
from otel_train.record.records import Failure, Iteration, Record, TraceWindow, now_ns
from otel_train.record.startup import Startup
from otel_train.record.updates import Updates

MAX_HELD = 1000
MAX_BACKWARDS = 2000
_UNWINDING_NS = 200_000_000
_ADVICE = (
    "wrap the batches in `ot.iterations(...)`, or each update in `with ot.iteration():`. "
    "The hooks need to see the weights updated, in the thread of the instrumented call."
)


@dataclass(slots=True, eq=False, repr=False)
class LoopRules:
    """Each `before_` method gets the loops ready for a phase, whether a hook or the user opens it.

    An iteration that the hooks have found goes this way:

    fetched --forward--> worked --backward--> training --step--> stepped --fetch--> ended
                           +--fetch--> ended as validation
    """

    _recorder: Recorder
    _loops: OpenLoops
    _paused: PausedForward
    _startup: Startup
    _epochs: Epochs
    _updates: Updates
    hooked: bool = False
    """Hooks report to the loop, so the rules look for the iterations that nobody places."""
    saw_forward: bool = False
    has_loader: bool = False
    """A fetched batch has been trained on."""
    abandoned: Iteration | None = None
    """An iteration that ended as its `for` loop was left, by `break` or by an exception."""

    # Where an iteration starts and ends

    def before_fetch(
        self, loader: int | None = None, grad: bool = True, first: bool = False
    ) -> None:
        loops, recorder, paused = self._loops, self._recorder, self._paused
        if self._updates.weights_moved is not None:
            self._updates.check_weights(loops.iteration)
        if paused.keeps_any:
            if loops.iteration is not None and loops.iteration.rollout == "for learning":
                paused.end_rollout()
            paused.end()
        step = self._updates.step
        if step is not None and step in recorder.stack and not recorder.innermost(schema.FORWARD):
            loops.close(step, Failure(message="the optimizer's step raised"))
        iteration = loops.iteration or loops.open_iteration(found=True)
        if iteration.forward_by_hand:
            iteration.forward_by_hand = False
        if iteration.rollout == "for learning" and not iteration.stepped:
            self._fetch_experience(iteration, loader)
        elif iteration.found and (
            iteration.stepped or (iteration.worked and iteration.may_validate)
        ):
            self.start_next(iteration)
        elif len(recorder.held) > MAX_HELD:
            self.decide_training()
        elif (
            loader is not None
            and iteration.loader is not None
            # A new iterator can get the id of one that was just freed.
            and (iteration.loader != loader or (first and not grad))
            and iteration.validation is None
            and (iteration.worked or not grad)
        ):
            # In mid-iteration, another loader brings more of the same update, or a validation loop.
            self._set_aside(iteration)
            loops.open_iteration(found=True)

    def after_fetch(self, *, exhausted: bool) -> None:
        if (iteration := self._loops.iteration) is not None:
            if not exhausted:
                iteration.fetched = iteration.unused_batch = True
            elif iteration.found and not iteration.fetched and not iteration.worked:
                self._loops.discard(iteration)

    def before_forward(
        self, module: int | None = None, evaluates: bool = False, trained: bool = False
    ) -> None:
        self.saw_forward = True
        if self._updates.weights_moved is not None:
            self._updates.check_weights(self._loops.iteration)
            # A forward may change weights too, as an embedding with `max_norm` does.
            self._updates.weights_moved = None
        iteration = self._loops.iteration or self._loops.open_iteration(found=True)
        if iteration.stepped and not iteration.stepped.end_ns:
            pass  # The optimizer calls its closure.
        elif iteration.found and iteration.stepped:
            led_by_fetch = iteration.fetched and not iteration.unused_batch
            if not led_by_fetch or iteration.stepped_twice or (evaluates and trained):
                iteration = self.start_next(iteration)
        elif not iteration.fetched and not iteration.decided and module in iteration.evaluated:
            # Without a loader, the only sign of a new batch is that the model is called again.
            iteration = iteration if iteration.rollout else self.start_next(iteration)
        iteration.worked = True
        if evaluates and module not in iteration.evaluated:
            iteration.evaluated += (module,)

    def before_backward(self) -> Iteration:
        """Get ready for a backward pass, and return the iteration that it belongs to."""
        loops = self._loops
        if self._startup.dormant:
            self._startup.wake(loops.iteration)
        if self._updates.weights_moved is not None:
            self._updates.check_weights(loops.iteration)
        self._paused.end(learning=True)
        iteration = loops.iteration or loops.open_iteration(found=True)
        if iteration.found and not iteration.fetched and iteration.updated:
            iteration = self.start_next(iteration)
        if not iteration.decided:
            self.decide_training()
            iteration = loops.iteration or iteration
        iteration.worked, iteration.forward_by_hand, iteration.rollout = True, False, None
        self.has_loader |= iteration.fetched
        if iteration.found and iteration.backwards >= MAX_BACKWARDS:
            warn_once("no iterations", f"found no end of an iteration: {_ADVICE}")
        return iteration

    def before_step(self, optimizer: int | None) -> None:
        loops, updates = self._loops, self._updates
        updates.seen = updates.has_optimizer = True
        updates.weights_moved = None
        if self._startup.dormant:
            self._startup.wake(loops.iteration)
        if self._paused.keeps_any:
            self._paused.end()
        if loops.iteration is not None and not loops.iteration.decided:
            self.decide_training()
        if (iteration := loops.iteration) is not None:
            iteration.worked = True
            if optimizer in iteration.optimizers:
                iteration.stepped_twice = True
            elif optimizer is not None:
                iteration.optimizers += (optimizer,)

    def before_iteration(self) -> None:
        """Let the user's iteration take over one that has only fetched, and follow any other."""
        self._updates.seen = True
        self._paused.end(learning=True)
        if (iteration := self._loops.iteration) is not None and iteration.found:
            if iteration.rollout:
                iteration.rollout = "unsure" if iteration.decided else "for learning"
            if iteration.worked and iteration.rollout != "for learning":
                self.finish(iteration)
            else:
                self._count_pass(iteration)
        self._loops.leave_finished_validation()

    def before_pause(self, name: str) -> None:
        """Get ready for a checkpoint, or for a validation loop that is placed by hand."""
        self._updates.check_weights(self._loops.iteration)
        self._paused.end()
        if (iteration := self._loops.iteration) is not None and iteration.found:
            if not iteration.decided and iteration.worked:
                self.finish(iteration)
            elif name is schema.VALIDATION_LOOP:
                self._set_aside(iteration)
        self._loops.leave_finished_validation()

    def start_next(self, iteration: Iteration) -> Iteration:
        self.finish(iteration)
        return self._loops.open_iteration(found=True)

    # What is a rollout

    def before_rollout(self) -> None:
        """Get ready for a rollout that is surely no validation, unless the user says so."""
        loops = self._loops
        self._updates.check_weights(loops.iteration)
        if (last := loops.iteration) is not None and last.found:
            validated = last.validation is not None and last.fetched and last.worked
            if last.updated or (validated and not last.rollout):
                self.finish(last)
        loops.leave_finished_validation()
        iteration = loops.iteration or loops.open_iteration(found=True)
        iteration.worked, iteration.unused_batch = True, False
        iteration.rollout = None if loops.validates_by_hand else "for learning"

    def _fetch_experience(self, iteration: Iteration, loader: int | None) -> None:
        """Let what is done with this batch decide for the rollout before it too.

        After a rollout, a loader brings what was collected, more prompts, or validation.
        """
        iteration.rollout, iteration.worked = None, False
        if loader not in (None, iteration.loader):
            iteration.loader = iteration.fetched_samples = None
        if len(self._recorder.held) > MAX_HELD:
            self.decide_training()

    # What is training, what is validation, and what is an epoch

    def decide_training(self) -> None:
        """Note that the open iteration has shown that it trains."""
        iteration = self._loops.iteration
        if iteration is not None and iteration.found and not iteration.decided:
            if iteration.new_pass:
                self._count_pass(iteration)
            self._loops.make_training(iteration)

    def finish(self, iteration: Iteration) -> None:
        """End an iteration. It is validation if it has not shown that it trains."""
        if iteration.decided:
            if iteration.new_pass and iteration.validation is None:
                # With accumulation, a pass can begin in mid-iteration.
                epoch = iteration.epoch
                self._count_pass(iteration)
                iteration.epoch = epoch
        elif iteration.rollout == "for learning":
            self._paused.end()
            self._loops.discard(iteration)
            return
        else:
            self._loops.make_validation(iteration)
        self._loops.close_iteration(iteration)

    def settle(self, failure: Failure | None = None) -> None:
        """Decide what is still in doubt, as a block ends that may hold iterations of ours."""
        loops = self._loops
        self._updates.check_weights(loops.iteration)
        self._paused.end()
        if (iteration := loops.iteration) is None or not iteration.found or iteration.decided:
            return
        if failure is not None and iteration.validation is None:
            self.decide_training()
        elif failure is not None or (iteration.worked and iteration.rollout != "for learning"):
            loops.make_validation(iteration)
        else:
            loops.discard(iteration)

    def _set_aside(self, iteration: Iteration) -> None:
        """Make room for validation. A batch that was only fetched may never be trained on."""
        if iteration.decided or iteration.worked:
            self.decide_training()
        else:
            self._count_pass(iteration)
            self._loops.discard(iteration)

    def _count_pass(self, iteration: Iteration) -> None:
        """Begin an epoch, if the iteration has begun a pass over the training loader."""
        if iteration.new_pass and not self._epochs.is_told and not self._loops.validates_by_hand:
            iteration.epoch = self._epochs.begin_pass()
        iteration.new_pass = False

    # The end of any record

    def end(self, record: Record, error: BaseException | Failure | None = None) -> None:
        """End `record` with all that is inside it, unless something else has ended it."""
        stack, holds_iterations = self._recorder.stack, type(record) is not Record
        is_innermost_phase = not holds_iterations and stack and stack[-1] is record
        if is_innermost_phase and error is None and record.name not in checkpoints.NAMES:
            self._recorder.close(record)
            return
        failure = Failure.of(error) if isinstance(error, BaseException) else error
        if holds_iterations:
            self.settle(failure)
            if isinstance(record, TraceWindow):
                record = self._loops.window or record
        if failure is not None:
            self.blame_abandoned(failure)
        if record in stack:
            for inner in reversed(stack[stack.index(record) + 1 :]):
                if not inner.auto and failure is None:
                    message = f"{inner.name!r} was still open when {record.name!r} ended"
                    warn_once(UNBALANCED, message)
                # The user's own spans need not line up with the iterations that we find.
                if holds_iterations or not inner.auto or type(inner) is Record:
                    self.end(inner, failure)
        if record in stack:
            self._loops.close(record, failure)

    def blame_abandoned(self, failure: Failure) -> None:
        """Give the failure to an iteration that it has just thrown out of its `for` loop."""
        iteration, self.abandoned = self.abandoned, None
        if iteration is not None and now_ns() - iteration.end_ns < _UNWINDING_NS:
            starts = (record.start_ns for record in self._recorder.stack[:])
            if max([self._recorder.moved_ns, *starts]) == iteration.end_ns:
                iteration.failure = failure


def warn_of_no_iterations() -> None:
    warn_once("no iterations", f"found no training iterations: {_ADVICE}")
