"""Holds one rank's running totals and latest values, which go out as OTLP metrics."""

import bisect
import threading
import time
from collections.abc import Mapping
from typing import Any

from otel_train.base import schema
from otel_train.base.phases import PAUSES, STEP_PHASES
from otel_train.diagnose.failures.blame import Culprit
from otel_train.diagnose.table.timings import HIDDEN_WAITS
from otel_train.export.metrics.timers import Timer
from otel_train.export.metrics.window import Steps
from otel_train.sensors.nvml import GpuReading

BUCKETS_S = (0.005, 0.01, 0.02, 0.05, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 30, 60)

_COUNTS = {schema.TOKENS: schema.METRIC_TOKENS, schema.SAMPLES: schema.METRIC_SAMPLES}


class Totals:
    """Several threads write and read the totals. `lock` guards the timers and the histogram."""

    def __init__(self, resource_attributes: Mapping[str, Any]) -> None:
        self.gpu: GpuReading | None = None
        self.host: dict[str, float] = {}
        self.hidden_waits: list[str] = []
        """The phases that have been found to hold waits without a span."""
        self.lock = threading.Lock()
        self.seconds = dict.fromkeys(STEP_PHASES + PAUSES, 0.0)
        self.buckets = [0] * (len(BUCKETS_S) + 1)
        self.iteration_s = 0.0
        self.gauges: dict[str, float | None] = {}
        """The values of the metrics that have no labels, by the metric's name."""
        self.findings: dict[str, bool] = {}
        """On rank 0: whether each kind of finding that it has had still holds."""
        self.culprits: list[Culprit] = []
        """On the rank that has noticed a hang first: the ranks that hold the job up."""
        self.losses: dict[str, float] = {}
        """The latest finite loss, by mode."""
        self.timers = {name: Timer() for name in ("microsteps", "steps", "epochs")}
        self.temperature = Timer()
        self._attributes, self._start = resource_attributes, time.monotonic()

    def add_counts(self, counts: Mapping[str, Any]) -> None:
        """Add the tokens and the samples in `counts`, which has the names of span attributes."""
        for name, metric in _COUNTS.items():
            if name in counts:
                self.gauges[metric] = (self.gauges.get(metric) or 0) + counts[name]

    def add_steps(self, steps: Steps) -> None:
        sums = {name: total for name, (total, _) in steps.totals.items()}
        self.add_counts(sums)
        if hidden := [phase for phase, column in HIDDEN_WAITS.items() if column in sums]:
            self.hidden_waits = sorted({*self.hidden_waits, *hidden})
        if not steps.kind.timed:
            return
        for phase, seconds in steps.phases_s().items():
            self.seconds[phase] += seconds
        with self.lock:
            for duration_s in steps.durations_s:
                self.buckets[bisect.bisect_left(BUCKETS_S, duration_s)] += 1
            self.iteration_s += sum(steps.durations_s)
            self.timers["steps"].extend(steps.durations_s)
            self.timers["microsteps"].extend(steps.microsteps_s())

    def add_epoch(self, duration_s: float) -> None:
        with self.lock:
            self.timers["epochs"].extend([duration_s])

    def add_gpu_reading(self, reading: GpuReading) -> None:
        self.gpu = reading
        if reading.temperature_c is not None:
            with self.lock:
                self.temperature.extend([reading.temperature_c])

    def statistics(self) -> dict[str, Any]:
        """Return this rank's part of the summary files."""
        with self.lock:
            timers = {name: timer.statistics() for name, timer in self.timers.items()}
            result = {
                "hostname": self._attributes.get(schema.HOST_NAME),
                "total_time": time.monotonic() - self._start,
                "timers": {name: each for name, each in timers.items() if each},
            }
            if temperature := self.temperature.statistics():
                result["gpu_temperature"] = temperature
            return result
