"""Tells when a rank is slow only because it waits for a core, or its core's speed varies."""

import numpy as np

from otel_train.base import schema
from otel_train.diagnose import robust
from otel_train.diagnose.robust import Floats
from otel_train.diagnose.stragglers.causes import PeerComparison
from otel_train.diagnose.stragglers.episodes import MIN_STEPS
from otel_train.diagnose.stragglers.suspects import Suspect
from otel_train.diagnose.table.spells import SWING, SWING_S, is_cpu_training
from otel_train.diagnose.table.timings import COMPUTE_PHASES, Timings

WAIT_SHARE = 0.25
"""A thread that waits for a core for this share of the time is short of cores."""
MIN_READINGS = 3
MIN_CPU, STARVED_SHARE = 0.2, 0.6
"""A thread that mostly sleeps waits a little at each waking, whatever it is given. So it must use
that much of a core, unless it waits for so long that it cannot."""


def waiting(timings: Timings, column: str = schema.HOST_CPU_WAIT) -> Floats:
    """Return the share of the time that each rank typically waits; NaN with too few readings."""
    readings = timings[column]
    enough = np.count_nonzero(~np.isnan(readings), axis=1) >= MIN_READINGS
    shares = robust.row_medians(readings)
    busy = (robust.row_means(timings[schema.HOST_CPU]) >= MIN_CPU) | (shares >= STARVED_SHARE)
    return np.where(enough, shares * busy, np.nan)


def without_losers(timings: Timings, suspects: list[Suspect], step_s: float) -> list[Suspect]:
    """Drop the ranks that only lose a race for cores, which their host's other ranks are in too."""
    if not suspects or not timings.recorded((schema.HOST_CPU_WAIT,)):
        return suspects
    shares, hosts = waiting(timings), np.array(timings.ranks.hosts)

    def lost_the_race(suspect: Suspect) -> bool:
        neighbours = (hosts == hosts[suspect.row]) & (np.arange(len(hosts)) != suspect.row)
        racing = shares[suspect.row] >= WAIT_SHARE and (shares[neighbours] >= WAIT_SHARE / 2).any()
        return bool(racing and suspect.episode.excess_s <= shares[suspect.row] * step_s)

    return [each for each in suspects if not lost_the_race(each)]


def without_crowded_seconds(timings: Timings, suspects: list[Suspect]) -> list[Suspect]:
    """Drop a rank that is short of cores, and slow only while the worst one is far slower.

    The worst rank changes who competes for the cores at each moment, so it can make another slow.
    """
    if len(suspects) < 2 or not timings.recorded((schema.HOST_CPU_WAIT,)):
        return suspects
    shares, worst = robust.row_means(timings[schema.HOST_CPU_WAIT]), suspects[0]

    def is_doubtful(suspect: Suspect) -> bool:
        slow = suspect.episode.slow
        together = 2 * np.count_nonzero(slow & worst.episode.slow) > np.count_nonzero(slow)
        lesser = 2 * suspect.episode.excess_s < worst.episode.excess_s
        beside = timings.ranks.hosts[suspect.row] == timings.ranks.hosts[worst.row]
        return bool(together and lesser and beside and shares[suspect.row] >= WAIT_SHARE / 2)

    return [worst, *(each for each in suspects[1:] if not is_doubtful(each))]


def without_swings(timings: Timings, suspects: list[Suspect], step_s: float) -> list[Suspect]:
    """Drop the ranks whose arithmetic was a little slower for a moment, and is no longer."""
    if not suspects or not is_cpu_training(timings):
        return suspects
    compute = timings.total(COMPUTE_PHASES)

    def swung(suspect: Suspect) -> bool:
        episode, width = suspect.episode, timings.steps_per_column
        columns = episode.last - episode.first + 1
        over = (timings.columns - 1 - episode.last) * width >= MIN_STEPS
        brief = 2 * columns < timings.columns and columns * width * step_s < SWING_S
        own, peers = PeerComparison(suspect.row, suspect.group, episode.slow).means(compute)
        slower = episode.excess_s / 2 <= own - peers <= SWING * peers
        return over and brief and slower and not episode.intermittent

    return [each for each in suspects if not swung(each)]
