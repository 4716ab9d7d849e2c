"""Estimates how much slower a rerun of the same code could be.

Steps are not independent: a machine has slow spells, which can outlast a run. So the estimate uses
the drift between blocks of steps, the host's readings, and the spread of several baselines.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import PASSES, STEP_PHASES
from otel_train.diagnose import robust
from otel_train.diagnose.robust import Floats
from otel_train.diagnose.table import sparse
from otel_train.diagnose.table.rows import CAUGHT_UP, ON_HOST
from otel_train.diagnose.table.timings import Timings

BLOCKS = 8
DRIFTS, ERRORS = 1.5, 3.0
"""The limit, in standard deviations of the blocks' drift, and of what is random in each run."""
CORE_SWING, SWING_S = 0.15, 60.0
"""A shared core can be this much slower for a whole run of that length, and no reading shows it."""
UNEVEN = 0.5
"""A slow core slows all phases, but they may differ by this part of its swing."""
LEAST_SHARE = 0.1
"""A phase must be this much of a step to show the speed of the cores."""


class Pace:
    """Holds one run's steps, without the time that they waited for a core."""

    def __init__(self, timings: Timings) -> None:
        timings = sparse.levelled(timings)
        steps = _over_ranks(timings.total(STEP_PHASES))
        on_gpu = timings.recorded(tuple(ON_HOST.values()))
        # A host that waits while its GPU has work costs nothing.
        exposed = _over_ranks(timings.total(tuple(CAUGHT_UP.values()))) if on_gpu else steps
        waits = _shares(timings, schema.HOST_CPU_WAIT)
        loading = _over_ranks(timings[schema.DATALOADING]) * (1 - waits)
        lost = exposed * waits + loading * _shares(timings, schema.HOST_WORKERS_WAIT)
        threads = np.nansum(robust.row_medians(timings[schema.HOST_THREADS]))
        cores = len(set(timings.ranks.hosts)) * robust.median(timings[schema.HOST_CORES])
        self.crowded = bool(threads > cores)
        """The job has more busy threads than cores, so the waits are its own cost."""
        self.steps = steps if self.crowded else steps - np.minimum(lost, 0.95 * steps)
        self.waiting = float(1 - self.steps.sum() / steps.sum())
        """The share of the time that was taken off."""

        if on_gpu:
            on_cores = 1 - robust.mean(timings[schema.GPU_UTILIZATION])
        else:
            on_cores = robust.mean(timings[schema.HOST_CPU]) / (1 - self.waiting)
        seconds = max(SWING_S, steps.sum() * timings.steps_per_column)
        on_cores = min(1.0, float(np.nan_to_num(on_cores)))
        self.swing = CORE_SWING * on_cores * math.sqrt(SWING_S / seconds)

        self.shares: dict[str, Floats] = {}
        """The share of each step in a phase that only computes on the cores."""
        if not on_gpu and not timings.known(schema.UNTIMED_DEVICE):
            for phase in PASSES:
                shares = _over_ranks(timings[phase]) / np.maximum(steps, 1e-9)
                if np.median(shares) >= LEAST_SHARE:
                    self.shares[phase] = shares

    def load(self, base: "Pace") -> float:
        """Return how many times longer other programs made a step than one of `base`."""
        load = (1 - base.waiting) / (1 - self.waiting)
        return 1.0 if self.crowded or base.crowded or abs(load - 1) < 0.02 else load


class Run(NamedTuple):
    pace: Pace
    slower: float
    """The logarithm of its time for the same work, over that of the baseline."""


def limit(run: Run, bases: Sequence[Run], *, same_work: bool) -> float:
    """Return the most of `run.slower` that noise explains, in the direction of that change.

    The first of `bases` is the one that it is compared with.
    """
    pace, base = run.pace, bases[0].pace
    swing = max(pace.swing, base.swing)
    most = _pooled(_of_two(pace.steps, base.steps, swing), [each.slower for each in bases])
    shared = set(pace.shares).intersection(*(each.pace.shares for each in bases))
    for phase in shared if same_work else ():
        # A slow machine leaves the shares of the phases as they were. So what the step has gained
        # or lost against this phase is the code's doing.
        own, *theirs = (math.log(each.pace.shares[phase].mean()) for each in (run, *bases))
        unsure = _pooled(_of_two(pace.shares[phase], base.shares[phase], UNEVEN * swing), theirs)
        by_code = (theirs[0] - own) * math.copysign(1, run.slower)
        if by_code > unsure:
            most = min(most, max(0.0, abs(run.slower) - by_code))
    return most


def _of_two(series: Floats, base: Floats, swing: float) -> float:
    """Return the limit for the means of two runs. A pattern that both have is no drift."""
    count = max(2, min(BLOCKS, len(series) // 2, len(base) // 2))
    means, random = [], 0.0
    for each in (series, base):
        blocks = np.array_split(np.resize(each, max(len(each), 2 * count)) / each.mean(), count)
        means.append(np.array([block.mean() for block in blocks]))
        random += float(np.mean([block.var(ddof=1) / len(block) for block in blocks]))
    # More steps average out what is random, but not the drift.
    drift = max(0.0, float(np.var(means[0] - means[1], ddof=1)) - random)
    return math.sqrt(swing**2 + DRIFTS**2 * drift + ERRORS**2 * random / count)


def _pooled(estimate: float, reruns: list[float]) -> float:
    """Weigh an estimate from two runs against the spread of real reruns, which each one adds to."""
    if (count := len(reruns)) < 2:
        return estimate
    seen = ERRORS**2 * float(np.var(reruns, ddof=1)) * (1 + 1 / count)
    return math.sqrt((estimate**2 + (count - 1) * seen) / count)


def _over_ranks(table: Floats) -> Floats:
    return np.nan_to_num(robust.row_means(table.T)).astype(float)


def _shares(timings: Timings, column: str) -> Floats:
    """Return a reading for each step, of the rank with the highest. A reading looks back."""
    readings = robust.column_maxima(timings[column])
    if not (at := np.flatnonzero(~np.isnan(readings))).size:
        return np.zeros(timings.columns)
    following = np.minimum(np.searchsorted(at, np.arange(timings.columns)), len(at) - 1)
    return readings[at[following]].clip(0, 1)
