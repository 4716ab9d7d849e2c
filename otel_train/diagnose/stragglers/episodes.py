"""Decide whether a rank's excess over its peers is more than noise, and in which steps."""

import math
from dataclasses import dataclass

import numpy as np

from otel_train.diagnose import robust
from otel_train.diagnose.robust import Flags, Floats, Ints

MIN_STEPS = 5
MIN_SHARE = 0.02
"""Healthy machines differ by less than this share of a step."""
MIN_EXCESS_S = 0.0002
"""Timestamps and the operating system's scheduler decide anything smaller."""
MIN_RUN_SHARE = 0.01
"""An episode that costs less than this share of the run must be both long and severe."""
MIN_PASSED_S = 0.25
"""A short episode that is over must have cost this much. A busy machine makes smaller ones."""
LONG_STEPS = 30
SEVERE_SHARE = 0.1
STANDS_OUT = 4.0
"""Standard deviations of the ranks' lasting differences, given `CROWD` ranks to measure them on."""
CROWD = 8
FALSE_ALARM = 1e-3

CLIP = 2.5
"""Standard deviations that one step can weigh, so that no single stall names a rank."""
DRIFT = 0.25
"""What each step must add, in standard deviations, to lengthen an episode."""
ASSUMED_NOISE = 0.15
"""The noise is taken to be this share of a step, until there are enough columns to measure it."""
EDGE_PRIOR = 3.0
"""Log-likelihood that it takes to say that an episode began or ended within the run."""
STALL_SHARES = (0.1, 1.0)
"""Stalls are counted from two shares of a step on, as many small ones would hide a few large."""


@dataclass(frozen=True, slots=True)
class Episode:
    """The columns in which one row was slower than its peers."""

    row: int
    slow: Flags
    typical: Flags
    """The slow columns, without those in which a single stall of any rank hides the pattern."""
    excess_s: float
    """Mean, from the first slow column to the last."""
    intermittent: bool
    tail: int = 0
    """Further columns that it counts for: the updates that follow a slow rollout."""

    @property
    def first(self) -> int:
        return int(self.slow.argmax())

    @property
    def last(self) -> int:
        return len(self.slow) - 1 - int(self.slow[::-1].argmax())

    @property
    def length(self) -> int:
        return self.last - self.first + 1 + self.tail

    @property
    def cost_s(self) -> float:
        return self.excess_s * self.length


def smallest_excess(step_s: float) -> float:
    """Return the least excess per step that is worth naming a rank for."""
    return max(MIN_SHARE * step_s, MIN_EXCESS_S)


def noise(excess: Floats, step_s: float) -> float:
    """Return the standard deviation of one value.

    It is measured from column to column, where a lasting difference between ranks cancels out.
    """
    measured = robust.MAD_TO_SIGMA * robust.median(np.abs(np.diff(excess))) / math.sqrt(2)
    assumed = ASSUMED_NOISE * step_s / excess.shape[1]
    return float(np.fmax(measured, assumed))


def lasting(excess: Floats, step_s: float, steps_per_column: int) -> list[Episode]:
    """Find the rows that are slower than their peers in most steps of some stretch.

    A column of several steps is no surer than one step: a single stall can decide its mean.
    """
    rows, columns = excess.shape
    smallest = smallest_excess(step_s)
    # An episode's median is at least `smallest`, which rules most rows of a large job out.
    possible = np.flatnonzero(2 * np.count_nonzero(excess >= smallest, axis=1) >= MIN_STEPS)
    if not possible.size:
        return []
    sigma = noise(excess, step_s)
    starts, stops, sums = _best_stretches(_scores(excess / sigma, possible) - DRIFT)
    lengths = stops - starts
    significance = (sums + DRIFT * lengths) / np.sqrt(np.maximum(lengths, 1))
    # Every row and every starting column is a chance of a false alarm.
    needed = math.sqrt(2 * math.log(rows * columns / FALSE_ALARM))
    suspects = np.array([possible, starts, stops]).T[significance > needed]
    if suspects.size and rows >= CROWD:
        smallest = max(smallest, STANDS_OUT * _lasting_differences(excess, sigma))

    episodes = []
    for row, start, stop in suspects[robust.column_maxima(excess[suspects[:, 0]].T) >= smallest]:
        level = robust.median(excess[row, start:stop])
        if not level >= smallest / 4:
            continue
        # The stretch errs on the long side, which waters its level down; twice settles both.
        for _ in range(2):
            slow = _edges(excess[row], max(level, smallest), sigma)
            level = robust.median(excess[row, slow])
        length = np.count_nonzero(slow)
        if not length or level - sigma / math.sqrt(length) < smallest:
            continue
        steps = length * steps_per_column
        costly = level * length >= MIN_RUN_SHARE * step_s * columns
        severe = steps >= LONG_STEPS and level >= SEVERE_SHARE * step_s
        since = np.count_nonzero(~np.isnan(excess[row, np.flatnonzero(slow)[-1] + 1 :]))
        passed = 2 * length < columns and since * steps_per_column >= MIN_STEPS
        trifling = passed and level * steps < MIN_PASSED_S
        if length >= MIN_STEPS and (costly or severe) and not trifling:
            # One long stall within the episode is not what each step costs.
            reach = 3 * level + CLIP * sigma
            excess_s = robust.mean(np.minimum(excess[row, slow], level + reach))
            typical = slow & (np.abs(excess[row] - level) <= reach)
            typical = typical if typical.any() else slow
            episodes.append(Episode(int(row), slow, typical, excess_s, intermittent=False))
    return episodes


