"""Stands in for the module `torch.cuda`. `SimulatedGpu.installed` gives it its `gpu`."""

import contextlib
import math
import os
import threading
import time
import weakref
from collections import deque
from types import SimpleNamespace

import numpy
import torch

from tests.simulator.device import Op

gpu = None
CLOCK_HZ = 1.5e9

_thread = threading.local()
"""The current stream and device are each thread's own. [c10/cuda/CUDAStream.h]"""


class Stream:
    """The methods call one another as they do in torch/cuda/streams.py, which hooks rely on."""

    def __init__(self, device=None, priority=0):
        self.lane, self.device = gpu.device.new_lane(), gpu.index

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
        self._op = self._pid = self._device = None

    def record(self, stream=None):
        """It stands for all that the stream was given so far. [Runtime, cudaEventRecord]"""
        if self._pid is None:
            # torch makes the event when it is first recorded. [c10/cuda/CUDAEvent.h]
            gpu.calls["cudaEventCreate"] += 1
            self._pid, self._device = os.getpid(), gpu.device
        gpu.calls["cudaEventRecord"] += 1
        self._op = (stream or current_stream()).launch(Op())

    def wait(self, stream=None):
        (stream or current_stream()).follow(self._op)

    def query(self):
        query_event()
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

    def __del__(
        self, getpid=os.getpid, abort=os.abort, weak=weakref.getweakrefcount, write=os.write
    ):
        # The destructor calls CUDA [c10/cuda/CUDAEvent.h], which a forked child cannot use
        # [torch/cuda/__init__.py, _is_in_bad_fork], and an error in a destructor ends the process.
        if self._pid not in (None, getpid()):
            abort()
        # In about torch 2.10 to 2.12, weak references to a freed event dangle, and their next use
        # crashes. [torch/csrc/cuda/Event.cpp, THCPEvent_dealloc; pytorch/pytorch#183403]
        if weak(self):
            abort()
        if self._device is not None and self._device.error:
            # [c10/cuda/CUDAEvent.h, C10_CUDA_CHECK_WARN]
            write(2, b"CUDA warning (function ~CUDAEvent)\n")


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
def graph(captured, stream=None):
    """[torch/cuda/graphs.py, class graph]"""
    graph.default_capture_stream = graph.default_capture_stream or Stream()
    synchronize()
    with _selected(stream or graph.default_capture_stream):
        captured.capture_begin()
        try:
            yield
        finally:
            captured.capture_end()


graph.default_capture_stream = None


def _ask(call):
    """During a capture, a question about progress is an error that ruins it. [Guide, "Prohibited
    and Unhandled Operations"]"""
    gpu.calls[call] += 1
    if gpu.capture is not None:
        gpu.device.error = "operation not permitted when stream is capturing"
    gpu.device.check()


def query_event():
    """torch selects no device for this call [c10/cuda/CUDAEvent.h], so it can make a context on
    the thread's current one. [meta-pytorch/torchcomms#777]"""
    gpu.contexts.add(current_device())
    _ask("cudaEventQuery")


def is_current_stream_capturing():
    return gpu.capture is not None and current_stream() in gpu.capture.streams


def default_stream(device=None):
    return gpu.default_stream


def current_stream(device=None):
    return getattr(_thread, "stream", None) or default_stream()


def stream(chosen):
    """Leaving it selects the earlier stream's device, which makes a context there.
    [torch/cuda/__init__.py, StreamContext; Runtime, cudaSetDevice]"""
    gpu.contexts.add(current_device())
    return _selected(chosen)


@contextlib.contextmanager
def _selected(chosen):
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
    made_by = None
    """The kernel that writes it, if it is a clone."""

    def get_device(self):
        return gpu.index

    def clone(self):
        if gpu.out_of_memory:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        made_by, clone = current_stream().launch(Op()), super().clone()
        clone.made_by = made_by
        return clone

    def to(self, device, non_blocking=False):
        return PinnedTensor(self.dtype).copy_(self, non_blocking)

    def tolist(self):
        """Like `item`, it waits for the current stream. [torch/csrc/utils/tensor_list.cpp]"""
        current_stream().synchronize()
        return self.as_subclass(torch.Tensor).tolist()

    item = __int__ = tolist


