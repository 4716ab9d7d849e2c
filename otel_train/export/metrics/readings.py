"""Gives each step what the sensors of the GPU and the host read while it ran."""

import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from otel_train.base import schema
from otel_train.diagnose.table.timings import (
    GPU_MEMORY,
    GPU_MEMORY_FREE,
    GPU_MEMORY_RESERVED,
    GPU_MEMORY_RETRIES,
)
from otel_train.export.metrics.totals import Totals
from otel_train.record.records import Iteration
from otel_train.sensors.cuda import Memory
from otel_train.sensors.host import HostReading
from otel_train.sensors.nvml import UTILIZATION_WINDOW_NS, GpuReading

_STATES = (
    schema.HOST_MEMORY,
    schema.HOST_WORKERS_MEMORY,
    schema.HOST_BATCHES_MEMORY,
    schema.HOST_MEMORY_FREE,
    schema.HOST_WORKERS,
    schema.HOST_CORES,
)
"""These readings describe a moment, and not the time since the last reading."""


class StepReadings:
    """Queues the readings. One that covers a span of time is used only if that was all steps."""

    def __init__(self, totals: Totals, resource_attributes: Mapping[str, Any]) -> None:
        self._totals, self._attributes = totals, resource_attributes
        self._gpu: deque[GpuReading] = deque(maxlen=1000)
        self._host: deque[HostReading] = deque(maxlen=1000)
        """The two queues hold the readings that no step has been given yet."""
        self._steady_ns: int | None = None
        """Since when the rank has done only steps; None if it has just done something else."""

    def add_gpu(self, reading: GpuReading) -> None:
        self._gpu.append(reading)
        self._totals.add_gpu_reading(reading)

    def add_host(self, reading: HostReading) -> None:
        self._host.append(reading)
        self._totals.host = self._totals.host | reading.values

    def after_last_step(self) -> HostReading | None:
        """Return the host's newest reading, if no step has it. It may tell why none followed."""
        if not self._host:
            return None
        newest = self._host[-1]
        return replace(newest, values={n: v for n, v in newest.values.items() if n in _STATES})

    def interrupt(self) -> None:
        """Note that training has stopped, for a pause or because its loop has ended."""
        self._steady_ns = None

    def describe(self, iteration: Iteration, *, warming_up: bool) -> dict[str, float]:
        """Set the iteration's attributes, and return the values that only its row gets."""
        if warming_up or self._steady_ns is None:
            self._steady_ns = iteration.end_ns if warming_up else iteration.start_ns
        if (latest := self._totals.gpu) is not None:
            self._describe_gpu(iteration, latest, self._steady_ns)
        values, readings = {}, self._host
        # An inspected step may be left out of the checks, so the next one gets its readings.
        while readings and iteration.inspected is None and readings[0].taken_ns <= iteration.end_ns:
            reading = readings.popleft()
            steady = reading.since_ns >= self._steady_ns
            values = {n: v for n, v in reading.values.items() if steady or n in _STATES}
        if iteration.gpu_memory is not None:
            values |= self._gpu_memory(iteration.gpu_memory, latest)
        return values

    def _gpu_memory(self, memory: Memory, device: GpuReading | None) -> dict[str, float]:
        free_bytes = self._attributes.get(schema.GPU_MEMORY_TOTAL, 0) - memory.reserved_bytes
        if device is not None and device.free_bytes is not None:
            # Only NVML knows of the context and of other programs, but its reading is older.
            free_bytes = min(free_bytes, device.free_bytes)
        return {
            GPU_MEMORY: memory.allocated_bytes,
            schema.GPU_MEMORY_PEAK: memory.peak_bytes,
            GPU_MEMORY_RESERVED: memory.reserved_bytes,
            GPU_MEMORY_FREE: free_bytes,
            GPU_MEMORY_RETRIES: memory.retries,
        }

    def _describe_gpu(self, iteration: Iteration, latest: GpuReading, steady_ns: int) -> None:
        iteration.set(schema.GPU_TEMPERATURE, latest.temperature_c)
        iteration.set(schema.GPU_THROTTLED, ",".join(latest.throttled) or None)
        readings, shares = self._gpu, []
        while readings and iteration.inspected is None and readings[0].taken_ns <= iteration.end_ns:
            reading = readings.popleft()
            steady = reading.taken_ns - UTILIZATION_WINDOW_NS >= steady_ns
            if steady and reading.utilization is not None:
                shares.append(reading.utilization)
        if shares:
            iteration.set(schema.GPU_UTILIZATION, statistics.fmean(shares))
