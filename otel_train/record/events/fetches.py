"""The hooks report the fetches of loaders, and guess those of functions and queues."""

from dataclasses import dataclass
from typing import Any

from otel_train.base import schema
from otel_train.record.forwards import PausedForward
from otel_train.record.loops import OpenLoops
from otel_train.record.recorder import Recorder
from otel_train.record.records import Record, now_ns
from otel_train.record.rules import LoopRules
from otel_train.record.updates import Updates


@dataclass(slots=True, eq=False, repr=False)
class FetchEvents:
    _recorder: Recorder
    _loops: OpenLoops
    _rules: LoopRules
    _paused: PausedForward
    _updates: Updates

    def awaits_batch(self) -> bool:
        """Return whether no loader feeds the training, and the next update has not begun."""
        self._updates.check_weights(iteration := self._loops.iteration)
        idle = iteration is None or iteration.updated or not (iteration.worked or iteration.fetched)
        return idle and not self._rules.has_loader

    def begin(self, loader: int, first: bool, grad: bool) -> Record | None:
        """A loader is asked for a batch, which may be the `first` of a pass over it."""
        recorder = self._recorder
        if recorder.clock.times_spans and not recorder.clock.is_sharing:
            return recorder.clock.with_shared_event(self.begin, loader, first, grad)
        if (inside := recorder.inside) is None:
            self._rules.before_fetch(loader, grad, first)
        elif inside is schema.DATALOADING:
            recorder.busy_ns = now_ns()
        else:
            return None
        if (iteration := self._loops.iteration) is not None:
            iteration.loader = iteration.loader or loader
            if first and iteration.loader == loader:
                iteration.new_pass = True
        return recorder.open(Record(), schema.DATALOADING, None, True) if inside is None else None

    def end(self, record: Record, batch: Any) -> None:
        """The loader has returned this batch."""
        self._rules.end(record)
        if (iteration := self._loops.iteration) is not None:
            iteration.fetched = iteration.unused_batch = True
            iteration.count_batch(batch, self._recorder.clock.read)

    def begin_guessed(self) -> Record | None:
        """A function or a queue seems to bring a batch.

        That starts the next iteration sooner than its forward would, but has no say in what is an
        iteration, or validation. The machine's `end_guessed_fetch` follows.
        """
        if self._recorder.inside is not None:
            return None
        self._updates.check_weights(self._loops.iteration)
        self._paused.end_rollout()
        self._paused.end()
        iteration = self._loops.iteration or self._loops.open_iteration(found=True)
        if iteration.found and iteration.updated:
            self._rules.start_next(iteration)
        return self._recorder.open(Record(), schema.DATALOADING, auto=True)

    def count_guessed(self, batch: Any, *, first: bool) -> None:
        """A guessed fetch has returned this batch, and knows only now if it was the `first`."""
        if (iteration := self._loops.iteration) is not None:
            iteration.new_pass |= first
            iteration.count_batch(batch, self._recorder.clock.read)

    def loader_made(self) -> None:
        """A loader is made. If that follows a rollout, it hands out what was collected."""
        iteration = self._loops.iteration
        if iteration is None or not iteration.rollout or self._recorder.inside is not None:
            return
        last = iteration.validation and iteration.validation.last
        if not (last and last.loader == iteration.loader and not iteration.new_pass):
            iteration.rollout = "for learning"
