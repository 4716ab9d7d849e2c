"""One rank's running totals since its start, which the OTLP metrics and the timers report."""

import bisect
import threading
import time
from collections.abc import Sequence
from typing import Any

from otel_train import schema
from otel_train.metrics.timers import Timer

BUCKETS_S = (0.005, 0.01, 0.02, 0.05, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 30, 60)


class Totals:
    """The worker writes them, and other threads read them under `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.seconds = dict.fromkeys(schema.STEP_PHASES + schema.PAUSES, 0.0)
        self.buckets = [0] * (len(BUCKETS_S) + 1)
        self.iteration_s = 0.0
        self.tokens: float | None = None
        self.samples: float | None = None
        self.gauges: dict[str, float] = {}
        """The latest values, by the metric's name."""
        self.verdict: dict[str, float | None] = {}
        """On rank 0: the gauges of the live diagnosis."""
        self.findings: dict[str, bool] = {}
        """On rank 0: whether each kind of finding that it has had still holds."""
        self.losses: dict[str, float] = {}
        """The latest finite loss, by mode."""
        self.timers = {name: Timer() for name in ("microsteps", "steps", "epochs")}
        self.temperature = Timer()
        self._start = time.monotonic()

    def add_iterations(self, durations_s: Sequence[float], microsteps_s: Sequence[float]) -> None:
        with self.lock:
            for duration_s in durations_s:
                self.buckets[bisect.bisect_left(BUCKETS_S, duration_s)] += 1
            self.iteration_s += sum(durations_s)
            self.timers["steps"].extend(durations_s)
            self.timers["microsteps"].extend(microsteps_s)

    def add_temperature(self, temperature_c: float) -> None:
        with self.lock:
            self.temperature.extend([temperature_c])

    def statistics(self, host: str) -> dict[str, Any]:
        """This rank's part of the summary files."""
        with self.lock:
            timers = {name: timer.statistics() for name, timer in self.timers.items()}
            result = {
                "hostname": host,
                "total_time": time.monotonic() - self._start,
                "timers": {name: each for name, each in timers.items() if each},
            }
            if temperature := self.temperature.statistics():
                result["gpu_temperature"] = temperature
            return result
