"""Gives each step what the GPU's sensors read while it ran."""

import statistics

from otel_train import schema
from otel_train.metrics.totals import Totals
from otel_train.record.records import Iteration
from otel_train.sensors.nvml import UTILIZATION_WINDOW_NS


class StepReadings:
    def __init__(self, totals: Totals) -> None:
        self._totals = totals
        self._steady_ns: int | None = None
        """Since when the rank has done nothing but steps; None if it has just done more."""

    def interrupt(self) -> None:
        """Training has stopped, for a pause or because its loop has ended."""
        self._steady_ns = None

    def describe(self, iteration: Iteration, *, warming_up: bool) -> None:
        if (latest := self._totals.gpu) is not None:
            iteration.set(schema.GPU_TEMPERATURE, latest.temperature_c)
            iteration.set(schema.GPU_THROTTLED, ",".join(latest.throttled) or None)
        if warming_up or self._steady_ns is None:
            self._steady_ns = iteration.end_ns
        # A reading looks back, and a checkpoint in its window would pass for an idle step.
        readings, earliest_ns = self._totals.readings, self._steady_ns + UTILIZATION_WINDOW_NS
        shares = []
        while readings and readings[0].taken_ns <= iteration.end_ns:
            reading = readings.popleft()
            if reading.taken_ns >= earliest_ns and reading.utilization is not None:
                shares.append(reading.utilization)
        if shares:
            iteration.set(schema.GPU_UTILIZATION, statistics.fmean(shares))
