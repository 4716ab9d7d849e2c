"""A trainer tells what the hooks cannot see, such as where its updates begin and end.

The schedule of a pipeline and the end of a process group use some of these events too.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from otel_train.base import schema
from otel_train.record.epochs import Epochs
from otel_train.record.forwards import PausedForward
from otel_train.record.loops import OpenLoops
from otel_train.record.recorder import Recorder
from otel_train.record.records import Record
from otel_train.record.rules import LoopRules
from otel_train.record.startup import Startup
from otel_train.record.steps import StepCount
from otel_train.record.updates import Updates


@dataclass(slots=True, eq=False, repr=False)
class TrainerEvents:
    _recorder: Recorder
    _loops: OpenLoops
    _rules: LoopRules
    _paused: PausedForward
    _startup: Startup
    _steps: StepCount
    _epochs: Epochs
    _updates: Updates
    _held_fetch: Record | None = None

    def adopt_loop(self) -> bool:
        """Take over a loop that `otel-train run` has begun, as the script made an optimizer."""
        window = self._loops.window
        if window is None or not window.auto or window.loop.iterations:
            return False
        self.end_validation()
        self._startup.wake(self._loops.iteration)
        window.auto = False
        return True

    def begin_update(self) -> None:
        """The trainer is about to work on an update, or on one of its batches."""
        if self._recorder.inside is None:
            self._paused.end()
            iteration = self._loops.iteration or self._loops.open_iteration(found=True)
            validated = iteration.worked and not (iteration.decided or iteration.rollout)
            if iteration.found and (iteration.stepped or validated):
                self._rules.start_next(iteration)

    def end_update(self, updates: int | None = None) -> None:
        """An update is done, maybe by an optimizer that we cannot see.

        `updates` is the number so far, by the trainer's count.
        """
        self._updates.seen = True
        if self._recorder.inside is None:
            self._rules.before_step(None)
            if (iteration := self._loops.iteration) and iteration.found and not iteration.stepped:
                self._rules.finish(iteration)
        if updates is not None:
            self._steps.set(updates, self._loops.iteration)

    def cut_iteration(self) -> None:
        """The last update is over, and what follows is no part of it."""
        self._paused.end()
        self._loops.cut(self._loops.iteration)

    def end_validation(self) -> None:
        """End a validation loop that the hooks found, as nothing more will come of it."""
        self._rules.settle()
        if (validation := self._loops.validation) is not None and validation.auto:
            self._rules.end(validation)

    def set_epoch(self, epoch: int | None) -> None:
        """The trainer tells its epoch. With None, the passes over the loader count again."""
        self._epochs.set(epoch, self._loops.iteration)

    def describe(self, name: str, attributes: Mapping[str, Any]) -> None:
        if (record := self._recorder.innermost(name)) is not None:
            self._recorder.describe(record, attributes)

    def hold_fetch(self) -> bool:
        """End the open fetch, if that is innermost. It gets a span only if `use_fetch` follows."""
        stack = self._recorder.stack
        self._held_fetch = stack[-1] if stack and stack[-1].name is schema.DATALOADING else None
        if self._held_fetch is not None:
            self._recorder.close(self._held_fetch, publish=False)
        return self._held_fetch is not None

    def use_fetch(self) -> None:
        fetch, self._held_fetch = self._held_fetch, None
        if fetch is not None:
            self._recorder.publish(fetch)
