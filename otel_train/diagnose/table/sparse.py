"""Handles phases that come only every few steps, as rollouts can.

A step with such a phase is long by design, and is no stall.
"""

from dataclasses import replace

import numpy as np

from otel_train.base.phases import SPARSE_PHASES
from otel_train.diagnose import robust
from otel_train.diagnose.robust import Flags, Floats
from otel_train.diagnose.table.timings import Timings

DENSE = 0.75
"""If this share of the steps has such a phase, it is a phase like any other."""
UNUSUAL = 2.0
"""A sparse phase that takes this many times the usual is a stall after all."""


def columns_with(timings: Timings, phases: tuple[str, ...] = SPARSE_PHASES) -> Flags:
    return robust.column_maxima(timings.total(phases)) > 0


def sparse_phases(timings: Timings) -> list[str]:
    """Return the phases that may be sparse, and that are so in these steps."""
    return [
        phase
        for phase in SPARSE_PHASES
        if phase in timings.tables
        and 0 < columns_with(timings, (phase,)).sum() < DENSE * timings.columns
    ]


def levelled(timings: Timings) -> Timings:
    """Return the same steps, with the expected time of sparse phases spread evenly over them."""
    even = {phase: _spread(timings[phase]) for phase in sparse_phases(timings)}
    return replace(timings, tables=timings.tables | even) if even else timings


def shift(timings: Timings) -> Floats | float:
    """Return what `levelled` adds to each step."""
    return sum((_spread(timings[phase]) - timings[phase] for phase in sparse_phases(timings)), 0.0)


def _spread(table: Floats) -> Floats:
    usual = robust.row_medians(np.where(table > 0, table, np.nan))[:, None]
    extra = np.where(table > UNUSUAL * usual, table - usual, 0)
    even: Floats = robust.row_means(table - extra)[:, None] + extra + 0 * table
    return even.astype(table.dtype)
