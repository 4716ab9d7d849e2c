"""Reads the GPU's sensors through NVML, in the background."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pynvml

from otel_train.base.background import Background, JobThread
from otel_train.base.guard import logger

PERIOD_S = 2.0
EARLY_PERIOD_S, EARLY_READINGS = 0.5, 40
"""A short run needs some readings too."""
UTILIZATION_WINDOW_NS = 1_000_000_000
"""The longest time that a reading of the utilisation looks back."""
THROTTLE_BITS = {"power": 0x04, "power_brake": 0x80, "thermal": 0x20 | 0x40, "hardware": 0x08}

# Dense bfloat16 (for V100 and T4, float16) TFLOP/s. The first name that matches counts.
_PEAK_TFLOPS = {
    "GB200": 2500, "B200": 2250,
    "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "GH200": 989,
    "A100": 312, "L40S": 362, "L4": 121, "V100": 125, "T4": 65,
}  # fmt: skip


@dataclass(frozen=True, kw_only=True, slots=True)
class GpuReading:
    """One sample of a GPU's sensors; None where the GPU does not have the sensor."""

    temperature_c: float | None = None
    utilization: float | None = None
    """From 0 to 1."""
    power_w: float | None = None
    memory_bytes: int | None = None
    free_bytes: int | None = None
    throttled: tuple[str, ...] = ()
    """What holds the clocks down now: any of `schema.THROTTLE_REASONS`."""
    taken_ns: int = field(default_factory=time.perf_counter_ns)


def peak_tflops(gpu_name: str) -> float | None:
    words = f" {gpu_name.replace('-', ' ')} "
    if " MIG " in words:
        return None
    return next((peak for name, peak in _PEAK_TFLOPS.items() if f" {name} " in words), None)


def find(uuid: str) -> Any:
    """Return a GPU's handle, or raise `pynvml.NVMLError`.

    By UUID, because CUDA_VISIBLE_DEVICES renumbers the devices for CUDA but not for NVML.
    """
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(uuid)


def read(handle: Any) -> GpuReading:
    # CUDA 14 removes the older of each two functions, and older drivers lack the newer.
    bits = _call(["GetCurrentClocksEventReasons", "GetCurrentClocksThrottleReasons"], handle) or 0
    degrees = _call(["GetTemperatureV", "GetTemperature"], handle, pynvml.NVML_TEMPERATURE_GPU)
    rates, memory = _call(["GetUtilizationRates"], handle), _call(["GetMemoryInfo"], handle)
    milliwatts = _call(["GetPowerUsage"], handle)
    return GpuReading(
        temperature_c=None if degrees is None else float(degrees),
        utilization=None if rates is None else rates.gpu / 100,
        power_w=None if milliwatts is None else milliwatts / 1000,
        memory_bytes=None if memory is None else memory.used,
        free_bytes=None if memory is None else memory.free,
        throttled=tuple(name for name, mask in THROTTLE_BITS.items() if bits & mask),
    )


class GpuSensors(Background):
    """Reads one GPU, once `watch` has named it."""

    def __init__(self, thread: JobThread, on_reading: Callable[[GpuReading], None]) -> None:
        self._on_reading = on_reading
        self._uuid: str | None = None
        self._handle: Any = None
        self._readings = 0
        super().__init__(thread, self._sample)

    def watch(self, uuid: str) -> None:
        self._uuid = uuid
        self.wake()

    def _sample(self) -> None:
        if self._uuid is None:
            return
        try:
            self._handle = find(self._uuid) if self._handle is None else self._handle
        except pynvml.NVMLError as error:
            logger.info("otel_train: no GPU sensors (%s)", error)
            return
        self._readings += 1
        self.period_s = EARLY_PERIOD_S if self._readings < EARLY_READINGS else PERIOD_S
        self._on_reading(read(self._handle))


def _call(names: list[str], *arguments: Any) -> Any:
    """Return the answer of the first of these functions that has one."""
    for name in names:
        with contextlib.suppress(AttributeError, pynvml.NVMLError):
            return getattr(pynvml, f"nvmlDevice{name}")(*arguments)
    return None
