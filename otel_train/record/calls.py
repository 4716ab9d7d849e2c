"""Counts each step's calls, so that a hang can be traced to the step in which ranks parted."""

from collections import Counter, deque

from otel_train.base import schema
from otel_train.record.records import Iteration, Record, iteration_around

MOST_CHANGES = 64

Changes = list[tuple[int, int]]
"""Each step in which a count changed, with its new value."""

_PHASES = (schema.DATALOADING, schema.FORWARD, schema.BACKWARD)
_PAIRED = ("send", "recv")


class CallCounts:
    """The worker adds the ended records. Only changes are kept, so a steady job needs no room.

    A step has three counts: its fetches less its backward passes, its forward passes less its
    backward passes, and its collectives.
    """

    def __init__(self) -> None:
        self.last_step: int | None = None
        self._changes = [deque[tuple[int, int]](maxlen=MOST_CHANGES) for _ in range(3)]
        self._counts = Counter[str]()

    def changes(self) -> list[Changes]:
        """Return the changes of the three counts. Any thread may ask."""
        return [list(each.copy()) for each in self._changes]

    def add(self, record: Record) -> None:
        if record.suppressed:
            return
        if record.name in _PHASES:
            iteration = iteration_around(record)
            self._counts[record.name] += iteration is not None and iteration.validation is None
        elif record.name in (schema.GRADIENT_SYNC, schema.COLLECTIVE):
            # Also outside training: one rank may validate while the others are in the barrier.
            operation = (record.attributes or {}).get(schema.COLLECTIVE_OP, "")
            self._counts[schema.COLLECTIVE] += not str(operation).startswith(_PAIRED)
        elif isinstance(record, Iteration) and record.validation is None:
            self._end_step(record.step, record.learning_calls)

    def _end_step(self, step: int, learning_calls: int) -> None:
        fetches, forwards, backwards = (self._counts[name] for name in _PHASES)
        forwards = max(forwards, learning_calls)
        counts = fetches - backwards, forwards - backwards, self._counts[schema.COLLECTIVE]
        for changes, count in zip(self._changes, counts, strict=True):
            if self.last_step is not None and step <= self.last_step:
                changes.clear()
            if not changes or changes[-1][1] != count:
                changes.append((step, count))
        self.last_step = step
        self._counts.clear()
