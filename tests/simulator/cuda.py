"""Stands in for the module `torch.cuda`. `SimulatedGpu.installed` gives it its `gpu`."""

import contextlib
import os
import threading
from types import SimpleNamespace

import numpy
import torch

from tests.simulator.device import Op

gpu = None
CLOCK_HZ = 1.5e9

_thread = threading.local()
"""The current stream is each thread's own. [c10/cuda/CUDAStream.h]"""


class Stream:
    """The methods call one another as they do in torch/cuda/streams.py, which hooks rely on."""

    def __init__(self, device=None, priority=0):
        self.lane = gpu.device.new_lane()

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        _ask("cudaStreamQuery")
        return self.lane.last is None or self.lane.last.done

    def synchronize(self):
        _ask("cudaStreamSynchronize")
        gpu.device.synchronize([self.lane.last])

    def launch(self, op):
        """A capturing stream adds work to the graph, and does not run it. [Guide, "Creating a
        Graph Using Stream Capture"]"""
        if gpu.capture is not None and self in gpu.capture.streams:
            gpu.capture.ops.append(op)
            return op
        return gpu.device.launch(self.lane, op)

    def follow(self, op):
        """Later work waits for `op`; the host does not. [Runtime, cudaStreamWaitEvent]

        Waiting for captured work joins the capture. [Guide, "Cross-stream Dependencies and Events"]
        """
        if gpu.capture is not None and op in gpu.capture.ops:
            gpu.capture.streams.add(self)
        elif op is not None:
            self.launch(Op(after=op))


class Event:
    def __init__(self, enable_timing=False):
        self._timing = enable_timing
        self._op = self._pid = None

    def record(self, stream=None):
        """It stands for all that the stream was given so far. [Runtime, cudaEventRecord]"""
        if self._pid is None:
            # torch makes the event when it is first recorded. [c10/cuda/CUDAEvent.h]
            gpu.calls["cudaEventCreate"] += 1
            self._pid = os.getpid()
        gpu.calls["cudaEventRecord"] += 1
        self._op = (stream or current_stream()).launch(Op())

    def wait(self, stream=None):
        (stream or current_stream()).follow(self._op)

    def query(self):
        _ask("cudaEventQuery")
        return self._op is None or self._op.done

    def synchronize(self):
        _ask("cudaEventSynchronize")
        gpu.device.synchronize([self._op])

    def elapsed_time(self, end):
        """Milliseconds as a float32, between two finished events. [Runtime, cudaEventElapsedTime]

        The device has a clock of its own, which may run at a slightly different rate.
        """
        _ask("cudaEventElapsedTime")
        if not all(each._timing and each._op and each._op.done for each in (self, end)):
            raise RuntimeError("Both events must be completed, and made with enable_timing=True")
        return float(numpy.float32((end._op.end_ns - self._op.end_ns) / 1e6 * gpu.clock_rate))

    def __del__(self, getpid=os.getpid, abort=os.abort):
        # The destructor calls CUDA [c10/cuda/CUDAEvent.h], which a forked child cannot use
        # [torch/cuda/__init__.py, _is_in_bad_fork], and an error in a destructor ends the process.
        if self._pid not in (None, getpid()):
            abort()


class CUDAGraph:
    def __init__(self):
        self.ops, self.streams = [], set()

    def capture_begin(self):
        if current_stream() is default_stream():
            # [aten/src/ATen/cuda/CUDAGraph.cpp]
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        gpu.capture, self.streams = self, {current_stream()}

    def capture_end(self):
        gpu.capture = None
        gpu.device.check()

    def replay(self):
        """It runs the captured kernels, and no Python code. [torch/cuda/graphs.py]"""
        for op in self.ops:
            current_stream().launch(Op(op.duration_ns, meet=op.meet))


@contextlib.contextmanager
def graph(captured):
    """[torch/cuda/graphs.py, class graph]"""
    synchronize()
    with stream(Stream()):
        captured.capture_begin()
        try:
            yield
        finally:
            captured.capture_end()


def _ask(call):
    """During a capture, a question about progress is an error that ruins it. [Guide, "Prohibited
    and Unhandled Operations"]"""
    gpu.calls[call] += 1
    if gpu.capture is not None:
        gpu.device.error = "operation not permitted when stream is capturing"
    gpu.device.check()


def is_current_stream_capturing():
    return gpu.capture is not None and current_stream() in gpu.capture.streams


def default_stream(device=None):
    return gpu.default_stream


def current_stream(device=None):
    return getattr(_thread, "stream", None) or default_stream()


@contextlib.contextmanager
def stream(chosen):
    before, _thread.stream = getattr(_thread, "stream", None), chosen
    try:
        yield
    finally:
        _thread.stream = before


def synchronize(device=None):
    _ask("cudaDeviceSynchronize")
    gpu.device.synchronize()


def _sleep(cycles):
    """A kernel that spins. [aten/src/ATen/cuda/Sleep.cu]"""
    current_stream().launch(Op(round(cycles / CLOCK_HZ * 1e9)))


def item(tensor, original=torch.Tensor.item):
    """Reading a value waits for the current stream. [aten/src/ATen/native/cuda/CUDAScalar.cu]

    Floating-point tensors are taken to be on the device, and others, such as seeds, on the host.
    """
    if tensor.is_floating_point():
        current_stream().synchronize()
    return original(tensor)


class DeviceTensor(torch.Tensor):
    """A tensor that says that it is on the device."""

    is_cpu, is_cuda = False, True

    def get_device(self):
        return gpu.index

    def to(self, device, non_blocking=False):
        """The copy is made when the stream gets to it. [torch's notes, "CUDA semantics"]"""
        if not non_blocking:
            current_stream().synchronize()
        copy, value = current_stream().launch(Op()), self.tolist()
        return SimpleNamespace(tolist=lambda: value if copy.done else "read too early")


def is_initialized():
    return bool(gpu.visible)


def device_count():
    return len(gpu.visible)


def current_device():
    return gpu.current


def device(index):
    return contextlib.nullcontext()


def memory_allocated(index):
    return int(index == gpu.index)


def memory_stats_as_nested_dict(index):
    return {"allocated_bytes": {"all": {"current": gpu.allocated_bytes, "peak": gpu.peak_bytes}}}


def get_device_properties(index):
    return SimpleNamespace(uuid=gpu.visible[index], name=gpu.name, total_memory=80 << 30)


def _range_start(name):
    gpu.ranges.append([name, "open"])
    return len(gpu.ranges) - 1


def _range_end(handle):
    gpu.ranges[handle][1] = "closed"


nvtx = SimpleNamespace(range_start=_range_start, range_end=_range_end)
