"""The GPU's side of a span, from CUDA events, without ever waiting for the device."""

import sys
from collections import deque
from time import perf_counter_ns as now_ns
from typing import Any

from otel_train import schema

_MAX_PENDING = 10_000


class Mark:
    """A point in the GPU's work, which the device reaches some time after the host has set it."""

    time_ns: int | None = None
    """When the device got there, on the host's clock; None until we know that it has."""
    value: Any = None
    """The content of a tensor that was copied to the host just before the mark."""


def driver() -> Any:
    """Return `torch.cuda`, or None before torch is imported. All our use of CUDA starts here."""
    return getattr(sys.modules.get("torch"), "cuda", None)


def device_in_use() -> int | None:
    """The CUDA device that holds this process's tensors. Asking makes no CUDA context."""
    cuda = driver()
    if cuda is None or not cuda.is_initialized():
        return None
    current = int(cuda.current_device())
    # `model.to("cuda:1")` without `set_device` leaves an unused device as the current one.
    candidates = (current, *range(cuda.device_count()))
    return next((index for index in candidates if cuda.memory_allocated(index)), None)


class DeviceTimeline:
    """Sets marks in one device's work and learns when they were reached. One thread's own."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._cuda = driver()
        self._pending: deque[tuple[Mark, Any, int, Any]] = deque()
        self._main_stream = self._cuda.current_stream(index)
        self._spare: list[Any] = []
        self._previous: tuple[Any, int] | None = None

    @property
    def idle(self) -> bool:
        return not self._pending

    @property
    def on_side_stream(self) -> bool:
        return bool(self._cuda.current_stream(self.index) != self._main_stream)

    def describe(self) -> dict[str, Any]:
        """The device's resource attributes."""
        properties = self._cuda.get_device_properties(self.index)
        return {
            schema.DEVICE: f"cuda:{self.index}",
            schema.GPU_INDEX: self.index,
            schema.GPU_UUID: f"GPU-{properties.uuid}",
            schema.GPU_NAME: properties.name,
            schema.GPU_MEMORY_TOTAL: properties.total_memory,
        }

    def memory_peak(self) -> int:
        """Torch's running peak, which is the user's to reset."""
        # Unlike `max_memory_allocated`, this does not flatten and sort all of the statistics.
        statistics = self._cuda.memory_stats_as_nested_dict(self.index)
        return int(statistics["allocated_bytes"]["all"]["peak"])

    def mark(self, copy: Any = None) -> Mark | None:
        """Set a mark after all the work queued so far; None while a CUDA graph is captured."""
        if len(self._pending) >= _MAX_PENDING or self._capturing():
            return None
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        mark, set_ns = Mark(), now_ns()
        event.record(self._cuda.current_stream(self.index))
        self._pending.append((mark, event, set_ns, copy))
        return mark

    def fetch(self, tensor: Any) -> Mark | None:
        """Start copying `tensor` to the host. The mark gets its value."""
        if not tensor.is_cuda or tensor.get_device() != self.index or self._capturing():
            return None
        return self.mark(tensor.to("cpu", non_blocking=True))

    def poll(self) -> None:
        """Give each mark that the device has reached its time."""
        if not self._pending or self._capturing():
            return
        while self._pending and self._pending[0][1].query():
            mark, event, set_ns, copy = self._pending.popleft()
            time_ns = set_ns
            if self._previous is not None:
                # From event to event, because elapsed_time has only a float32's precision. The
                # bounds tie that chain to the host's clock, and keep it from drifting.
                previous, previous_ns = self._previous
                chained_ns = previous_ns + round(previous.elapsed_time(event) * 1e6)
                time_ns = min(max(chained_ns, set_ns), now_ns())
                self._spare.append(previous)
            self._previous = (event, time_ns)
            if copy is not None:
                mark.value = copy.tolist()
            mark.time_ns = time_ns

    def _capturing(self) -> bool:
        # The question is about the current device, and would make a context on an unused one.
        if self._cuda.current_device() == self.index:
            return bool(self._cuda.is_current_stream_capturing())
        with self._cuda.device(self.index):
            return bool(self._cuda.is_current_stream_capturing())
