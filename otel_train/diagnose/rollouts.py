"""Rollouts that come only every few steps. Such a step is long by design, and no stall."""

from dataclasses import replace

import numpy as np

from otel_train.base import schema
from otel_train.diagnose import robust
from otel_train.diagnose.stragglers import episodes
from otel_train.diagnose.stragglers.episodes import Episode
from otel_train.diagnose.table.timings import Flags, Floats, Ints, Timings

DENSE = 0.75
"""If this share of the steps has a rollout, it is a phase like any other."""
UNUSUAL = 2.0
"""A rollout that takes this many times the usual is a stall after all."""


def columns_with(timings: Timings) -> Flags:
    return robust.column_maxima(timings[schema.ROLLOUT]) > 0


def are_sparse(timings: Timings) -> bool:
    return (
        schema.ROLLOUT in timings.tables
        and 0 < columns_with(timings).sum() < DENSE * timings.columns
    )


def levelled(timings: Timings) -> Timings:
    """Return the same steps, with the expected time of rollouts spread evenly over them all."""
    if not are_sparse(timings):
        return timings
    table = timings[schema.ROLLOUT]
    usual = robust.row_medians(np.where(table > 0, table, np.nan))[:, None]
    extra = np.where(table > UNUSUAL * usual, table - usual, 0)
    even = robust.row_means(table - extra)[:, None] + extra + 0 * table
    return replace(timings, tables=timings.tables | {schema.ROLLOUT: even.astype(table.dtype)})


def shift(timings: Timings) -> Floats | float:
    """Return what `levelled` adds to each step."""
    return (
        levelled(timings)[schema.ROLLOUT] - timings[schema.ROLLOUT] if are_sparse(timings) else 0.0
    )


def slow_rows(timings: Timings, group: Ints, step_s: float) -> list[Episode]:
    """Find the rows whose rollouts take longer than their peers', judged by those steps alone."""
    if not are_sparse(timings) or schema.ROLLOUT not in timings.trusted_phases():
        return []
    at = np.flatnonzero(columns_with(timings))
    if len(at) < episodes.MIN_STEPS:
        return []
    period = timings.columns / len(at)
    excess = robust.excess_over_peers(timings[schema.ROLLOUT][group][:, at])
    found = []
    for each in episodes.lasting(excess, step_s * period, 1):
        slow, typical = np.zeros((2, timings.columns), dtype=bool)
        slow[at], typical[at] = each.slow, each.typical
        episode = Episode(each.row, slow, typical, 0.0, intermittent=True, tail=round(period) - 1)
        found.append(replace(episode, excess_s=each.excess_s * slow.sum() / episode.length))
    return found
