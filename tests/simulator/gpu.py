"""One process's simulated GPU, and the places where it is put in."""

import contextlib
import functools
import os
import threading
import time
from collections import Counter, defaultdict
from types import SimpleNamespace
from unittest import mock

import pynvml
import torch

from otel_train.sensors import copies
from otel_train.sensors import cuda as seam
from tests.simulator import cuda, nccl
from tests.simulator.device import Device, Op

UUIDS = [f"0000000{n}-aaaa-bbbb-cccc-dddddddddddd" for n in range(4)]
UTILIZATION_WINDOW_NS = 500_000_000
"""From a sixth of a second to a second, by product. [NVML, nvmlUtilization_t]"""
CONTEXT_BYTES = 1 << 30


class SimulatedGpu:
    """The machine has four GPUs, and this process uses that of `index`. GPU n is at
    `temperature + n` degrees."""

    def __init__(
        self, name="NVIDIA H100 80GB HBM3", temperature=60, throttle_bits=0, index=0, clock_rate=1
    ):
        self.name, self.temperature, self.throttle_bits = name, temperature, throttle_bits
        self.index = self.current = index
        self.thread = threading.current_thread()
        """The thread whose device is `current`."""
        self.contexts = {index}
        """The devices on which the process has a CUDA context."""
        self.pluggable_allocator = self.out_of_memory = False
        self.clock_rate = clock_rate
        self.allocated_bytes = self.peak_bytes = 1 << 30
        self.cached_bytes = self.retries = 0
        """What the allocator holds above the peak, and how often it has had to give that back."""
        self.freeing_s = 0.02
        self.device, self.calls, self.ranges = Device(), Counter(), []
        self.capture = self.default_stream = None
        names = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")
        self.visible = [n[4:] if n.startswith("GPU-") else UUIDS[int(n)] for n in names if n]

    @property
    def reserved_bytes(self):
        return self.peak_bytes + self.cached_bytes

    def work(self, seconds):
        """Launch a kernel that takes that long."""
        cuda._sleep(seconds * cuda.CLOCK_HZ)

    def offload(self, seconds):
        """Start a copy to the host that takes that long, on a stream of its own."""
        cuda.Stream().launch(Op(round(seconds * 1e9), to_host=True))

    def pageable(self, seconds):
        """Return a tensor whose `to()` and `cuda()` take that long. Such a copy blocks the host in
        native code, and runs no kernel. [Runtime, "API synchronization behavior"]"""
        copy = functools.partial(time.sleep, seconds)
        return SimpleNamespace(to=copy, cuda=copy)

    @contextlib.contextmanager
    def installed(self, nvml=True):
        # FSDP takes its streams from the module of its tensors' device.
        # [torch/distributed/device_mesh.py, _get_device_handle]
        for_fsdp = ("Stream", "Event", "stream", "current_stream", "synchronize")
        with (
            mock.patch.object(cuda, "gpu", self),
            mock.patch.object(seam, "driver", lambda: cuda),
            mock.patch.object(copies, "idle", defaultdict(list)),
            mock.patch.multiple(torch.cpu, **{name: getattr(cuda, name) for name in for_fsdp}),
            mock.patch.object(cuda.graph, "default_capture_stream", None),
            mock.patch.multiple(torch.Tensor, item=cuda.item, pin_memory=cuda.pin_memory),
            mock.patch.object(
                torch._C, "_cuda_hasPrimaryContext", self.contexts.__contains__, create=True
            ),
            mock.patch.object(
                torch._C._distributed_c10d, "_dump_nccl_trace_json", nccl.dump_trace, create=True
            ),
            mock.patch.multiple(pynvml, create=True, **self._sensors(nvml)),
        ):
            self.default_stream = cuda.Stream()
            yield self

    def _sensors(self, present):
        def initialize():
            if not present:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

        def utilization(handle):
            return SimpleNamespace(gpu=round(100 * self.device.busy_share(UTILIZATION_WINDOW_NS)))

        def memory(handle):
            used = self.reserved_bytes + CONTEXT_BYTES
            return SimpleNamespace(used=used, free=(80 << 30) - used)

        return {
            "nvmlInit": initialize,
            "nvmlDeviceGetHandleByUUID": lambda uuid: UUIDS.index(uuid.removeprefix("GPU-")),
            "nvmlDeviceGetTemperatureV": lambda n, sensor: self.temperature + n,
            "nvmlDeviceGetUtilizationRates": utilization,
            "nvmlDeviceGetPowerUsage": lambda n: 350_000,
            "nvmlDeviceGetMemoryInfo": memory,
            "nvmlDeviceGetCurrentClocksEventReasons": lambda n: self.throttle_bits,
        }
