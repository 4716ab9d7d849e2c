"""The GPU's side of a span, from CUDA events, without ever waiting for the device."""

import ctypes
import os
import sys
import threading
from collections import deque
from time import perf_counter_ns as now_ns
from typing import Any, NamedTuple

from otel_train import schema
from otel_train.sensors.streams import Streams

LOST = 0
"""The time of a mark that we have given up on."""

_MAX_PENDING = 20_000
_ASK_EVERY_NS = 10_000_000
_LATENCY_NS = 50_000
"""An idle device reaches an event within this time."""


class Mark:
    """A point in the GPU's work, which the device reaches some time after the host has set it."""

    time_ns: int | None = None
    """When the device got there, on the host's clock; None until we know that it has."""
    caught_up_ns: int = 0
    """A running total of the time in which the device had passed every mark that was set. Only
    then can it have been waiting for the host."""
    value: Any = None
    """The content of a tensor that was copied to the host just before the mark."""


class _Pending(NamedTuple):
    mark: Mark
    event: Any
    set_ns: int = 0
    reached_by_ns: int | None = None
    """Known if the device was idle."""
    copy: Any = None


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


def describe(index: int) -> dict[str, Any]:
    """Return a device's resource attributes."""
    properties = driver().get_device_properties(index)
    return {
        schema.DEVICE: f"cuda:{index}",
        schema.GPU_INDEX: index,
        schema.GPU_UUID: f"GPU-{properties.uuid}",
        schema.GPU_NAME: properties.name,
        schema.GPU_MEMORY_TOTAL: properties.total_memory,
    }


class DeviceTimeline:
    """Sets marks in one device's work and learns when they were reached. One thread's own.

    It lives until `close`. If the garbage collector had its events, it could destroy them in a
    forked child, such as a loader's worker, which that aborts.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self._cuda = driver()
        self.streams = Streams(self._cuda, index)
        self.last: Mark | None = None
        """The mark that was set last."""
        self._thread = threading.get_ident()
        self._pending: deque[_Pending] = deque()
        self._spare: list[Any] = []
        self._previous: _Pending | None = None
        self._asked_ns = self._unreached_ns = 0
        _open.add(self)

    @property
    def behind(self) -> int:
        """How many marks the device had not reached at the last `poll`."""
        return len(self._pending)

    def memory(self) -> tuple[int, int]:
        """The bytes of torch's tensors, and their running peak, which is the user's to reset."""
        # Unlike `max_memory_allocated`, this does not flatten and sort all of the statistics.
        allocated = self._cuda.memory_stats_as_nested_dict(self.index)["allocated_bytes"]["all"]
        return int(allocated["current"]), int(allocated["peak"])

    def mark(self, *, computes: bool = False) -> Mark | None:
        """Set a mark after the training's work so far; None while a CUDA graph is captured.

        If what follows `computes` the model, the current stream is the training's from now on.
        """
        if self._capturing():
            return None
        self.last = mark = Mark()
        if len(self._pending) >= _MAX_PENDING:
            mark.time_ns = LOST
            return mark
        stream, event, idle = self.streams.follow(computes), self._event(), False
        if now_ns() - self._asked_ns > _ASK_EVERY_NS and threading.get_ident() == self._thread:
            self._asked_ns, idle = now_ns(), stream.query()
        set_ns = now_ns()
        event.record(stream)
        self._pending.append(
            _Pending(mark, event, set_ns, now_ns() + _LATENCY_NS if idle else None)
        )
        return mark

    def fetch(self, tensor: Any) -> Mark | None:
        """Start copying `tensor` to the host. The mark gets its value."""
        elsewhere = not tensor.is_cuda or tensor.get_device() != self.index
        if elsewhere or len(self._pending) >= _MAX_PENDING or self._capturing():
            return None
        pending = _Pending(Mark(), self._event(), copy=tensor.to("cpu", non_blocking=True))
        pending.event.record(self._cuda.current_stream(self.index))
        self._pending.append(pending)
        return pending.mark

    def poll(self) -> None:
        """Give each mark that the device has reached its time."""
        if not self._pending or self._capturing():
            return
        while self._pending:
            asked_ns, reached = now_ns(), self._pending[0]
            if not reached.event.query():
                self._unreached_ns = asked_ns
                return
            if reached.copy is None:
                self._time(reached)
            else:
                reached.mark.value, reached.mark.time_ns = reached.copy.tolist(), now_ns()
                self._spare.append(reached.event)
            self._pending.popleft()

    def give_up(self) -> None:
        """Let nothing wait for the marks that are set. Any thread may call this."""
        for pending in self._pending.copy():
            pending.mark.time_ns = pending.mark.time_ns or LOST

    def close(self) -> None:
        """Destroy the events now, in the process that made them."""
        self.give_up()
        self._pending.clear()
        self._spare.clear()
        self._previous = None
        _open.discard(self)

    def _event(self) -> Any:
        return self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)

    def _time(self, reached: _Pending) -> None:
        mark, time_ns, previous = reached.mark, reached.set_ns, self._previous
        if previous is None:
            # The device may have had a queue of work before we began.
            time_ns = max(time_ns, min(self._unreached_ns, reached.reached_by_ns or now_ns()))
        else:
            # From event to event, because elapsed_time has only a float32's precision. The
            # bounds tie that chain to the host's clock, and keep it from drifting.
            before_ns = previous.mark.time_ns or previous.set_ns
            chained_ns = before_ns + round(previous.event.elapsed_time(reached.event) * 1e6)
            time_ns = max(min(chained_ns, reached.reached_by_ns or now_ns()), time_ns, before_ns)
            mark.caught_up_ns = previous.mark.caught_up_ns + max(0, reached.set_ns - before_ns)
            self._spare.append(previous.event)
        mark.time_ns, self._previous = time_ns, reached

    def _capturing(self) -> bool:
        # The question is about the current device, and would make a context on an unused one.
        if self._cuda.current_device() == self.index:
            return bool(self._cuda.is_current_stream_capturing())
        with self._cuda.device(self.index):
            return bool(self._cuda.is_current_stream_capturing())


_open: set[DeviceTimeline] = set()


def _leak_in_child() -> None:
    """Not even the interpreter's exit may destroy the parent's events."""
    for timeline in _open:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(timeline))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_in_child)
