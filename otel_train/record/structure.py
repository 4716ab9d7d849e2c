"""Loops, windows, iterations and validation: the frame that one thread's phases hang in."""

import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from otel_train import schema
from otel_train.record import values
from otel_train.record.recorder import Recorder
from otel_train.record.records import (
    Failure,
    Iteration,
    Loop,
    Note,
    Record,
    TraceWindow,
    Validation,
    ValidationPart,
    now_ns,
)
from otel_train.runtime.guard import UNBALANCED, warn_once
from otel_train.sensors.cuda import Mark
from otel_train.settings import Settings

RANKS_PER_TRACE = 16
SPANS_PER_TRACE = 2000
STEPS_PER_TRACE = 20
VALIDATION_IN_WINDOW = 50
VALIDATION_PER_PART = 500
MAX_LOGS = 10_000
"""Calls of `log` that one iteration keeps; further ones count for the window alone."""

_DEVICE_SEARCHES = 10
_UNWINDING_NS = 200_000_000
_FRAMES = (TraceWindow, Validation, Iteration)

Attributes = Mapping[str, Any] | None


class SessionLink(Protocol):
    """What a thread's structure needs from the session."""

    settings: Settings
    world_size: int
    between_iterations: Callable[[], None] | None

    def new_loop(self) -> Loop: ...

    def prepare_iterations(self, recorder: Recorder) -> None: ...

    def loop_ended(self, failed: bool) -> None: ...


