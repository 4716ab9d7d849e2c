"""The values of each `ot.log` go to the iteration that they belong to."""

from collections.abc import Mapping
from typing import Any

from otel_train.record import values
from otel_train.record.recorder import Recorder
from otel_train.record.records import Iteration, Note, Validation, now_ns

MAX_LOGS = 10_000
"""An iteration keeps this many calls of `log`. Further ones count for the window alone."""


class Logs:
    def __init__(self, recorder: Recorder) -> None:
        self.last: Iteration | None = None
        """The training iteration that ended last. A log that follows its block is still its own."""
        self._recorder = recorder
        self._training_logs = False

    def add(
        self, given: Mapping[str, Any], iteration: Iteration | None, validation: Validation | None
    ) -> None:
        """Keep the values of one call. `iteration` and `validation` are the open ones."""
        if iteration is None and validation is not None and self._follows_evaluation(validation):
            validation = None
        self._training_logs |= validation is None
        iteration = iteration or (validation.last if validation else self.last)
        holder = iteration or Note()
        entry = self._recorder.clock.copy_values(holder, given, values.MAX_LOGGED_ITEMS)
        if iteration is None or len(iteration.logs or ()) >= MAX_LOGS:
            self._note([entry], holder, validation)
            return
        if iteration.logs is None:
            iteration.logs = []
        iteration.logs.append(entry)
        if iteration.taken:
            # The worker pops what it reads, so the entry counts once, whoever wins this race.
            self._note(iteration.logs, iteration, validation)

    def move(
        self, discarded: Iteration, outer: Iteration | None, validation: Validation | None
    ) -> None:
        """Pass on the logs of an iteration that was discarded."""
        logs, discarded.logs = discarded.logs, None
        if logs and outer is not None:
            outer.logs = [*(outer.logs or ()), *logs]
            outer.awaited += discarded.awaited
        elif logs:
            self._note(logs, discarded, validation)

    def _follows_evaluation(self, validation: Validation) -> bool:
        """Return whether a log is the training step's, in a body that evaluates and then logs."""
        if not validation.auto or not self.last or self.last.logs is not None:
            return False
        return self._training_logs or bool(validation.last and validation.last.logs is not None)

    def _note(
        self, logs: list[dict[str, Any]], holder: Iteration | Note, validation: Validation | None
    ) -> None:
        note = Note()
        note.logs = logs
        note.validation, note.awaited, note.end_ns = validation, holder.awaited, now_ns()
        self._recorder.publish(note)