class PinnedTensor:
    """Page-locked memory of the host. A slice of it keeps the whole alive."""

    def __init__(self, dtype, whole=None):
        self._dtype, self._whole = dtype, whole or _PinnedBlock()

    def __getitem__(self, index):
        return PinnedTensor(self._dtype, self._whole)

    def copy_(self, source, non_blocking=False):
        """The copy is made when the stream gets to it. Until then, other streams can change the
        source, or be given its memory once it is freed. [torch's notes, "CUDA semantics"]

        All tensors are taken to belong to the default stream.
        """
        if self._whole.inference and not torch.is_inference_mode_enabled():
            # [c10/core/InferenceMode.h]
            raise RuntimeError("Inplace update to inference tensor outside InferenceMode")
        copy = self._copy = current_stream().launch(Op(to_host=True))
        self._whole.copies.append(copy)
        self._data = torch.from_numpy(source.as_subclass(torch.Tensor).numpy()).to(self._dtype)
        self._made_by, self._freed_early = source.made_by, []
        if current_stream() is default_stream():
            self._data = self._data.clone()
        else:
            early = self._freed_early
            self._source = weakref.ref(source, lambda _: early.append(not copy.done))
        if not non_blocking:
            current_stream().synchronize()
        return self

    def tolist(self):
        if not self._copy.done:
            return "read too early"
        if self._made_by and not (self._made_by.end_ns or math.inf) <= self._copy.start_ns:
            return "copied too early"
        if any(self._freed_early) or self._whole.copies[-1] is not self._copy:
            return "overwritten"
        return self._data.tolist()


class _PinnedBlock:
    def __init__(self):
        gpu.calls["cudaHostAlloc"] += 1
        self._device, self.copies = gpu.device, deque(maxlen=1)
        self.inference = torch.is_inference_mode_enabled()

    def __del__(self, abort=os.abort):
        # Freeing a block that was ever copied to records an event. After a CUDA error that throws
        # in a destructor. [ATen/core/CachingHostAllocator.h, free; pytorch/pytorch#178154]
        if self.copies and self._device.error:
            abort()


def pin_memory(tensor):
    return PinnedTensor(tensor.dtype)


def is_initialized():
    return bool(gpu.visible)


def device_count():
    return len(gpu.visible)


def current_device():
    """A new thread starts on device 0. [Guide, "Device Selection"]"""
    if (chosen := getattr(_thread, "device", None)) is not None:
        return chosen
    return gpu.current if threading.current_thread() is gpu.thread else 0


def device(index):
    """Leaving it makes no context on the earlier device. [c10/cuda/CUDAFunctions.cpp,
    MaybeExchangeDevice]"""
    return _on_device(index)


@contextlib.contextmanager
def _on_device(index):
    gpu.contexts.add(index)
    before, _thread.device = getattr(_thread, "device", None), index
    try:
        yield
    finally:
        _thread.device = before


def _check_statistics():
    """[torch/csrc/cuda/CUDAPluggableAllocator.cpp, getDeviceStats]"""
    if gpu.pluggable_allocator:
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")


def memory_allocated(index):
    _check_statistics()
    return int(index == gpu.index)


def memory_stats_as_nested_dict(index):
    _check_statistics()
    return {
        "allocated_bytes": {"all": {"current": gpu.allocated_bytes, "peak": gpu.peak_bytes}},
        "reserved_bytes": {"all": {"current": gpu.reserved_bytes}},
        "num_alloc_retries": gpu.retries,
    }


def get_device_properties(index):
    return SimpleNamespace(uuid=gpu.visible[index], name=gpu.name, total_memory=80 << 30, major=9)


def empty_cache():
    """It waits for the device, which then stands still while the memory is given back.
    [c10/cuda/CUDACachingAllocator.cpp, release_cached_blocks]"""
    gpu.device.synchronize()
    time.sleep(gpu.freeing_s)


def _range_start(name):
    gpu.ranges.append([name, "open"])
    return len(gpu.ranges) - 1


def _range_end(handle):
    gpu.ranges[handle][1] = "closed"


nvtx = SimpleNamespace(range_start=_range_start, range_end=_range_end)
