"""Reads the GPU's sensors through NVML, from a thread of its own."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pynvml

from otel_train.runtime.background import Background
from otel_train.runtime.guard import logger

PERIOD_S = 2.0
THROTTLE_REASONS = {"power": 0x04 | 0x80, "thermal": 0x20 | 0x40, "hardware": 0x08}
"""NVML's bits: power cap and power brake; thermal slowdown by software and hardware; any other."""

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
    throttled: tuple[str, ...] = ()
    """What holds the clocks down now: any of "power", "thermal" and "hardware"."""


def peak_tflops(gpu_name: str) -> float | None:
    words = f" {gpu_name.replace('-', ' ')} "
    if " MIG " in words:
        return None
    return next((peak for name, peak in _PEAK_TFLOPS.items() if f" {name} " in words), None)


class GpuSensors(Background):
    def __init__(self, on_reading: Callable[[GpuReading], None]) -> None:
        self._on_reading = on_reading
        self._uuid: str | None = None
        self._handle: Any = None
        super().__init__("gpu", self._sample, PERIOD_S)

    def watch(self, uuid: str) -> None:
        """By UUID, because CUDA_VISIBLE_DEVICES renumbers the devices for CUDA but not for NVML."""
        self._uuid = uuid
        self.wake()

    def _sample(self) -> None:
        if self._uuid is None or (self._handle is None and not self._open(self._uuid)):
            return
        handle, sensor = self._handle, pynvml.NVML_TEMPERATURE_GPU
        bits = _read(lambda: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)) or 0
        reading = GpuReading(
            temperature_c=_read(lambda: float(pynvml.nvmlDeviceGetTemperature(handle, sensor))),
            utilization=_read(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100),
            power_w=_read(lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000),
            memory_bytes=_read(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).used),
            throttled=tuple(name for name, mask in THROTTLE_REASONS.items() if bits & mask),
        )
        self._on_reading(reading)

    def _open(self, uuid: str) -> bool:
        try:
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        except pynvml.NVMLError as error:
            logger.info("otel_train: no GPU sensors (%s)", error)
            self._uuid = None
        return self._handle is not None


def _read(sensor: Callable[[], Any]) -> Any:
    with contextlib.suppress(pynvml.NVMLError):
        return sensor()
    return None
