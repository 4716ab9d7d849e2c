"""Statistics of a whole run, in bounded memory."""

import math
from collections.abc import Sequence

from ddsketch import DDSketch


class Timer:
    """Exact but for the median, which is within 1%."""

    def __init__(self) -> None:
        self.count = 0
        self._sketch = DDSketch(relative_accuracy=0.009)
        self._mean = self._squares = 0.0
        self._least, self._most = math.inf, -math.inf

    def extend(self, values: Sequence[float]) -> None:
        if not values:
            return
        for value in values:
            self._sketch.add(value)
        # Merging the batch's mean and squares keeps the precision that plain sums would lose.
        mean = sum(values) / len(values)
        shift, count = mean - self._mean, self.count + len(values)
        self._squares += sum([(value - mean) ** 2 for value in values])
        self._squares += shift**2 * self.count * len(values) / count
        self._mean += shift * len(values) / count
        self.count = count
        self._least, self._most = min(self._least, *values), max(self._most, *values)

    def statistics(self) -> dict[str, float] | None:
        if not self.count:
            return None
        # The mean of the middle two when the count is even, as `statistics.median` has it.
        middles = ((self.count - 1) // 2, self.count // 2)
        quantiles = (min(1, (index + 0.25) / max(self.count - 1, 1)) for index in middles)
        median = sum(self._sketch.get_quantile_value(q) or 0 for q in quantiles) / 2
        return {
            "mean": self._mean,
            "median": min(max(median, self._least), self._most),
            "std_dev": math.sqrt(self._squares / (self.count - 1)) if self.count > 1 else 0.0,
            "min": self._least,
            "max": self._most,
            "count": self.count,
        }
