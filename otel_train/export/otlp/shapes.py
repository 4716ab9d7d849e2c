"""Remembers the shapes of a loop's batches, to tell whether a step that failed had an odd one."""

import math
from collections import Counter

from otel_train.base import schema

Shape = tuple[int, ...]

MOST_SHAPES = 1000
LEAST_BATCHES = 2
USUAL_SHARE = 0.8
MARGIN = 1.1
"""Where shapes vary, a batch is odd if it is this many times larger than all before it."""


class Shapes:
    def __init__(self) -> None:
        self._counts: Counter[Shape] = Counter()
        self._largest: Shape = (0,)

    def add(self, shape: Shape) -> None:
        if shape not in self._counts:
            self._largest = max(self._largest, shape, key=math.prod)
            if len(self._counts) >= MOST_SHAPES:
                return
        self._counts[shape] += 1

    def oddity(self, shape: Shape) -> dict[str, str]:
        """Return the attributes that say how `shape` stands out, if it does."""
        if (batches := self._counts.total()) < LEAST_BATCHES:
            return {}
        [(common, count)] = self._counts.most_common(1)
        fewest = min(self._counts)
        if count >= USUAL_SHARE * batches:
            usual = "" if shape == common else str(list(common))
        elif math.prod(shape) >= MARGIN * math.prod(self._largest):
            usual = f"at most {list(self._largest)}"
        else:
            usual = f"at least {fewest[0]} rows" if shape[0] < fewest[0] else ""
        return {schema.BATCH_SHAPE: str(list(shape)), schema.BATCH_USUAL: usual} if usual else {}
