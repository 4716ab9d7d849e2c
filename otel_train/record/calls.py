"""Counts each step's calls, so that a hang can be traced to the step in which ranks parted."""

from collections import deque

from otel_train.base import schema
from otel_train.record.records import Iteration, Record

MOST_CHANGES = 64

Changes = list[tuple[int, int]]
"""Each step in which a count changed, with its new value."""

_UNUSED = {schema.DATALOADING: (1, 0), schema.FORWARD: (0, 1), schema.BACKWARD: (-1, -1)}
_PAIRED = ("send", "recv")


class CallCounts:
    """The worker adds the ended records. Only changes are kept, so a steady job needs no room.

    A step has three counts: its fetches less its backward passes, its forward passes less its
    backward passes, and its collectives.
    """

    def __init__(self) -> None:
        self.last_step: int | None = None
        self._changes = [deque[tuple[int, int]](maxlen=MOST_CHANGES) for _ in range(3)]
        self._batches = self._forwards = self._collectives = 0

    def changes(self) -> list[Changes]:
        """Return the changes of the three counts. Any thread may ask."""
        return [list(each.copy()) for each in self._changes]

    def add(self, record: Record) -> None:
        if record.suppressed:
            return
        if (unused := _UNUSED.get(record.name)) is not None:
            if _is_in_training(record):
                self._batches += unused[0]
                self._forwards += unused[1]
        elif record.name in (schema.GRADIENT_SYNC, schema.COLLECTIVE):
            # Also outside training: one rank may validate while the others are in the barrier.
            operation = (record.attributes or {}).get(schema.COLLECTIVE_OP, "")
            self._collectives += not str(operation).startswith(_PAIRED)
        elif isinstance(record, Iteration) and record.validation is None:
            self._end_step(record.step)

    def _end_step(self, step: int) -> None:
        counts = self._batches, self._forwards, self._collectives
        for changes, count in zip(self._changes, counts, strict=True):
            if self.last_step is not None and step <= self.last_step:
                changes.clear()
            if not changes or changes[-1][1] != count:
                changes.append((step, count))
        self.last_step = step
        self._batches = self._forwards = self._collectives = 0


def _is_in_training(record: Record) -> bool:
    parent = record.parent
    while parent is not None and (parent.suppressed or not isinstance(parent, Iteration)):
        parent = parent.parent
    return parent is not None and parent.validation is None
