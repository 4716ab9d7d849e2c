"""Holds summaries on rank 0 until all ranks have sent theirs, or time is up."""

import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from otel_train.export.metrics.summary import Position, RankSummary

WINDOW_WAIT_S = 10.0
VALIDATION_WAIT_S = 300.0
"""This wait is longer, as ranks with uneven data finish validation far apart."""
ARRIVED, LEFT = (0, -1, 0), (sys.maxsize, 0, 0)
"""The positions of a rank's first and last summaries, which are empty."""
_MAX_OPEN = 1000
_NOWHERE = (-1, 0, 0)


@dataclass(slots=True)
class _Open:
    due: float
    summaries: dict[int, RankSummary] = field(default_factory=dict)


class Gather:
    """Tracks how far each rank has come, and so which positions are complete."""

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self._reached: list[Position] = [_NOWHERE] * world_size
        self._open: dict[Position, _Open] = {}
        self._closed: Position = _NOWHERE
        self._loop_end: Position = _NOWHERE
        self._peeks: dict[int, RankSummary] = {}

    @property
    def waiting(self) -> bool:
        """Whether something of rank 0's is not yet in a row, or others are still in its loop."""
        unmerged = any(0 in each.summaries for each in list(self._open.values()))
        return unmerged or min(self._reached) < self._loop_end

    @property
    def waiting_only_for_unseen_ranks(self) -> bool:
        """Whether the ranks that hold up a row have never been heard from."""
        return all(each == _NOWHERE or each >= self._reached[0] for each in self._reached)

    def add(self, summary: RankSummary) -> None:
        position = summary.position
        if summary.provisional:
            self._peeks[summary.rank] = summary
            return
        self._peeks.pop(summary.rank, None)
        if position in (ARRIVED, LEFT):
            self._reached[summary.rank] = position
            return
        # After its last summary a rank has nothing more to say about this loop.
        ended = summary.timers is not None
        self._reached[summary.rank] = (position[0], sys.maxsize, 0) if ended else position
        if ended and summary.rank == 0:
            self._loop_end = self._reached[0]
        if position > self._closed or (summary.rank == 0 and position not in self._open):
            wait_s = 0 if summary.alone else VALIDATION_WAIT_S if position[2] else WINDOW_WAIT_S
            each = self._open.setdefault(position, _Open(time.monotonic() + wait_s))
            each.summaries[summary.rank] = summary

    def ready(self, *, force: bool = False) -> Iterator[list[RankSummary]]:
        """Yield, in order, the summaries of each position that is complete or overdue."""
        if not self._open:
            return
        reached, now = min(self._reached), time.monotonic()
        # Rank 0 may be the late one, and its own share is never left out for that.
        overdue = [p for p, each in self._open.items() if each.due <= now and p <= self._reached[0]]
        until = max([reached, *overdue])
        for position in sorted(self._open):
            if not (force or position <= until or len(self._open) > _MAX_OPEN):
                break
            self._closed = max(self._closed, position)
            yield list(self._open.pop(position).summaries.values())

    def late_for(self, summaries: list[RankSummary]) -> list[int]:
        """Return the ranks that a window was closed without, though they are still training."""
        first = summaries[0]
        if len(summaries) == len(self._reached) or first.alone or first.position[2]:
            return []
        return [rank for rank, reached in enumerate(self._reached) if reached < first.position]

    def peek(self) -> tuple[list[RankSummary], bool]:
        """Return the ranks' open window, and whether all have come as far as rank 0."""
        own = self._peeks.get(0)
        if own is None:
            return [], True
        found = {r: peek for r, peek in list(self._peeks.items()) if peek.position == own.position}
        if (each := self._open.get(own.position)) is not None:
            found |= each.summaries
        complete = all(
            reached >= own.position or (rank in found and found[rank].iteration >= own.iteration)
            for rank, reached in enumerate(self._reached)
        )
        return list(found.values()), complete
