"""Splits the time of each step into what was useful and what was lost."""

from collections import defaultdict
from typing import Any

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import PHASES, STEP_PHASES, WAIT_PHASES, WORK_PHASES
from otel_train.diagnose import robust
from otel_train.diagnose.robust import Floats
from otel_train.diagnose.table import sparse
from otel_train.diagnose.table.timings import Timings

# The parts, beside those that the phases name as `lost_to`. The prefix keeps them apart from the
# table's columns.
PREFIX = "spent/"
USEFUL = f"{PREFIX}useful"
STRAGGLERS = f"{PREFIX}stragglers"
STALLS = f"{PREFIX}stalls"
SLOWDOWNS = f"{PREFIX}slowdowns"
PROFILING = f"{PREFIX}profiling"
REPEATED_STEPS = f"{PREFIX}repeated_steps"

STALL_STEPS = 2.0
MIN_STALL_S = 0.25

_LOST = {name: to for name in STEP_PHASES if (to := PHASES[name].lost_to)}


def least_stall_s(step_s: Any) -> Any:
    """Return how much longer than usual a step must take to be a stall."""
    return np.maximum(STALL_STEPS * step_s, MIN_STALL_S)


def split(timings: Timings, repeated_from: float, less: Floats | float = 0.0) -> dict[str, Floats]:
    """Return the parts of each rank's steps, without their compilation and without `less`.

    The losses are a typical rank's, in the stage of the slowest one. So one rank's slow loader is
    straggling, and communication that even the slowest rank sits through is useful.
    """
    whole = timings.total(STEP_PHASES)
    # A wait without a span makes all ranks' work look equal, in the phases that include it.
    views = [*timings.doubtful_phases(), timings.trusted_phases()]
    found = [_typical_losses(timings, whole, timings.total(view)) for view in views]
    lost = found[0] | {STRAGGLERS: np.max([each[STRAGGLERS] for each in found], axis=0)}
    left = np.maximum(whole - timings[schema.COMPILE] - less, 0)
    parts = {}
    for part, seconds in lost.items():
        parts[part] = np.minimum(seconds, left)
        left = left - parts[part]
    parts[USEFUL] = left
    if (repeated := timings.first_steps >= repeated_from).any():
        redone = {part: t for part, t in parts.items() if part != PREFIX + _LOST[schema.BETWEEN]}
        parts |= {part: table * ~repeated for part, table in redone.items()}
        parts[REPEATED_STEPS] = np.sum(list(redone.values()), axis=0) * repeated
    return parts


def length(timings: Timings) -> Floats:
    """Return the longest work in each step, and the wait that every rank sat through."""
    shared = np.fmin.reduce(timings.total(WAIT_PHASES), axis=0)
    work = timings.total(WORK_PHASES) + sparse.shift(timings)
    seconds: Floats = robust.column_maxima(work) + shared
    return seconds


def stalled(timings: Timings) -> Floats:
    """Return what stalls add to the USEFUL table, such as a hang that ended or a network outage."""
    if not timings.columns:
        return timings[USEFUL]
    useful = timings[USEFUL] + sparse.shift(timings)
    extra = useful - robust.local_medians(np.fmin.reduce(useful, axis=0))
    usual = robust.local_medians(seconds := length(timings))
    if sparse.sparse_phases(timings):
        # A rank with a short rollout waits for its peers' usual ones.
        extra = np.minimum(extra, np.where(sparse.columns_with(timings), seconds - usual, np.inf))
    return np.where(extra >= least_stall_s(usual), extra, 0)


def _typical_losses(timings: Timings, whole: Floats, work: Floats) -> dict[str, Floats]:
    columns = np.arange(timings.columns)
    longest = np.zeros(timings.columns)
    lost: dict[str, Floats] = defaultdict(lambda: np.zeros(timings.columns, whole.dtype))
    for rows in timings.ranks.by_stage():
        stage = work[rows]
        present = np.count_nonzero(~np.isnan(stage), axis=0)
        typical = rows[np.argsort(stage, axis=0)[(present - 1) // 2, columns]], columns
        slowest = robust.column_maxima(stage)
        decides = slowest > longest
        longest[decides] = slowest[decides]
        here: dict[str, Any] = defaultdict(float)
        for phase, part in _LOST.items():
            here[PREFIX + part] += timings[phase][typical]
        here[STRAGGLERS] = np.minimum(slowest, whole[typical]) - work[typical]
        for part, seconds in here.items():
            lost[part][decides] = seconds[decides]
    return lost
