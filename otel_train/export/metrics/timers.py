"""Statistics of a whole run, in bounded memory."""

import math
from collections.abc import Iterable

import numpy
from ddsketch import DDSketch

_BATCH = 4096
_GRID = 500
"""Values go into the sketch rounded to 0.1%, in groups: adding each alone costs 3 µs."""


class Timer:
    """Exact but for the median, which is within 1%."""

    def __init__(self) -> None:
        self._sketch = DDSketch(relative_accuracy=0.008)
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
        # The mean of the middle two when the count is even, as `statistics.median` has it.
        middles = ((count - 1) // 2, count // 2)
        quantiles = (min(1, (index + 0.25) / max(count - 1, 1)) for index in middles)
        median = sum(self._sketch.get_quantile_value(q) or 0 for q in quantiles) / 2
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
        rounded = numpy.exp(numpy.round(numpy.log(values.clip(1e-300)) * _GRID) / _GRID)
        for value, weight in zip(*numpy.unique(rounded, return_counts=True), strict=True):
            self._sketch.add(float(value), float(weight))
        # Merging the batch's mean and squares keeps the precision that plain sums would lose.
        shift, count = float(values.mean()) - self._mean, self._count + len(values)
        self._squares += (float(values.var()) + shift**2 * self._count / count) * len(values)
        self._mean += shift * len(values) / count
        self._count = count
        self._least = min(self._least, float(values.min()))
        self._most = max(self._most, float(values.max()))