class Structure:
    """Opens and closes the records that hold others, and counts the steps."""

    def __init__(self, run: SessionLink, recorder: Recorder, first_step: int) -> None:
        self.recorder = recorder
        self.window: TraceWindow | None = None
        self.validation: Validation | None = None
        self.iteration: Iteration | None = None
        """The innermost open iteration."""
        self.last: Iteration | None = None
        """The training iteration that ended last."""
        self.next_step = first_step
        self.epoch = 0
        self.loops = 0
        self.failed = False
        """The last loop ended in an exception."""
        self.cut = 0
        """Iterations that ended before the user's block did."""
        self.abandoned: Iteration | None = None
        """An iteration that ended as its `for` loop was left, by `break` or by an exception."""
        self._run = run
        self._passes = itertools.count()
        self._searches = _DEVICE_SEARCHES
        self._step_was_set = self._training_logs = False
        self._held: list[Record] = []

    # Loops

    def open_loop(self, attributes: Attributes = None, *, auto: bool = False) -> TraceWindow:
        window = TraceWindow()
        window.loop, window.auto = self._run.new_loop(), auto
        self.recorder.open(window, attributes)
        window.parent = None
        self.window = window
        self.loops += 1
        return window

    def open_validation(self, attributes: Attributes = None) -> Validation:
        self.cut_iteration()
        self._prepare()
        validation = self.recorder.open(Validation(), attributes)
        validation.step = self.next_step
        self.validation, self.iteration = validation, None
        return validation

    def set_step(self, step: int) -> None:
        self.next_step = step
        iteration = self.iteration
        if iteration is not None and not iteration.decided:
            iteration.step = step
        else:
            self._step_was_set = any(type(r) is Iteration for r in self.recorder.stack)

    def new_epoch(self) -> None:
        self.epoch = next(self._passes)

    # Iterations

    def open_iteration(self, attributes: Attributes = None, *, decided: bool = True) -> Iteration:
        """Start an iteration. An undecided one may start inside another, and merge with it."""
        if self._searches:
            self._prepare()
        validation, outer = self.validation, self.iteration
        if validation is None and self.window is None:
            self.open_loop(auto=True)
        iteration = self.iteration = self.recorder.open(Iteration(), attributes)
        iteration.step, iteration.epoch = self.next_step, self.epoch
        if not decided:
            # What ends inside it waits until we know where it belongs.
            iteration.decided = False
            self.recorder.publish = self._held.append
        if validation is not None:
            self._place_in_validation(iteration, validation)
        elif outer is None:
            self._place_in_window(iteration)
            if decided and iteration.parent is not self.window:
                self._turn_window(iteration)
        return iteration

    def make_training(self, iteration: Iteration) -> None:
        """Settle that an undecided iteration trains, which ends a validation loop around it."""
        outer = self._outer(iteration)
        if (validation := self.validation) is not None:
            self.recorder.publish = self.recorder.tape.put
            self.close_validation(validation)
            iteration.validation, iteration.step = None, self.next_step
            iteration.parent = outer or self.window
            if outer is None and not iteration.shared:
                self._place_in_window(iteration)
        if outer is not None:
            self.discard_iteration(iteration)
        else:
            self._turn_window(iteration)
            self.release(iteration)

    def make_validation(self, iteration: Iteration) -> None:
        """Settle that an undecided iteration validates, in a new validation loop if need be."""
        if self.validation is None:
            outer = self._outer(iteration)
            if iteration.shared:
                self._turn_window(iteration)
            validation = self.recorder.adopt(Validation(), outer or self.window, iteration)
            stack = self.recorder.stack
            stack.insert(stack.index(iteration), validation)
            self._cut(outer)
            validation.auto, validation.step = True, self.next_step
            self.validation, self.iteration = validation, iteration
            self._place_in_validation(iteration, validation)
        self.release(iteration)

    def release(self, iteration: Iteration) -> None:
        """Pass on what has ended inside an undecided iteration."""
        iteration.decided = True
        self.recorder.publish = put = self.recorder.tape.put
        for record in self._held:
            put(record)
        self._held.clear()

    @property
    def held(self) -> int:
        return len(self._held)

    def discard_iteration(self, iteration: Iteration) -> None:
        """Take back an iteration that was none. What happened in it goes to its parent."""
        outer = None if self.validation else self._outer(iteration)
        if iteration.shared:
            self._turn_window(iteration)
        else:
            iteration.parent = self.validation or outer or self.window
        iteration.void = True
        self.recorder.pause(iteration)
        self.iteration = outer
        self.release(iteration)
        if iteration.logs and outer is not None:
            outer.logs = [*(outer.logs or ()), *iteration.logs]
            outer.awaited += iteration.awaited
        elif iteration.logs:
            self._note(iteration.logs, iteration.awaited, self.validation)

    def close_iteration(self, iteration: Iteration) -> None:
        recorder = self.recorder
        if recorder.timeline is not None:
            iteration.set(schema.GPU_MEMORY_PEAK, recorder.timeline.memory_peak())
            recorder.poll_device()
        above = recorder.stack[-1] is not iteration and self._lift_above(iteration)
        recorder.pause(iteration)
        if above and iteration.stepped and iteration.stepped.start_ns < above.start_ns:
            iteration.end_ns, iteration.end_mark = above.start_ns, above.start_mark
        self.iteration = None
        if (validation := iteration.validation) is not None:
            validation.iterations += 1
            validation.last = iteration
        else:
            self._count(iteration)
        recorder.publish(iteration)
        if self._run.between_iterations is not None:
            self._run.between_iterations()

    def cut_iteration(self) -> None:
        """End the open iteration, if it has done its update: validation or a checkpoint follows."""
        self._cut(self.iteration)

    def _cut(self, iteration: Iteration | None) -> None:
        if iteration is not None and iteration.stepped is not None and iteration.stepped.end_ns:
            self.cut += not iteration.auto
            self.close_iteration(iteration)

    def close_validation(self, validation: Validation) -> None:
        recorder = self.recorder
        recorder.pause(validation)
        if validation.auto and validation.last is not None:
            validation.end_ns = validation.last.end_ns
            validation.end_mark = validation.last.end_mark
        self._close_part(validation)
        validation.last = None
        self.validation = None
        outer = recorder.innermost(schema.ITERATION)
        self.iteration = outer if isinstance(outer, Iteration) else None
        recorder.publish(validation)

    # Phases

    def open_phase(self, name: str, attributes: Attributes = None) -> Record:
        record = Record()
        record.name = name
        if self.iteration is not None:
            if name is schema.BACKWARD:
                self.iteration.backwards += 1
            elif name is schema.OPTIMIZER_STEP:
                self.iteration.stepped = record
        return self.recorder.open(record, attributes)

    def open_checkpoint(self, name: str, attributes: Mapping[str, Any]) -> Record:
        self.cut_iteration()
        return self.open_phase(name, {schema.STEP: self.next_step, **attributes})

    # Closing anything

    def close(self, record: Record, failure: Failure | None = None) -> None:
        """End `record`, and first what was left open inside it."""
        recorder = self.recorder
        holds_iterations = isinstance(record, _FRAMES)
        if holds_iterations and recorder.observer is not None:
            recorder.observer.settle(failure)
            if isinstance(record, TraceWindow):
                record = self.window or record
            if record not in recorder.stack:
                return
        if failure is not None and self.abandoned is not None:
            self._blame_abandoned(self.abandoned, failure)
        for inner in reversed(recorder.stack[recorder.stack.index(record) + 1 :]):
            # The user's own spans need not line up with the iterations that we find.
            if inner.auto and isinstance(inner, _FRAMES) and not holds_iterations:
                continue
            if not inner.auto and failure is None:
                warn_once(UNBALANCED, f"{inner.name!r} was still open when {record.name!r} ended")
            self._close_one(inner, failure)
        self._close_one(record, failure)

    def interrupt(self, failure: Failure) -> None:
        """End all that is open, and record no more. Any thread may call this."""
        recorder = self.recorder
        tape = recorder.disconnect()
        end_ns = now_ns()
        if self.abandoned is not None and failure.exception_type:
            self._blame_abandoned(self.abandoned, failure)
        if self.validation is not None and (part := self.validation.part) is not None:
            part.end_ns = end_ns
            self._held.append(part)
        stack = recorder.stack[::-1]
        for record in stack:
            record.end_ns, record.failure, record.end_mark = end_ns, failure, None
            if isinstance(record, TraceWindow):
                record.last = True
        for record in [*self._held, *stack]:
            tape.put(record)

    # Logging

    def log(self, given: Mapping[str, Any]) -> None:
        validation = self.validation
        if validation is not None and self._follows_evaluation(validation):
            validation = None
        self._training_logs |= validation is None
        iteration = self.iteration or (validation.last if validation else self.last)
        holder = iteration or Note()
        entry = self.recorder.copy(holder, given, values.MAX_LOGGED_ITEMS)
        if iteration is None or len(iteration.logs or ()) >= MAX_LOGS:
            self._note([entry], holder.awaited, validation)
            return
        if iteration.logs is None:
            iteration.logs = []
        iteration.logs.append(entry)
        if iteration.taken:
            # The worker pops what it reads, so the entry counts once, whoever wins this race.
            self._note(iteration.logs, iteration.awaited, validation)

    def _follows_evaluation(self, validation: Validation) -> bool:
        """Whether a log is the training step's, in a body that evaluates first and logs last."""
        if not validation.auto or self.iteration or not self.last or self.last.logs is not None:
            return False
        return self._training_logs or bool(validation.last and validation.last.logs is not None)

    def _note(
        self, logs: list[dict[str, Any]], awaited: tuple[Mark, ...], validation: Validation | None
    ) -> None:
        note = Note()
        note.logs = logs
        note.validation, note.awaited, note.end_ns = validation, awaited, now_ns()
        self.recorder.publish(note)

    # The rest

    def _prepare(self) -> None:
        # A model may reach its GPU only after the first batch is loaded.
        self._searches = max(0, self._searches - 1)
        self._run.prepare_iterations(self.recorder)

    def _outer(self, iteration: Iteration) -> Iteration | None:
        outermost = next(r for r in self.recorder.stack if isinstance(r, Iteration))
        return None if outermost is iteration else outermost

    def _close_one(self, record: Record, failure: Failure | None) -> None:
        record.failure = failure
        if record.void:
            self.recorder.pause(record)
        elif isinstance(record, Iteration):
            self.close_iteration(record)
        elif isinstance(record, Validation):
            self.close_validation(record)
        elif isinstance(record, TraceWindow):
            record.last = True
            self.window = self.last = None
            self.recorder.close(record)
            self.failed = failure is not None
            self._run.loop_ended(self.failed)
        elif record.name in (schema.CHECKPOINT_SAVE, schema.CHECKPOINT_LOAD):
            self.recorder.pause(record)
            _note_file_size(record)
            self.recorder.publish(record)
        else:
            self.recorder.close(record)

    def _count(self, iteration: Iteration) -> None:
        self.last = iteration
        if self._step_was_set:
            self._step_was_set = False
        elif iteration.failure is None or iteration.stepped is not None:
            self.next_step = iteration.step + 1
        if self.window is not None:
            loop = self.window.loop
            loop.iterations += 1
            if loop.window_size is None:
                loop.window_size = self._window_size(iteration)

    def _window_size(self, first: Iteration) -> int:
        if self._run.settings.steps_per_trace is not None:
            return self._run.settings.steps_per_trace
        # Only what is the same on every rank may count here, as they must agree without talking.
        spans = (3 + 3 * max(first.backwards, 1)) * min(self._run.world_size, RANKS_PER_TRACE)
        return max(1, min(STEPS_PER_TRACE, SPANS_PER_TRACE // spans))

    def _place_in_window(self, iteration: Iteration) -> None:
        window = self.window
        assert window is not None
        if iteration.parent is not window:
            stack = self.recorder.stack
            for record in stack[stack.index(window) + 1 : stack.index(iteration)]:
                record.detached = True
            iteration.parent = window
        loop = window.loop
        if loop.window_size and loop.iterations // loop.window_size > window.ordinal:
            following = self.recorder.adopt(TraceWindow(), None, iteration)
            following.loop, following.ordinal = loop, loop.iterations // loop.window_size
            following.auto, following.attributes = window.auto, window.attributes
            iteration.parent = following

    def _turn_window(self, iteration: Iteration) -> None:
        window, following = self.window, iteration.parent
        if window is not None and following is not window and isinstance(following, TraceWindow):
            stack = self.recorder.stack
            stack[stack.index(window)] = self.window = following
            window.end_ns, window.end_mark = following.start_ns, following.start_mark
            self.recorder.move_range(window, following)
            self.recorder.tape.put(window)

    def _place_in_validation(self, iteration: Iteration, validation: Validation) -> None:
        iteration.validation, iteration.batch = validation, validation.iterations
        iteration.step = validation.step
        beyond = iteration.batch - VALIDATION_IN_WINDOW
        part = validation.part
        if beyond >= 0 and (not part or iteration.batch - part.first_batch >= VALIDATION_PER_PART):
            self._close_part(validation)
            part = validation.part = self.recorder.adopt(ValidationPart(), None, iteration)
            part.validation, part.first_batch = validation, iteration.batch
        iteration.parent = part or validation

    def _close_part(self, validation: Validation) -> None:
        part, last, validation.part = validation.part, validation.last, None
        if part is not None and last is not None and last.batch >= part.first_batch:
            part.end_ns, part.end_mark = last.end_ns, last.end_mark
            self.recorder.tape.put(part)

    def _lift_above(self, iteration: Iteration) -> Record:
        """Move what is still open inside `iteration` out of it, and return the outermost."""
        stack = self.recorder.stack
        above = stack[stack.index(iteration) + 1]
        above.parent = iteration.parent
        return above

    def _blame_abandoned(self, iteration: Iteration, failure: Failure) -> None:
        self.abandoned = None
        just_ended = now_ns() - iteration.end_ns < _UNWINDING_NS
        if just_ended and self.recorder.moved_ns == iteration.end_ns:
            iteration.failure = failure


def _note_file_size(checkpoint: Record) -> None:
    # The worker would come too late: people write to a temporary name and rename it at once.
    path = (checkpoint.attributes or {}).get(schema.CHECKPOINT_PATH)
    if isinstance(path, str) and os.path.isfile(path):
        checkpoint.set(schema.CHECKPOINT_BYTES, os.path.getsize(path))
