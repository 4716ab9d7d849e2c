"""Describes a noisy series by a few straight pieces, each level or sloped.

The libraries for this, such as ruptures, would load SciPy into rank 0 while it trains.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from otel_train.diagnose import robust
from otel_train.diagnose.robust import Floats

MOST_BLOCKS, LEAST_BLOCK = 96, 3
"""The series is first cut into blocks, each of which counts with the mean of its middle half."""
MOST_PIECES = 7
"""A series that changes more often just runs that way: the rest counts as its noise."""
LEAST_LEVEL_BLOCKS, LEAST_SLOPED_BLOCKS = 3, 6
LEAST_NOISE = 0.005
PENALTY = 4.0
"""What a piece, or its slope, must explain: in variances, times the logarithm of the blocks."""


class Piece(NamedTuple):
    start: int
    stop: int
    first: float
    last: float
    """The fitted values at its two ends."""

    @property
    def values(self) -> Floats:
        return np.linspace(self.first, self.last, self.stop - self.start)


class Fit(NamedTuple):
    pieces: list[Piece]
    noise: float
    """How far a block typically is from its piece."""


def fit(series: Floats) -> Fit:
    """Take at least nine values, none of them NaN. Single outliers change nothing."""
    size = max(LEAST_BLOCK, -(-len(series) // MOST_BLOCKS))
    count = len(series) // size
    ordered = np.sort(series[: count * size].reshape(count, size), axis=1)
    outer = max(1, size // 4)
    blocks = ordered[:, outer:-outer].mean(axis=1, dtype=float)
    # A few blocks can agree by chance, so the noise is also worked out from the single values.
    steps = robust.spread(np.diff(blocks)), robust.spread(np.diff(series)) / math.sqrt(size)
    noise = max(max(steps) / math.sqrt(2), LEAST_NOISE * robust.median(blocks))
    lines = _best_lines(blocks, PENALTY * math.log(count) * noise**2)
    misses = blocks - np.concatenate([line.values for line in lines])
    edges = [0, *(_edge(series, *pair, size) for pair in pairwise(lines)), len(series)]
    # A line through a curve can begin below every value, and even below 0.
    least = float(series.min())
    pieces = [
        Piece(start, stop, *(max(least, _at(line, at, size)) for at in (start, stop - 1)))
        for line, (start, stop) in zip(lines, pairwise(edges), strict=True)
    ]
    return Fit(pieces, max(noise, robust.spread(misses)))


def _best_lines(blocks: Floats, penalty: float) -> list[Piece]:
    """Return the pieces with the least squared error plus penalties, by dynamic programming."""
    places = np.arange(len(blocks))

    def sums(values: Floats) -> Floats:
        """Return the sum for each start (row) and stop (column)."""
        running = np.concatenate([[0.0], np.cumsum(values)])
        table: Floats = running[None, :] - running[:, None]
        return table

    lengths = np.maximum(sums(np.ones(len(blocks))), 1)
    means, middles = sums(blocks) / lengths, sums(places * 1.0) / lengths
    widths = np.maximum(lengths * (lengths**2 - 1) / 12, 1)
    slopes = (sums(places * blocks) - lengths * middles * means) / widths
    gains = np.where(lengths >= LEAST_SLOPED_BLOCKS, slopes**2 * widths - penalty, 0).clip(0)
    errors = sums(blocks**2) - lengths * means**2 - gains
    costs = np.where(lengths >= LEAST_LEVEL_BLOCKS, errors + penalty, np.inf)

    best, starts, totals = costs[0], [np.zeros(len(costs), int)], [costs[0, -1]]
    for _ in range(MOST_PIECES - 1):
        longer = best[:, None] + costs
        best = longer.min(axis=0)
        starts.append(longer.argmin(axis=0))
        totals.append(best[-1])
    lines, stop = [], len(blocks)
    for choices in starts[int(np.argmin(totals)) :: -1]:
        at = start, _ = int(choices[stop]), stop
        rise = slopes[at] * (lengths[at] - 1) / 2 if gains[at] else 0.0
        lines.append(Piece(start, stop, means[at] - rise, means[at] + rise))
        stop = start
    return lines[::-1]


def _at(line: Piece, index: int, size: int) -> float:
    """Return the value of a line through blocks of that `size`, at an index of the series."""
    slope = (line.last - line.first) / (line.stop - line.start - 1)
    return float(line.first + slope * ((index - (size - 1) / 2) / size - line.start))


def _edge(series: Floats, before: Piece, after: Piece, size: int) -> int:
    """Return the index, within a block of where they meet, from which `after` fits better."""
    start = (after.start - 1) * size
    near = series[start : start + 2 * size]
    low, high = sorted((before.last, after.first))
    near = np.clip(near, low, high)
    gains = np.abs(near - after.first) - np.abs(near - before.last)
    return start + int(np.concatenate([[0], np.cumsum(gains)]).argmax())
