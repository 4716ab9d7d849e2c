"""What is open in one thread's loop, and the moves that change it. rules.py says when."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from otel_train.base import schema
from otel_train.base.guard import warn_once
from otel_train.base.phases import WORK_PHASES
from otel_train.base.settings import Settings
from otel_train.record import files, traces, values
from otel_train.record.forwards import PausedForward
from otel_train.record.logs import Logs
from otel_train.record.recorder import Attributes, Recorder
from otel_train.record.records import (
    Failure,
    Iteration,
    Loop,
    Record,
    TraceWindow,
    Validation,
    now_ns,
)

CHECKPOINTS = (schema.CHECKPOINT_SAVE, schema.CHECKPOINT_LOAD)

_DEVICE_SEARCHES = 10
_MOMENT_NS = 500_000


class SessionLink(Protocol):
    """What a thread's loop needs from the session."""

    settings: Settings
    between_iterations: Callable[[], None] | None

    def new_loop(self) -> Loop: ...

    def prepare_iterations(self, recorder: Recorder) -> int | None:
        """Get ready for a step, and return the number of ranks; None if it is too early."""

    def loop_ended(self, failed: bool) -> None: ...


@dataclass(slots=True, eq=False, repr=False)
class LoopState:
    """Other packages may read the public fields. Only the events of `LoopMachine` change them."""

    _session: SessionLink
    recorder: Recorder
    next_step: int
    window: TraceWindow | None = None
    validation: Validation | None = None
    iteration: Iteration | None = None
    """The innermost open iteration. None between the batches of a validation loop."""
    dormant: bool = False
    _paused: PausedForward = field(init=False)
    _logs: Logs = field(init=False)
    _epoch: int = 0
    _passes: Iterator[int] = field(default_factory=itertools.count)
    _searches: int = 0
    _world_size: int = 1
    _step_was_set: bool = False
    _step_given: bool = False
    _loaded_steps: dict[int, int | None] = field(default_factory=dict)
    """The updates that each optimizer had made before this run, by its own state."""
    _coming_steps: dict[int, list[Any]] = field(default_factory=dict)
    """The counters of each optimizer, while some of them are on their way from the GPU."""
    _updates: int = 0
    _cut_short: int = 0
    """Iterations that ended before the user's block did."""
    _looped: bool = False
    """A training loop has begun."""
    _failed: bool = False
    """The last one ended in an exception."""

    def __post_init__(self) -> None:
        self._paused, self._logs = PausedForward(self.recorder), Logs(self.recorder)
        self._step_given = self.next_step > 0

    # Opening

    def _open_loop(self, attributes: Attributes = None, *, auto: bool = False) -> None:
        window = TraceWindow()
        window.loop, window.auto = self._session.new_loop(), auto
        self.recorder.open(window, attributes)
        window.parent = None
        self.window, self._looped = window, True

    def _open_validation(self, attributes: Attributes) -> None:
        if self.iteration is not None and not self.iteration.decided:
            self._discard(self.iteration)
        self._cut(self.iteration)
        self._prepare()
        self.validation, self.iteration = self.recorder.open(Validation(), attributes), None
        self.validation.step = self.next_step

    def _open_iteration(self, attributes: Attributes = None, *, auto: bool = False) -> Iteration:
        """With `auto` it is undecided. Such a one may start inside another, and merge with it."""
        if self._searches < _DEVICE_SEARCHES:
            self._prepare()
        if self._coming_steps:
            self._receive_steps()
        recorder, validation, outer = self.recorder, self.validation, self.iteration
        if validation is None and self.window is None:
            self._open_loop(auto=True)
        iteration = self.iteration = recorder.open(Iteration(), attributes)
        iteration.step, iteration.epoch = self.next_step, self._epoch
        if auto:
            iteration.auto, iteration.decided = True, False
            # What ends inside it waits until we know where it belongs.
            recorder.hold()
        if validation is not None:
            traces.place_in_validation(recorder, iteration, validation)
        elif outer is None and self.window is not None:
            traces.place_in_window(recorder, iteration, self.window)
            if not auto:
                self.window = traces.turn_window(self.recorder, iteration, self.window)
        return iteration

    def _open_phase(self, name: str, attributes: Attributes = None, auto: bool = False) -> Record:
        record = Record()
        record.name, record.auto = name, auto
        if self.iteration is not None:
            if name is schema.BACKWARD:
                self.iteration.backwards += 1
            elif name is schema.OPTIMIZER_STEP:
                self.iteration.stepped = record
        return self.recorder.open(record, attributes)

    def _open_checkpoint(self, name: str, attributes: Attributes, auto: bool = False) -> Record:
        self._cut(self.iteration)
        record = self._open_phase(name, {schema.STEP: self.next_step, **(attributes or {})}, auto)
        if auto and (path := files.local_path(attributes or {})) is not None:
            record.paths = (path,)
        return record

    def _add_file(self, name: str, attributes: Mapping[str, Any]) -> Record | None:
        """Open the last checkpoint again, if this is another of its files."""
        if (last := self.recorder.take_pending_checkpoint()) is None:
            return None
        if not files.belongs(last, name, attributes):
            self.recorder.publish(last)
            return None
        last.paths += (files.local_path(attributes) or "",)
        last.file_ns = now_ns()
        self.recorder.resume(last)
        return last

    def _open_suppressed(self, name: str) -> None:
        """A phase inside itself is one thing, and gets one span."""
        record = Record()
        record.name, record.suppressed = name, True
        self.recorder.open(record)

    def _prepare(self) -> None:
        # Several times, as a model may reach its GPU only after the first batch is loaded.
        if (world_size := self._session.prepare_iterations(self.recorder)) is not None:
            self._searches, self._world_size = self._searches + 1, world_size

    def _wake(self) -> None:
        """The process has shown that it trains, or that its user wants spans."""
        if self.dormant:
            self.dormant = False
            if self.iteration is not None:
                self._prepare()

    def _receive_steps(self) -> None:
        """Go on from the count of each optimizer whose counters have all reached the host."""
        if self._step_given:
            self._coming_steps.clear()
        if any(values.arrived(each) is None for each in self._coming_steps.values()):
            self.recorder.poll_device()
        for optimizer, counters in list(self._coming_steps.items()):
            if (counts := values.arrived(counters)) is not None:
                del self._coming_steps[optimizer]
                self._resume(optimizer, int(max(counts, default=0)) or None)

    def _resume(self, optimizer: int, updates: int | None) -> None:
        self._loaded_steps[optimizer] = updates
        if known := [each for each in self._loaded_steps.values() if each is not None]:
            # One that steps several times in an iteration has counted more.
            self.next_step = min(known)
            for record in self.recorder.stack:
                if type(record) is Iteration and record.validation is None:
                    record.step = self.next_step

    # Deciding what an undecided iteration is

    def _make_training(self, iteration: Iteration) -> None:
        """It trains, which ends a validation loop around it, unless the user has placed that."""
        validation, outer = self.validation, self._outer(iteration)
        if validation is not None and not validation.auto:
            self._decide(iteration)
            return
        if validation is not None:
            self._close_validation(validation)
            iteration.validation, iteration.step = None, self.next_step
            iteration.parent = outer or self.window
            if outer is None and self.window is not None and not iteration.shared:
                traces.place_in_window(self.recorder, iteration, self.window)
        if outer is not None:
            outer.worked |= iteration.worked
            outer.fetched_tokens += iteration.fetched_tokens
            if iteration.fetched_samples is not None:
                outer.fetched_samples = (outer.fetched_samples or 0) + iteration.fetched_samples
            self._discard(iteration)
        else:
            if iteration.parent is not self.window:
                self.window = traces.turn_window(self.recorder, iteration, self.window)
            self._decide(iteration)

    def _make_validation(self, iteration: Iteration) -> None:
        """It validates, in a new validation loop if need be."""
        if self.validation is None:
            outer, stack = self._outer(iteration), self.recorder.stack
            if iteration.shared:
                self.window = traces.turn_window(self.recorder, iteration, self.window)
            validation = self.recorder.adopt(Validation(), outer or self.window, iteration)
            stack.insert(stack.index(iteration), validation)
            self._cut(outer)
            validation.auto, validation.step = True, self.next_step
            self.validation, self.iteration = validation, iteration
            traces.place_in_validation(self.recorder, iteration, validation)
        for record in (*self.recorder.held, *self._paused.kept(), *self.recorder.stack):
            if record.name is schema.ROLLOUT and record.auto:
                record.name = schema.FORWARD
        self._decide(iteration)

    def _discard(self, iteration: Iteration) -> None:
        """It turned out to be no iteration. What happened in it goes to its parent."""
        outer = None if self.validation else self._outer(iteration)
        if iteration.shared:
            self.window = traces.turn_window(self.recorder, iteration, self.window)
        else:
            iteration.parent = self.validation or outer or self.window
        iteration.suppressed = True
        self.recorder.pause(iteration)
        self.iteration = outer
        self._decide(iteration)
        self._logs.move(iteration, outer, self.validation)

    def _decide(self, iteration: Iteration) -> None:
        iteration.decided = True
        self.recorder.release()

    def _outer(self, iteration: Iteration) -> Iteration | None:
        for record in self.recorder.stack:
            if type(record) is Iteration:
                return None if record is iteration else record
        return None

    # Closing

    def _close(self, record: Record, failure: Failure | None) -> None:
        record.failure = failure
        if type(record) is Record:
            self._close_phase(record)
        elif type(record) is Iteration and not record.decided:
            self._discard(record)
        elif type(record) is Iteration:
            self._close_iteration(record)
        elif type(record) is Validation:
            self._close_validation(record)
        elif type(record) is TraceWindow:
            self.recorder.pause(record)
            self.window = self._logs.last = None
            record.last, self._failed = True, failure is not None
            self.recorder.publish(record)
            self._session.loop_ended(self._failed)

    def _close_phase(self, record: Record) -> None:
        recorder = self.recorder
        recorder.pause(record)
        if record.name in CHECKPOINTS:
            files.note_size(record)
            if record.paths and not record.suppressed and record.failure is None:
                recorder.pending_checkpoint.append(record)
                return
        if not record.suppressed:
            recorder.publish(record)

    def _close_validation(self, validation: Validation) -> None:
        recorder = self.recorder
        recorder.pause(validation)
        if validation.auto and validation.last is not None:
            validation.end_ns = validation.last.end_ns
            validation.end_mark = validation.last.end_mark
        traces.close_part(recorder, validation)
        self.validation = validation.last = None
        outer = recorder.innermost(schema.ITERATION)
        self.iteration = outer if isinstance(outer, Iteration) else None
        # Never held back: the undecided iteration that has ended it is not inside it.
        recorder.queue.put(validation)

    def _cut(self, iteration: Iteration | None) -> None:
        """End `iteration` if it has done its update: validation or a checkpoint follows."""
        if iteration is not None and iteration.decided and iteration.updated:
            self._cut_short += not iteration.auto
            self._close_iteration(iteration)

    def _close_iteration(self, iteration: Iteration) -> None:
        """What is still open inside it is moved out of it, and stays open."""
        recorder, stack = self.recorder, self.recorder.stack
        self._paused.end()
        if self._coming_steps:
            self._receive_steps()
        if recorder.timeline is not None:
            self._describe_device(iteration)
        above = stack[stack.index(iteration) + 1 :] if stack[-1] is not iteration else None
        recorder.pause(iteration)
        if above:
            _move_out(iteration, above)
        self.iteration = None
        if (validation := iteration.validation) is not None:
            validation.iterations += 1
            validation.last = iteration
        else:
            self._count(iteration)
        recorder.publish(iteration)
        if self._session.between_iterations is not None:
            self._session.between_iterations()
            if recorder.at_once and now_ns() - iteration.end_ns > _MOMENT_NS:
                # It has written to wandb, which is no part of the next fetch.
                recorder.at_once.clear()

    def _describe_device(self, iteration: Iteration) -> None:
        recorder = self.recorder
        if recorder.timeline is not None:
            if (memory := recorder.timeline.memory()) is not None:
                iteration.allocated_bytes, peak_bytes = memory
                iteration.set(schema.GPU_MEMORY_PEAK, peak_bytes)
            if not recorder.times_device:
                recorder.poll_device()
        if recorder.timeline is not None and self._world_size > 1:
            if not recorder.times_device:
                # The host waits wherever it next needs a result.
                iteration.hide_waits(WORK_PHASES)
            elif recorder.timeline.streams.waits_unseen:
                iteration.hide_waits(set(WORK_PHASES) - {schema.DATALOADING})

    def _count(self, iteration: Iteration) -> None:
        self._logs.last = iteration
        if not self._updates:
            # An optimizer does not count the steps that a scaler has skipped.
            agreed = len({*self._loaded_steps.values()} - {None}) == 1 and not iteration.scaled
            if self._coming_steps:
                self._coming_steps.clear()
                agreed = False
                warn_once(
                    "step count",
                    "the optimizer's step count could not be read from the GPU without waiting. "
                    "If this run is resumed, call ot.set_step(n) or set OTEL_TRAIN_FIRST_STEP",
                )
            counted = schema.FROM_OPTIMIZER if agreed else schema.FROM_ZERO
            iteration.step_source = schema.GIVEN if self._step_given else counted
        self._updates += 1
        if self._step_was_set:
            self._step_was_set = False
        elif iteration.failure is None or iteration.stepped is not None:
            self.next_step = iteration.step + 1
        if self.window is not None:
            loop = self.window.loop
            loop.iterations += 1
            if loop.window_size is None:
                loop.window_size = self._session.settings.steps_per_trace
            if loop.window_size is None:
                loop.window_size = traces.window_size(iteration, self._world_size)


def _move_out(iteration: Iteration, above: list[Record]) -> None:
    """These were open inside it. If they began after its update, it ends where they begin."""
    for record in above:
        if record.parent not in above:
            record.parent = iteration.parent
    block = next((record for record in above if not record.suppressed), None)
    if block and iteration.stepped and 0 < iteration.stepped.end_ns <= block.start_ns:
        iteration.end_ns, iteration.end_mark = block.start_ns, block.start_mark
