"""Says when to look at a stack: at random moments, often in a young run and seldom in an old one.

The libraries that sample Python need ptrace, a signal handler or a hook on every call.
"""

import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from otel_train.runtime.background import Background

SHORTEST_PERIOD_S, LONGEST_PERIOD_S = 0.025, 0.25
SAMPLES_PER_AGE = 600
"""The period is the run's age over this, so each doubling of the age brings 400 samples."""
_HANDOVER_S = 0.0002
_LONGEST_LEAD_S = 0.02


class Sampler(Background):
    """Calls `take` with the seconds that a sample stands for."""

    def __init__(self, take: Callable[[float], None], born_s: float, slower: float = 1) -> None:
        """`born_s` is on the clock of `time.monotonic`, which the processes of a host share."""
        self.born_s = born_s
        self._take, self._slower = take, slower
        self._random = random.Random()
        self._due_s = time.monotonic()
        self._stands_for_s = 0.0
        self._plan()
        super().__init__("sampler", self._sample, self._due_s - time.monotonic())

    def _sample(self) -> None:
        try:
            # If we are late, the code that kept us out has just returned: do not let it go on.
            if (early_s := self._due_s - time.monotonic()) > 0:
                with _quick_handover():
                    time.sleep(early_s)
            # Native code may have kept the GIL for many periods. They all belong to its caller.
            seconds = self._plan()
            while self._due_s <= time.monotonic():
                seconds += self._plan()
            self._take(seconds)
        finally:
            lead_s = min(1.2 * sys.getswitchinterval(), _LONGEST_LEAD_S)
            self.period_s = max(0.0, self._due_s - lead_s - time.monotonic())

    def _plan(self) -> float:
        """Choose the next moment, and return the time that the last one stood for."""
        period_s = (self._due_s - self.born_s) / SAMPLES_PER_AGE
        period_s = min(max(period_s, SHORTEST_PERIOD_S), LONGEST_PERIOD_S) * self._slower
        self._due_s += period_s * self._random.uniform(0.5, 1.5)
        last_s, self._stands_for_s = self._stands_for_s, period_s
        return last_s


_lock = threading.Lock()
_usual_s: float | None = None


@contextmanager
def _quick_handover() -> Iterator[None]:
    """A thread that wants the GIL waits 5 ms before it asks. Shorter Python code would never be
    seen, and its time would go to the next call of torch. So we wake early, and shorten that wait
    until the sample is due."""
    global _usual_s
    with _lock:
        _usual_s = sys.getswitchinterval()
        sys.setswitchinterval(_HANDOVER_S)
        try:
            yield
        finally:
            _restore()


def _restore() -> None:
    global _usual_s
    # The user may have set another in the meantime. Python rounds down to microseconds.
    if _usual_s is not None and abs(sys.getswitchinterval() - _HANDOVER_S) < 2e-6:
        sys.setswitchinterval(_usual_s + 1e-7)
    _usual_s = None


def _reset_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    _restore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
