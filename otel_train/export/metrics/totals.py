"""One rank's running totals and latest values, and whose they are."""

import bisect
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from otel_train.base import schema
from otel_train.base.phases import PAUSES, STEP_PHASES
from otel_train.base.settings import Settings
from otel_train.diagnose.failures.blame import Culprit
from otel_train.export.metrics.timers import Timer
from otel_train.export.resource import Resource
from otel_train.sensors.host import HostReading
from otel_train.sensors.nvml import GpuReading

BUCKETS_S = (0.005, 0.01, 0.02, 0.05, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 30, 60)


class Totals:
    """The worker writes them, and other threads read them under `lock`."""

    def __init__(self, settings: Settings, resource: Resource) -> None:
        self.settings, self.resource = settings, resource
        self.gpu: GpuReading | None = None
        self.gpu_readings: deque[GpuReading] = deque(maxlen=1000)
        self.host_readings: deque[HostReading] = deque(maxlen=1000)
        """These two hold the readings that no step has been given yet."""
        self.host: dict[str, float] = {}
        self.hidden_waits: list[str] = []
        """The phases that have been found to hold waits without a span."""
        self.wandb_run: dict[str, Any] | None = None
        self.lock = threading.Lock()
        self.seconds = dict.fromkeys(STEP_PHASES + PAUSES, 0.0)
        self.buckets = [0] * (len(BUCKETS_S) + 1)
        self.iteration_s = 0.0
        self.tokens: float | None = None
        self.samples: float | None = None
        self.gauges: dict[str, float | None] = {}
        """The latest values, by the metric's name."""
        self.findings: dict[str, bool] = {}
        """On rank 0: whether each kind of finding that it has had still holds."""
        self.culprits: list[Culprit] = []
        """On the rank that has noticed a hang first: those that hold the job up."""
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

    def add_reading(self, reading: GpuReading) -> None:
        with self.lock:
            self.gpu = reading
            self.gpu_readings.append(reading)
            self.temperature.extend(
                [] if reading.temperature_c is None else [reading.temperature_c]
            )

    def add_host_reading(self, reading: HostReading) -> None:
        self.host = reading.values
        self.host_readings.append(reading)

    def statistics(self) -> dict[str, Any]:
        """This rank's part of the summary files."""
        with self.lock:
            timers = {name: timer.statistics() for name, timer in self.timers.items()}
            result = {
                "hostname": self.resource.attributes.get(schema.HOST_NAME),
                "total_time": time.monotonic() - self._start,
                "timers": {name: each for name, each in timers.items() if each},
            }
            if temperature := self.temperature.statistics():
                result["gpu_temperature"] = temperature
            return result
