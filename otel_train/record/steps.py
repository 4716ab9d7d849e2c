"""The step count numbers the training iterations, and goes on where a resumed run has stopped."""

from typing import Any

from otel_train.base import schema
from otel_train.base.guard import warn_once
from otel_train.record import values
from otel_train.record.recorder import Recorder
from otel_train.record.records import Iteration
from otel_train.sensors.cuda import Mark


class StepCount:
    """The count can be resumed from an optimizer's state until it is settled.

    from zero --load--> arriving from the GPU --receive--> from the optimizer
        |                          |                              |
        +--------------------------+--- set, or a first update ---+--> settled
    """

    def __init__(self, recorder: Recorder, first_step: int) -> None:
        self.next = first_step
        self.updates = 0
        """The training iterations that have ended in this run."""
        self.is_given = first_step > 0
        """The user or a trainer has said which step it is."""
        self.was_told = False
        """They have said so since the last training iteration ended."""
        self.loaded: dict[int, int | None] = {}
        """The updates that each optimizer had made before this run, by its own state."""
        self.was_loaded = False
        """An optimizer's state has been loaded, so the run is a resumed one."""
        self.arriving: dict[int, list[Any]] = {}
        """The counters of each optimizer, while some of them are on their way from the GPU."""
        self._recorder = recorder
        self._was_set_in_iteration = False

    def set(self, step: int, iteration: Iteration | None) -> None:
        """Give that number to the next iteration. The open one is the next, if it is undecided."""
        self.next, self.is_given, self.was_told = step, True, True
        if iteration is not None and not iteration.decided:
            iteration.step = step
        else:
            self._was_set_in_iteration = any(type(r) is Iteration for r in self._recorder.stack)

    def begin_again(self, first_step: int) -> None:
        """Count from 0 in a new run, whose first iteration has had the number `first_step`."""
        self.next, self.updates = max(self.next - first_step, 0), 0
        self.is_given, self.was_loaded = self.was_told, False
        self.loaded.clear()

    def load(self, optimizer: int, counters: list[Any]) -> None:
        """Take the largest of these numbers or tensors for an optimizer's updates before this run.

        A tensor on a GPU counts only if it reaches the host before the first iteration ends.
        """
        self.loaded[optimizer] = None
        read = self._recorder.clock.read
        counts = [each if isinstance(each, int | float) else read(each) for each in counters]
        # A mark without a value stands for a counter that cannot be read.
        self.arriving[optimizer] = [Mark() if each is None else each for each in counts]
        self.receive()

    def receive(self) -> None:
        """Go on from the count of each optimizer whose counters have all reached the host."""
        if self.is_given:
            self.arriving.clear()
        if any(values.arrived(each) is None for each in self.arriving.values()):
            self._recorder.clock.poll()
        for optimizer, counters in list(self.arriving.items()):
            if (counts := values.arrived(counters)) is not None:
                del self.arriving[optimizer]
                self.loaded[optimizer] = int(max(counts, default=0)) or None
                self._resume()

    def count(self, iteration: Iteration) -> None:
        """Count a training iteration that has ended. One that failed early may be tried again."""
        if not self.updates:
            iteration.step_source = self._settle(iteration)
        self.updates, self.was_told = self.updates + 1, self._was_set_in_iteration
        if self._was_set_in_iteration:
            self._was_set_in_iteration = False
        elif iteration.failure is None or iteration.stepped is not None:
            self.next = iteration.step + 1

    def _resume(self) -> None:
        if known := [each for each in self.loaded.values() if each is not None]:
            # An optimizer that steps several times in an iteration has counted more.
            self.next = min(known)
            for record in self._recorder.stack:
                if type(record) is Iteration and record.validation is None:
                    record.step = self.next

    def _settle(self, first: Iteration) -> str:
        """Return where the first iteration's number comes from."""
        # An optimizer does not count the steps that a scaler has skipped.
        agreed = len({*self.loaded.values()} - {None}) == 1 and not first.scaled
        if self.arriving:
            self.arriving.clear()
            agreed = False
            warn_once(
                "step count",
                "the optimizer's step count could not be read from the GPU without waiting. "
                "If this run is resumed, call ot.set_step(n) or set OTEL_TRAIN_FIRST_STEP",
            )
        if self.is_given:
            return schema.GIVEN
        if self.was_loaded and not any(self.loaded.values()):
            return schema.UNCOUNTED
        return schema.FROM_OPTIMIZER if agreed else schema.FROM_ZERO
