"""Gives each step what the sensors of the GPU and the host read while it ran."""

import statistics

from otel_train.base import schema
from otel_train.diagnose.table.timings import GPU_MEMORY, GPU_MEMORY_FREE
from otel_train.export.metrics.totals import Totals
from otel_train.record.records import Iteration
from otel_train.sensors.nvml import UTILIZATION_WINDOW_NS


class StepReadings:
    """A reading that looks back is used only if the rank did nothing but steps in that time."""

    def __init__(self, totals: Totals) -> None:
        self._totals = totals
        self._steady_ns: int | None = None
        """Since when that has been so; None if the rank has just done something else."""

    def interrupt(self) -> None:
        """Training has stopped, for a pause or because its loop has ended."""
        self._steady_ns = None

    def describe(self, iteration: Iteration, *, warming_up: bool) -> dict[str, float]:
        """Set the iteration's attributes, and return the values that only its row gets."""
        if warming_up or self._steady_ns is None:
            self._steady_ns = iteration.end_ns if warming_up else iteration.start_ns
        self._describe_gpu(iteration, self._steady_ns)
        values, readings = {}, self._totals.host_readings
        while readings and readings[0].taken_ns <= iteration.end_ns:
            reading = readings.popleft()
            steady = reading.since_ns >= self._steady_ns
            values = {n: v for n, v in reading.values.items() if steady or n in _STATES}
        if iteration.allocated_bytes is not None and iteration.attributes:
            total = self._totals.resource.attributes.get(schema.GPU_MEMORY_TOTAL, 0)
            values[GPU_MEMORY] = iteration.allocated_bytes
            values[GPU_MEMORY_FREE] = total - iteration.attributes[schema.GPU_MEMORY_PEAK]
        return values

    def _describe_gpu(self, iteration: Iteration, steady_ns: int) -> None:
        if (latest := self._totals.gpu) is None:
            return
        iteration.set(schema.GPU_TEMPERATURE, latest.temperature_c)
        iteration.set(schema.GPU_THROTTLED, ",".join(latest.throttled) or None)
        readings, shares = self._totals.gpu_readings, []
        while readings and readings[0].taken_ns <= iteration.end_ns:
            reading = readings.popleft()
            steady = reading.taken_ns - UTILIZATION_WINDOW_NS >= steady_ns
            if steady and reading.utilization is not None:
                shares.append(reading.utilization)
        if shares:
            iteration.set(schema.GPU_UTILIZATION, statistics.fmean(shares))


_STATES = (
    schema.HOST_MEMORY,
    schema.HOST_WORKERS_MEMORY,
    schema.HOST_MEMORY_FREE,
    schema.HOST_WORKERS,
    schema.HOST_CORES,
)
"""These do not look back."""
