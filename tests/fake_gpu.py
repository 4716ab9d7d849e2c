"""The only fake in the tests: `torch.cuda` behind `cuda.driver`, and NVML.

The device is a queue. `gpu.work(seconds)` returns at once, and keeps the device busy for that long.
"""

import contextlib
import os
import time
from types import SimpleNamespace
from unittest import mock

import pynvml

from otel_train.sensors import cuda

UUIDS = [f"0000000{n}-aaaa-bbbb-cccc-dddddddddddd" for n in range(4)]


class FakeGpu:
    """Four devices. Device n is at `temperature + n` degrees."""

    def __init__(self, name="NVIDIA H100 80GB HBM3", temperature=60, throttle_bits=0, device=0):
        self.name, self.temperature, self.throttle_bits = name, temperature, throttle_bits
        self.device = self.current = device
        self.peak_bytes = 1 << 30
        self.capturing = self.broken = False
        self.ranges, self.events = [], 0
        self.nvtx = SimpleNamespace(range_start=self._range_start, range_end=self._range_end)
        self._busy_until_ns = 0
        names = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")
        self._visible = [
            UUIDS.index(name[4:]) if name.startswith("GPU-") else int(name)
            for name in names
            if name
        ]

    def work(self, seconds):
        self._busy_until_ns = max(self._busy_until_ns, time.perf_counter_ns()) + int(seconds * 1e9)

    @contextlib.contextmanager
    def installed(self, nvml=True):
        def unavailable():
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

        sensors = mock.patch.multiple(
            pynvml,
            nvmlInit=(lambda: None) if nvml else unavailable,
            nvmlDeviceGetHandleByUUID=lambda uuid: UUIDS.index(uuid.removeprefix("GPU-")),
            nvmlDeviceGetTemperature=lambda n, sensor: self.temperature + n,
            nvmlDeviceGetUtilizationRates=lambda n: SimpleNamespace(gpu=90),
            nvmlDeviceGetPowerUsage=lambda n: 350_000,
            nvmlDeviceGetMemoryInfo=lambda n: SimpleNamespace(used=20 << 30),
            nvmlDeviceGetCurrentClocksThrottleReasons=lambda n: self.throttle_bits,
        )
        with sensors, mock.patch.object(cuda, "driver", lambda: _Cuda(self)):
            yield self

    def _range_start(self, name):
        self.ranges.append([name, "open"])
        return len(self.ranges) - 1

    def _range_end(self, handle):
        self.ranges[handle][1] = "closed"


class _Cuda:
    """It has no `synchronize`, on the module or on an event, so a call of one fails the test."""

    def __init__(self, gpu):
        self._gpu, self.nvtx = gpu, gpu.nvtx

    def is_initialized(self):
        return bool(self._gpu._visible)

    def device_count(self):
        return len(self._gpu._visible)

    def current_device(self):
        return self._gpu.current

    def device(self, index):
        return contextlib.nullcontext()

    def current_stream(self, index):
        return f"stream {index}"

    def is_current_stream_capturing(self):
        return self._gpu.capturing

    def memory_allocated(self, index):
        return int(index == self._gpu.device)

    def memory_stats_as_nested_dict(self, index):
        return {"allocated_bytes": {"all": {"peak": self._gpu.peak_bytes}}}

    def get_device_properties(self, index):
        uuid = UUIDS[self._gpu._visible[index]]
        return SimpleNamespace(uuid=uuid, name=self._gpu.name, total_memory=80 << 30)

    def Event(self, enable_timing):
        self._gpu.events += 1
        return _Event(self._gpu)


class _Event:
    def __init__(self, gpu):
        self._gpu = gpu

    def record(self, stream):
        self._check()
        self.reached_ns = max(self._gpu._busy_until_ns, time.perf_counter_ns())

    def query(self):
        self._check()
        return time.perf_counter_ns() >= self.reached_ns

    def elapsed_time(self, later):
        assert self.query() and later.query()
        return (later.reached_ns - self.reached_ns) / 1e6

    def _check(self):
        assert not self._gpu.capturing, "an event was used during graph capture"
        if self._gpu.broken:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
