"""Turns an inspected step's changes into stretches of time, and those into records for spans."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from otel_train.base import schema
from otel_train.base.phases import PASSES
from otel_train.record.inspected import RECOMPUTING, Change, Inspected
from otel_train.record.records import Iteration, Record, iteration_around

MOST_SPANS = 150
"""For one rank. A job of several ranks has fewer on each, as they share a trace."""
LEAST_SPANS = 30
LEAST_SHARE = 0.002
"""A module with less of the step has no span, and is a part of its caller's."""


class Stretch(NamedTuple):
    """One call has all of the time from `start_ns` to `end_ns`, except for waits."""

    call: int
    phase: Record
    mode: int
    start_ns: int
    end_ns: int
    own_ns: int
    """The call's time in it, without waits and interruptions."""
    our_ns: int
    """By how much our own work before it has delayed the step."""


def phases_of(seen: Inspected, iteration: Iteration) -> dict[int, Record]:
    """Return the phases that did turn out to be this step's forward and backward passes."""
    phases = {}
    for place, record in enumerate(seen.phases):
        is_pass = record.name in PASSES and not record.suppressed
        if is_pass and iteration_around(record) is iteration:
            phases[place] = record
    return phases


def stretches(
    seen: Inspected, phases: dict[int, Record], stops: list[tuple[int, int]]
) -> Iterator[Stretch]:
    """Yield the stretches in those phases. `stops` are the waits and the interruptions."""
    stopped = _Stops(stops)
    for change, following in itertools.pairwise(seen.changes):
        if (phase := phases.get(change[1])) is not None:
            start_ns, end_ns, our_ns = _times(change, following)
            if not phase.start_ns <= start_ns <= end_ns <= phase.end_ns:
                start_ns = min(max(start_ns, phase.start_ns), phase.end_ns)
                end_ns = max(min(end_ns, phase.end_ns), start_ns)
            own_ns = end_ns - start_ns
            if stops:
                own_ns -= stopped.until(end_ns) - stopped.until(start_ns)
            yield Stretch(change[0], phase, change[2], start_ns, end_ns, own_ns, our_ns)


def is_on_one_clock(seen: Inspected) -> bool:
    """Return False if some changes have the GPU's time and others lack it."""
    return len({bool(mark and mark.time_ns) for *_, mark in seen.changes}) < 2


@dataclass(slots=True)
class _Span:
    call: int
    first: Stretch
    outer: "_Span | None"
    end_ns: int = 0
    record: Record | None = None


def spans(
    seen: Inspected, found: list[Stretch], ids: Iterator[int], step_ns: int, ranks: int
) -> list[Record]:
    """Return a record for each of the longest calls, with those inside it first."""
    nested = _nested(seen, found)
    lengths = sorted((each.end_ns - each.first.start_ns for each in nested), reverse=True)
    most = max(LEAST_SPANS, MOST_SPANS // ranks)
    # A caller is at least as long as its callee, so one limit keeps the tree whole.
    least_ns = max([LEAST_SHARE * step_ns, *lengths[most : most + 1]])
    records = []
    for each in (each for each in nested if each.end_ns - each.first.start_ns > least_ns):
        owner, record = seen.owners[seen.calls[each.call][0]], Record()
        prefix = schema.HOOK_PREFIX if owner.is_hook else schema.MODULE_PREFIX
        record.name, record.id = prefix + (owner.label or owner.kind), next(ids)
        record.parent = each.outer.record if each.outer else each.first.phase
        record.start_ns, record.end_ns, each.record = each.first.start_ns, each.end_ns, record
        if not owner.is_hook:
            record.set(schema.MODULE_CLASS, owner.kind)
        if each.first.mode == RECOMPUTING and each.first.call == each.call:
            record.set(schema.RECOMPUTED, True)
        records.append(record)
    return records[::-1]


def _nested(seen: Inspected, found: list[Stretch]) -> list[_Span]:
    """Join the stretches into a span for each call, and return them with the callers first."""
    paths: list[tuple[int, ...]] = []
    for call, (_, outer) in enumerate(seen.calls):
        paths.append((*paths[outer], call) if outer >= 0 else (call,))
    nested: list[_Span] = []
    opened: list[_Span] = []
    for stretch in found:
        path = paths[stretch.call] if stretch.call >= 0 else ()
        while opened and (
            opened[-1].call not in path or opened[-1].first.phase is not stretch.phase
        ):
            opened.pop()
        for call in path[len(opened) :]:
            opened.append(span := _Span(call, stretch, opened[-1] if opened else None))
            nested.append(span)
        for span in opened:
            span.end_ns = stretch.end_ns
    return nested


def _times(change: Change, following: Change) -> tuple[int, int, int]:
    *_, began_ns, ended_ns, mark = change
    if mark is None or (after := following[6]) is None:
        return ended_ns, following[4], ended_ns - began_ns
    # The GPU feels our work only where it has caught up with the host.
    our_ns = min(following[5] - following[4], after.caught_up_ns - mark.caught_up_ns)
    return mark.time_ns or 0, (after.time_ns or 0) - our_ns, our_ns


class _Stops:
    """Adds up intervals that may overlap, as a garbage collection can be inside a wait."""

    def __init__(self, stops: list[tuple[int, int]]) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        for start_ns, end_ns in sorted(stops):
            if self._ends and start_ns <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end_ns)
            else:
                self._starts.append(start_ns)
                self._ends.append(end_ns)
        lengths = map(int.__sub__, self._ends, self._starts)
        self._sums = list(itertools.accumulate(lengths))

    def until(self, time_ns: int) -> int:
        at = bisect.bisect_right(self._starts, time_ns) - 1
        return 0 if at < 0 else self._sums[at] - max(0, self._ends[at] - time_ns)
