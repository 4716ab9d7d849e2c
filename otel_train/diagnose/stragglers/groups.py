"""Decide which ranks may be compared with one another."""

import math
from dataclasses import dataclass

import numpy as np

from otel_train.diagnose import robust
from otel_train.diagnose.robust import Floats, Ints
from otel_train.diagnose.stragglers import episodes
from otel_train.diagnose.table.timings import Timings

MIN_GAP_SHARE = 0.05
"""Two groups of ranks must differ by at least this share of a step."""
MOST_STAGES = 16
"""A smaller part of the job than one in this many is a bad host rather than a pipeline stage."""


@dataclass(frozen=True, slots=True)
class SlowGroup:
    """Ranks that are alike, and slower than the rest all through the run."""

    rows: Ints
    phase: str
    work_s: float
    others_work_s: float


def peer_groups(timings: Timings, step_s: float) -> tuple[list[Ints], list[SlowGroup]]:
    """Return the sets of rows that do the same work, and those that we only infer to differ."""
    work = timings.total(timings.trusted_phases())
    levels = robust.row_medians(work)
    pending = [rows[~np.isnan(levels[rows])] for rows in timings.ranks.by_stage()]
    groups: list[Ints] = []
    slow_groups: list[SlowGroup] = []
    while pending:
        rows = pending.pop()
        slow_group = _slow_group(timings, work, levels, rows, step_s)
        if slow_group is None:
            groups.append(rows)
        else:
            slow_groups.append(slow_group)
            groups.append(slow_group.rows)
            pending.append(np.setdiff1d(rows, slow_group.rows))
    return [rows for rows in groups if rows.size], slow_groups


def _slow_group(
    timings: Timings, work: Floats, levels: Floats, rows: Ints, step_s: float
) -> SlowGroup | None:
    if len(rows) < 3:
        return None
    order = rows[np.argsort(levels[rows])]
    gaps = np.diff(levels[order])
    # From the top down, and never between the slowest rank and the next: that is a straggler.
    cuts = np.flatnonzero(gaps[:-1] >= max(MIN_GAP_SHARE * step_s, episodes.MIN_EXCESS_S))[::-1]
    for cut in cuts[:MOST_STAGES]:
        fast, slow = order[: cut + 1], np.sort(order[cut + 1 :])
        if not _could_be_a_stage(np.searchsorted(rows, slow), len(rows), timings):
            continue
        noise = episodes.noise(work[rows], step_s)
        scatter = max(robust.spread(levels[slow]), noise / math.sqrt(timings.columns))
        if gaps[cut] < 2 * episodes.STANDS_OUT * scatter:
            continue
        phases, differences = timings.trusted_phases(), []
        for phase in phases:
            typical = robust.row_medians(timings[phase])
            differences.append(typical[slow] - robust.median(typical[fast]))
        worst_phases = np.argmax(differences, axis=0)
        phase = phases[np.bincount(worst_phases).argmax()]
        # Ranks that are slow in different phases each have a fault of their own.
        if (differences[phases.index(phase)] >= np.max(differences, axis=0) / 2).all():
            return SlowGroup(slow, phase, robust.median(levels[slow]), robust.median(levels[fast]))
    return None


def _could_be_a_stage(positions: Ints, size: int, timings: Timings) -> bool:
    members = len(positions)
    if 2 * members > size:
        return True  # Comparing with the median would not see them at all.
    if timings.ranks.layout_known:
        return False
    strides = set(np.diff(positions).tolist())
    regular = strides in ({1}, {size / members}) and size % members == 0
    return 3 * members > size or (regular and members * MOST_STAGES >= size)
