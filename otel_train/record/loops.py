"""The training loop, validation loop and iteration that are open, and the moves that change them.

rules.py decides when to make each move.
"""

from dataclasses import dataclass, field

from otel_train.base import schema
from otel_train.record import checkpoints, traces
from otel_train.record.boundary import Boundary, Judge
from otel_train.record.captures import Capture
from otel_train.record.epochs import Epochs
from otel_train.record.forwards import PausedForward
from otel_train.record.inspections import Inspections
from otel_train.record.logs import Logs
from otel_train.record.recorder import Attributes, Recorder
from otel_train.record.records import Failure, Iteration, Record, TraceWindow, Validation, now_ns
from otel_train.record.startup import Startup
from otel_train.record.steps import StepCount

_MOMENT_NS = 500_000


@dataclass(slots=True, eq=False, repr=False)
class OpenLoops:
    """An iteration that nobody has placed by hand starts undecided.

               +--make_training----> training ----+
    undecided -+--make_validation--> validation --+--close_iteration--> published
               +--discard----------> no span; what it held goes to its parent

    An undecided iteration may start inside a training one. If it trains, it merges with that.
    """

    _recorder: Recorder
    _startup: Startup
    _steps: StepCount
    _epochs: Epochs
    _paused: PausedForward
    _logs: Logs
    _inspections: Inspections
    window: TraceWindow | None = None
    validation: Validation | None = None
    iteration: Iteration | None = None
    """The innermost open iteration. It is None between the batches of a validation loop."""
    cut_short: int = 0
    """This many iterations have ended before the user's block did."""
    opens_itself: bool = False
    """No call marks the training loop, so it starts with the first span."""
    has_looped: bool = False
    has_failed: bool = False
    """The last training loop ended in an exception."""
    judge: Judge | None = None
    boundary: Boundary | None = None
    captures: list[Capture] = field(default_factory=list)
    """The profiles that were asked for. Any thread may add one."""

    @property
    def validates_by_hand(self) -> bool:
        return self.validation is not None and not self.validation.auto

    # A new model

    def open_boundary(self) -> None:
        """Keep back the records from now on, as they may be those of a new model."""
        iteration = self.iteration
        if iteration is not None and not (iteration.may_validate or iteration.updated):
            return  # An optimizer that is made in mid-update is a part of that.
        has_trained = self.judge is not None and self._steps.updates
        if has_trained and self.boundary is None and not self.validates_by_hand:
            self._recorder.end_pending_checkpoint()
            self.boundary = Boundary(self.window, iteration)
            self._recorder.queue.records.append(self.boundary)

    def close_boundary(self, first: Iteration | None = None, *, failed: bool = False) -> None:
        """Have the judge decide, which may move this loop into a new run."""
        if (boundary := self.boundary) is None or (first is not None and first is boundary.last):
            return
        self.boundary = None
        try:
            if self.judge is not None:
                self.judge.judge(boundary, first, failed=failed)
        finally:
            boundary.release()
            # Ending a run takes time, which is no part of the next fetch.
            self._recorder.clock.shared_cuda_event = None

    # Opening

    def open_loop(self, attributes: Attributes = None, *, auto: bool = False) -> None:
        self.open_boundary()
        window = TraceWindow()
        window.loop = self._startup.session.new_loop()
        self._recorder.open(window, schema.TRAINING_LOOP, attributes, auto)
        window.parent = None
        self.window, self.has_looped = window, True

    def ensure_loop(self) -> None:
        """Open the training loop for the first span, if no call marks that loop."""
        if self.opens_itself and not self.has_looped and not self._recorder.stack:
            self.open_loop(auto=True)

    def open_validation(self, attributes: Attributes) -> None:
        if self.iteration is not None and not self.iteration.decided:
            self.discard(self.iteration)
        self.cut(self.iteration)
        self._startup.prepare()
        self.validation = self._recorder.open(Validation(), schema.VALIDATION_LOOP, attributes)
        self.validation.step, self.iteration = self._steps.next, None

    def open_iteration(
        self, attributes: Attributes = None, *, auto: bool = False, found: bool = False
    ) -> Iteration:
        """Open an iteration. It is undecided if it is `auto`, or if the hooks have `found` it."""
        if not self._startup.is_ready:
            self._startup.prepare()
        if self._steps.arriving:
            self._steps.receive()
        recorder, validation, outer = self._recorder, self.validation, self.iteration
        if validation is None and self.window is None:
            self.open_loop(auto=True)
        iteration = recorder.open(Iteration(), schema.ITERATION, attributes, auto or found)
        self.iteration, iteration.found = iteration, found
        iteration.step, iteration.epoch = self._steps.next, self._epochs.current
        if iteration.auto:
            iteration.decided = False
            # What ends inside it waits until we know where it belongs.
            recorder.hold()
        if validation is not None:
            traces.place_in_validation(recorder, iteration, validation)
        elif outer is None and self.window is not None:
            traces.place_in_window(recorder, iteration, self.window)
            if iteration.decided:
                self.window = traces.turn_window(recorder, iteration, self.window)
        return iteration

    def open_pause(self, name: str, attributes: Attributes, auto: bool = False) -> Record:
        self.cut(self.iteration)
        with_step = {schema.STEP: self._steps.next, **(attributes or {})}
        record = self._recorder.open(Record(), name, with_step, auto)
        if auto and (path := checkpoints.local_path(with_step)) is not None:
            record.paths = (path,)
        return record

    # Deciding what an undecided iteration is

    def make_training(self, iteration: Iteration) -> None:
        """Let the iteration train. That ends a validation loop, unless the user has placed it."""
        validation, recorder = self.validation, self._recorder
        if validation is None or validation.auto:
            outer = self._outer(iteration)
            if validation is not None:
                self.close_validation(validation)
                iteration.validation, iteration.step = None, self._steps.next
                iteration.parent = outer or self.window
                if outer is None and self.window is not None and not iteration.shared:
                    traces.place_in_window(recorder, iteration, self.window)
            if outer is not None:
                outer.absorb(iteration)
                self.discard(iteration)
                return
            if iteration.parent is not self.window:
                self.window = traces.turn_window(recorder, iteration, self.window)
        iteration.decided = True
        recorder.release()

    def make_validation(self, iteration: Iteration) -> None:
        """Let the iteration validate, in a new validation loop if none is open."""
        recorder, stack = self._recorder, self._recorder.stack
        if self.validation is None:
            outer = self._outer(iteration)
            if iteration.shared:
                self.window = traces.turn_window(recorder, iteration, self.window)
            validation = recorder.adopt(Validation(), outer or self.window, iteration)
            stack.insert(stack.index(iteration), validation)
            self.cut(outer)
            validation.auto, validation.step = True, self._steps.next
            self.validation, self.iteration = validation, iteration
            traces.place_in_validation(recorder, iteration, validation)
        for record in (*recorder.held, *self._paused.kept(), *stack):
            if record.name is schema.ROLLOUT and record.auto:
                record.name = schema.FORWARD
        recorder.find_opaque()
        iteration.decided = True
        recorder.release()

    def discard(self, iteration: Iteration) -> None:
        """Drop what turned out to be no iteration. What happened in it goes to its parent."""
        outer = None if self.validation else self._outer(iteration)
        if iteration.shared:
            self.window = traces.turn_window(self._recorder, iteration, self.window)
        else:
            iteration.parent = self.validation or outer or self.window
        iteration.suppressed = True
        self._recorder.close(iteration)
        self.iteration, iteration.decided = outer, True
        self._recorder.release()
        self._logs.move(iteration, outer, self.validation)

    def _outer(self, iteration: Iteration) -> Iteration | None:
        for record in self._recorder.stack:
            if type(record) is Iteration:
                return None if record is iteration else record
        return None

    # Closing

    def close(self, record: Record, failure: Failure | None) -> None:
        """Close a record of any kind."""
        record.failure = failure
        if type(record) is Iteration and not record.decided:
            self.discard(record)
        elif type(record) is Iteration:
            self.close_iteration(record)
        elif type(record) is Validation:
            self.close_validation(record)
        elif type(record) is TraceWindow:
            for capture in self.captures[:]:
                capture.loop_ended(failed=failure is not None)
            self.close_boundary(failed=failure is not None)
            self._recorder.close(record, publish=False)
            self.window = self._logs.last = None
            record.last, self.has_failed = True, failure is not None
            self._recorder.publish(record)
            self._startup.session.loop_ended(self.has_failed)
        elif record.name in checkpoints.NAMES:
            checkpoints.close(self._recorder, record)
        else:
            self._recorder.close(record)

    def close_validation(self, validation: Validation) -> None:
        recorder = self._recorder
        recorder.close(validation, publish=False)
        if validation.auto and validation.last is not None:
            validation.end_ns = validation.last.end_ns
            validation.end_mark = validation.last.end_mark
        traces.close_part(recorder, validation)
        self.validation = validation.last = None
        outer = recorder.innermost(schema.ITERATION)
        self.iteration = outer if isinstance(outer, Iteration) else None
        # It is never held back: the undecided iteration that has ended it is not inside it.
        recorder.queue.put(validation)

    def leave_finished_validation(self) -> None:
        """Close a validation loop that the hooks found, if it has no open batch."""
        if self.validation is not None and self.validation.auto and self.iteration is None:
            self.close_validation(self.validation)

    def cut(self, iteration: Iteration | None) -> None:
        """End `iteration` if it has done its update, as validation or a checkpoint follows."""
        if iteration is not None and iteration.decided and iteration.updated:
            self.cut_short += not iteration.auto
            self.close_iteration(iteration)

    def close_iteration(self, iteration: Iteration) -> None:
        """Close a decided iteration. What is open inside it is moved out of it, and stays open."""
        recorder, stack, clock = self._recorder, self._recorder.stack, self._recorder.clock
        if self._paused.keeps_any:
            self._paused.end()
        if self._inspections.probe is not None:
            self._end_inspection(iteration)
        if self.boundary is not None and iteration.validation is None:
            self.close_boundary(iteration, failed=iteration.failure is not None)
        if self._steps.arriving:
            self._steps.receive()
        if clock.timeline is not None or clock.untimed_device:
            clock.describe(iteration, now_ns(), self._startup.world_size)
        above = stack[stack.index(iteration) + 1 :] if stack[-1] is not iteration else None
        recorder.close(iteration, publish=False)
        if above:
            _move_out(iteration, above)
        self.iteration = None
        if (validation := iteration.validation) is not None:
            validation.iterations += 1
            validation.last = iteration
        else:
            self._logs.last = iteration
            self._steps.count(iteration)
            if self.window is not None:
                loop = self.window.loop
                loop.iterations += 1
                if loop.window_size is None:
                    loop.window_size = self._window_size(iteration)
        if (captures := self.captures) and any(each.disturbs for each in captures):
            iteration.set(schema.PROFILED, True)
        recorder.publish(iteration)
        if self.boundary is None and (between := self._startup.session.between_iterations):
            between()
            if now_ns() - iteration.end_ns > _MOMENT_NS:
                # The session has written to wandb, which is no part of the next fetch.
                clock.shared_cuda_event = None
        if captures and self._advance_captures(iteration):
            return  # An inspection would show in the profile.
        if self._steps.updates >= self._inspections.due and self._outer(iteration) is None:
            self._inspections.begin_if_due(self._steps.updates)

    def _advance_captures(self, ended: Iteration) -> bool:
        """Return whether a profile disturbs the next step."""
        for capture in self.captures[:]:
            if ended.validation is None and ended.failure is None:
                capture.after_step(self._steps)
            else:
                capture.interrupt()
            if capture.is_over:
                self.captures.remove(capture)
        if disturbs := any(each.disturbs for each in self.captures):
            # The profiler's time is no part of the next fetch.
            self._recorder.clock.shared_cuda_event = None
        return disturbs

    def _end_inspection(self, iteration: Iteration) -> None:
        """A batch of validation is not inspected. The probe starts again after it."""
        if iteration.validation is None and iteration.failure is None:
            self._inspections.finish(iteration)
        else:
            self._inspections.abandon()

    def _window_size(self, first: Iteration) -> int:
        chosen = self._startup.session.settings.steps_per_trace
        return traces.window_size(first, self._startup.world_size) if chosen is None else chosen


def _move_out(iteration: Iteration, above: list[Record]) -> None:
    """Move open records out of an iteration. If they began after its update, it ends there."""
    for record in above:
        if record.parent not in above:
            record.parent = iteration.parent
    block = next((record for record in above if not record.suppressed), None)
    if block and iteration.stepped and 0 < iteration.stepped.end_ns <= block.start_ns:
        iteration.end_ns, iteration.end_mark = block.start_ns, block.start_mark