def recurring(excess: Floats, step_s: float) -> list[Episode]:
    """Find the rows that stall now and then, and more often than chance would deal them."""
    episodes: dict[int, Episode] = {}
    present = np.count_nonzero(~np.isnan(excess), axis=1)
    for share in STALL_SHARES:
        stalled = excess > max(share * step_s, MIN_EXCESS_S)
        # Neighbouring slow steps are one event.
        events = stalled[:, 0] + (stalled[:, 1:] & ~stalled[:, :-1]).sum(axis=1)
        if events.max() < MIN_STEPS:
            continue
        lost = np.where(stalled, excess, 0.0)
        # Without each row's worst stall, so that one long stall and some noise do not add up.
        cost = (lost.sum(axis=1) - lost.max(axis=1)) / np.maximum(present, 1)
        costly = cost - np.quantile(cost, 0.5, method="lower") >= smallest_excess(step_s)
        for row in map(int, np.flatnonzero(costly & (events >= MIN_STEPS))):
            chance = _binomial_tail(events[row], events.sum(), present[row] / present.sum())
            if chance * len(excess) < 2 * FALSE_ALARM:
                slow = stalled[row] & (excess[row] > robust.median(excess[row, stalled[row]]) / 3)
                first, last = np.flatnonzero(slow)[[0, -1]]
                excess_s = float(lost[row, slow].sum() / (last - first + 1))
                episodes[row] = Episode(row, slow, slow, excess_s, intermittent=True)
    return list(episodes.values())


def _scores(deviations: Floats, rows: Ints) -> Floats:
    """Return those rows' bounded scores: of mean 0 and variance at most 1 on a healthy rank."""
    clipped = np.clip(deviations, -CLIP, CLIP)
    # Timings are skewed and heavy-tailed, so neither holds by itself.
    # A centre below zero is no skew: it is a straggler raising its few peers' medians.
    centre = np.fmax(0.0, robust.median(robust.row_means(clipped)))
    scale = np.fmax(1.0, math.sqrt(robust.mean(np.diff(clipped) ** 2) / 2))
    scores: Floats = (clipped[rows] - centre) / scale
    return np.where(np.isnan(scores), 0.0, scores)


def _best_stretches(gains: Floats) -> tuple[np.ndarray, np.ndarray, Floats]:
    """Return the start, stop and sum of each row's consecutive columns with the largest sum."""
    running = np.zeros((len(gains), gains.shape[1] + 1))
    np.cumsum(gains, axis=1, out=running[:, 1:])
    rise = running - np.minimum.accumulate(running, axis=1)
    stops = rise.argmax(axis=1)
    positions = np.arange(running.shape[1])
    starts = np.where((rise == 0) & (positions <= stops[:, None]), positions, 0).max(axis=1)
    return starts, stops, rise[np.arange(len(gains)), stops]


def _edges(excess: Floats, level: float, sigma: float) -> Flags:
    """Return the stretch that is nearer to `level` than to zero."""
    present = np.flatnonzero(~np.isnan(excess))
    reach = max(0.5, 2 * sigma / level)
    gains = np.clip(excess[present] / level - 0.5, -reach, reach)
    gains[[0, -1]] += EDGE_PRIOR * (sigma / level) ** 2
    starts, stops, _ = _best_stretches(gains[None, :])
    slow = np.zeros(len(excess), dtype=bool)
    slow[present[starts[0] : stops[0]]] = True
    return slow


def _lasting_differences(excess: Floats, sigma: float) -> float:
    """Return how much the rows' medians differ, beyond what the noise explains."""
    sampling = math.pi / 2 * sigma**2 / excess.shape[1]
    return math.sqrt(max(0.0, robust.spread(robust.row_medians(excess)) ** 2 - sampling))


def _binomial_tail(hits: int, trials: int, chance: float) -> float:
    """Return an upper bound on the probability of at least that many hits."""
    misses = trials - hits
    ratio = misses / (hits + 1) * chance / (1 - chance)
    if ratio >= 1:
        return 1.0
    ways = math.lgamma(trials + 1) - math.lgamma(hits + 1) - math.lgamma(misses + 1)
    exactly = math.exp(ways + hits * math.log(chance) + misses * math.log1p(-chance))
    # Each later term is at most `ratio` times the one before.
    return exactly / (1 - ratio)
