"""Schedules stack samples: at random moments, often in a young run and seldom in an old one.

The libraries that sample Python need ptrace, a signal handler or a hook on every call. This thread
needs only the GIL, but may wait 5 ms for it. docs/modules.md says how that shifts the samples.
"""

import random
import time
from collections.abc import Callable

from otel_train.base.background import Background, JobThread

SHORTEST_PERIOD_S, LONGEST_PERIOD_S = 0.025, 0.25
SAMPLES_PER_AGE = 600
"""The period is the run's age over this, so each doubling of the age brings 400 samples."""


class Sampler(Background):
    """Calls `take` with the seconds that a sample stands for."""

    def __init__(
        self,
        take: Callable[[float], None],
        born_s: float,
        slower: float = 1,
        thread: JobThread | str = "sampler",
    ) -> None:
        """`born_s` is on the clock of `time.monotonic`, which the processes of a host share."""
        self.born_s = born_s
        self._take, self._slower = take, slower
        self._random = random.Random()
        self._sample_s = time.monotonic()
        self._stands_for_s = 0.0
        self._plan()
        super().__init__(thread, self._sample, self._sample_s - time.monotonic())

    def _sample(self) -> None:
        try:
            # Native code may have kept the GIL for many periods. They all belong to its caller.
            seconds = self._plan()
            while self._sample_s <= time.monotonic():
                seconds += self._plan()
            self._take(seconds)
        finally:
            self.period_s = max(0.0, self._sample_s - time.monotonic())

    def _plan(self) -> float:
        """Choose the next moment, and return the time that the last one stood for."""
        period_s = (self._sample_s - self.born_s) / SAMPLES_PER_AGE
        period_s = min(max(period_s, SHORTEST_PERIOD_S), LONGEST_PERIOD_S) * self._slower
        self._sample_s += period_s * self._random.uniform(0.5, 1.5)
        last_s, self._stands_for_s = self._stands_for_s, period_s
        return last_s
