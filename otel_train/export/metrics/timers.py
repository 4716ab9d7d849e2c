"""Keeps the statistics of a whole run's durations, in bounded memory."""

import math
from collections import Counter
from collections.abc import Iterable

import numpy

_BATCH = 4096
_BINS_PER_E = 500
"""The histogram's bins are even on a logarithmic scale, and 0.2% wide."""


class Timer:
    """Gives exact statistics, except for the median, which comes from a histogram."""

    def __init__(self) -> None:
        self._bins: Counter[float] = Counter()
        self._waiting: list[float] = []
        self._count = 0
        self._mean = self._squares = 0.0
        self._least, self._most = math.inf, -math.inf

    def extend(self, values: Iterable[float]) -> None:
        self._waiting += values
        if len(self._waiting) >= _BATCH:
            self._take_in()

    def statistics(self) -> dict[str, float] | None:
        self._take_in()
        count = self._count
        if not count:
            return None
        bins = sorted(self._bins)
        ends = numpy.cumsum([self._bins[each] for each in bins])
        # The mean of the middle two when the count is even, as `statistics.median` has it.
        middles = ends.searchsorted([(count - 1) // 2, count // 2], side="right")
        median = sum(math.exp(bins[at] / _BINS_PER_E) for at in middles) / 2
        return {
            "mean": self._mean,
            "median": min(max(median, self._least), self._most),
            "std_dev": math.sqrt(self._squares / (count - 1)) if count > 1 else 0.0,
            "min": self._least,
            "max": self._most,
            "count": count,
        }

    def _take_in(self) -> None:
        if not self._waiting:
            return
        values, self._waiting = numpy.array(self._waiting, dtype=float), []
        self._bins.update(numpy.round(numpy.log(values.clip(1e-300)) * _BINS_PER_E).tolist())
        # Merging the batch's mean and squares keeps the precision that plain sums would lose.
        shift, count = float(values.mean()) - self._mean, self._count + len(values)
        self._squares += (float(values.var()) + shift**2 * self._count / count) * len(values)
        self._mean += shift * len(values) / count
        self._count = count
        self._least = min(self._least, float(values.min()))
        self._most = max(self._most, float(values.max()))
