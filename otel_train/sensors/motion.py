"""Tells a thread that stands in one call from one that is at work, as when it skips samples."""

import time
from collections import Counter, deque

LEAST_CPU = 0.05
"""A loop that only sleeps and looks again uses less of a core."""
LEAST_MOVES = 2


class Motion:
    """Keeps the latest looks at one thread: its stack, and the processor time that it has used."""

    def __init__(self) -> None:
        self._looks: deque[tuple[int, int, float]] = deque(maxlen=32)

    def add(self, frames: object, cpu_s: float, time_ns: int) -> None:
        self._looks.append((time_ns, hash(repr(frames)), cpu_s))

    def is_busy(self, since_ns: int) -> bool:
        """Judge the later part of a stall, as a worker may have had other batches to make first."""
        from_ns = since_ns + (time.perf_counter_ns() - since_ns) / 5
        looks = [each for each in self._looks.copy() if each[0] > from_ns]
        if len(looks) < 2:
            return False
        moves = len(looks) - max(Counter(stack for _, stack, _ in looks).values())
        (before_ns, _, before_s), (last_ns, _, last_s) = looks[(len(looks) - 1) // 2], looks[-1]
        return moves >= LEAST_MOVES or last_s - before_s > LEAST_CPU * (last_ns - before_ns) / 1e9
