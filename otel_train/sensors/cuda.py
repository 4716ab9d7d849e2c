"""The GPU's side of a span, from CUDA events, without ever waiting for the device."""

import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from time import perf_counter_ns as now_ns
from typing import Any, NamedTuple

from otel_train.base import schema
from otel_train.base.guard import pass_on_if_users, warn_once
from otel_train.sensors.copies import Copier, keep_forever
from otel_train.sensors.streams import Streams

LOST = 0
"""The time of a mark that we have given up on."""

_MAX_PENDING = 20_000
_ASK_EVERY_NS = 10_000_000
_LATENCY_NS = 50_000
"""An idle device reaches an event within this time."""
_ALREADY_SELECTED = contextlib.nullcontext()


class Mark:
    """A point in the GPU's work, which the device reaches some time after the host has set it."""

    time_ns: int | None = None
    """When the device got there, on the host's clock; None until we know that it has."""
    caught_up_ns: int = 0
    """A running total of the time in which the device had passed every mark that was set. Only
    then can it have been waiting for the host."""
    value: Any = None
    """If the mark is the end of a tensor's copy to the host, the tensor's content."""


class _Pending(NamedTuple):
    mark: Mark
    event: Any
    set_ns: int
    reached_by_ns: int | None
    """Known if the device was idle."""


class _Captures:
    """The CUDA graphs that the hooks have seen any thread begin to capture.

    By default, a question to CUDA about progress ruins a capture, whichever thread asks it.
    """

    def __init__(self) -> None:
        self.graphs: set[int] = set()
        self.lock = threading.Lock()
        """No capture begins while this is held."""

    def begin(self, graph: int) -> None:
        with self.lock:
            self.graphs.add(graph)

    def end(self, graph: int) -> None:
        self.graphs.discard(graph)


captures = _Captures()


def driver() -> Any:
    """Return `torch.cuda`, or None before torch is imported. All our use of CUDA starts here."""
    return getattr(sys.modules.get("torch"), "cuda", None)


def device_in_use() -> int | None:
    """The CUDA device that holds this process's tensors. Asking makes no CUDA context."""
    cuda = driver()
    if cuda is None or not cuda.is_initialized():
        return None
    try:
        return next((index for index in _devices(cuda) if cuda.memory_allocated(index)), None)
    except RuntimeError as error:
        # A pluggable allocator, such as RMM, has no statistics.
        pass_on_if_users(error)
        return _device_with_context(cuda)


@contextlib.contextmanager
def background_queries() -> Iterator[bool]:
    """Let a thread of ours query CUDA events in this block. It yields False if that is not safe.

    A new thread's current device is GPU 0, where a query could make a context.
    """
    cuda = driver()
    if cuda is None or not cuda.is_initialized():
        yield True
        return
    if (index := device_in_use()) is None and (index := _device_with_context(cuda)) is None:
        yield True
        return
    with captures.lock, cuda.device(index):
        yield not (captures.graphs or _default_capture_runs(cuda))


def _default_capture_runs(cuda: Any) -> bool:
    """Whether `torch.cuda.graph` captures on its own stream. That shows without the hooks."""
    if (stream := getattr(cuda.graph, "default_capture_stream", None)) is None:
        return False
    with cuda.device(stream.device), cuda.stream(stream):
        return bool(cuda.is_current_stream_capturing())


def _devices(cuda: Any) -> tuple[int, ...]:
    # `model.to("cuda:1")` without `set_device` leaves an unused device as the current one.
    return int(cuda.current_device()), *range(cuda.device_count())


def _device_with_context(cuda: Any) -> int | None:
    has_context = getattr(sys.modules["torch"]._C, "_cuda_hasPrimaryContext", None)
    return next(filter(has_context, _devices(cuda)), None) if has_context else None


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
        self._copier: Copier | None = None
        self._has_statistics = True
        self._asked_ns = self._unreached_ns = 0
        _open.add(self)

    @property
    def behind(self) -> int:
        """How many marks the device had not reached at the last `poll`."""
        return len(self._pending) + (self._copier.behind if self._copier else 0)

    def memory(self) -> tuple[int, int] | None:
        """The bytes of torch's tensors, and their running peak, which is the user's to reset.

        Return None if the allocator has no statistics.
        """
        if not self._has_statistics:
            return None
        try:
            # Unlike `max_memory_allocated`, this does not flatten and sort all of the statistics.
            allocated = self._cuda.memory_stats_as_nested_dict(self.index)["allocated_bytes"]["all"]
        except RuntimeError as error:
            pass_on_if_users(error)
            self._has_statistics = False
            return None
        return int(allocated["current"]), int(allocated["peak"])

    def mark(self, *, computes: bool = False) -> Mark | None:
        """Set a mark after the training's work so far; None while a CUDA graph is captured.

        If what follows `computes` the model, the current stream is the training's from now on.
        """
        with self._selected():
            if self._capturing():
                return None
        self.last = mark = Mark()
        if len(self._pending) >= _MAX_PENDING:
            mark.time_ns = LOST
            return mark
        stream, idle = self.streams.follow(computes), False
        if now_ns() - self._asked_ns > _ASK_EVERY_NS and threading.get_ident() == self._thread:
            self._asked_ns, idle = now_ns(), stream.query()
        event, set_ns = self._event(), now_ns()
        try:
            event.record(stream)
        except RuntimeError:
            # For `abandon` to keep.
            self._spare.append(event)
            raise
        self._pending.append(
            _Pending(mark, event, set_ns, now_ns() + _LATENCY_NS if idle else None)
        )
        return mark

    def fetch(self, tensor: Any) -> Mark | None:
        """Start copying `tensor` to the host. The mark gets its value, unless the copy fails."""
        if not tensor.is_cuda or tensor.get_device() != self.index:
            return None
        with self._selected():
            if self.behind >= _MAX_PENDING or self._capturing():
                return None
            mark = Mark()
            try:
                self._copier = self._copier or Copier.borrow(self._cuda, self.index)
                self._copier.start(tensor, mark)
            except RuntimeError as error:
                pass_on_if_users(error)
                # This raises if the device has failed, and not only the copy.
                self.streams.training.query()
                reason = str(error).partition("\n")[0][:100]
                warn_once("copy", f"a tensor on the GPU could not be copied ({reason})")
                mark.time_ns = now_ns()
        return mark

    def poll(self) -> None:
        """Give each mark that the device has reached its time, or its value."""
        if not self.behind:
            return
        with self._selected():
            if self._capturing():
                return
            while self._pending:
                asked_ns, reached = now_ns(), self._pending[0]
                if not reached.event.query():
                    self._unreached_ns = asked_ns
                    break
                self._time(reached)
                self._pending.popleft()
            if self._copier is not None:
                self._copier.poll()

    def works(self) -> bool:
        """Whether the device answers without an error."""
        try:
            with self._selected():
                if self._capturing():
                    return False
                self.streams.training.query()
        except RuntimeError as error:
            pass_on_if_users(error)
            return False
        return True

    def give_up(self) -> None:
        """Let nothing wait for the marks that are set. Any thread may call this."""
        copies = copier.receivers if (copier := self._copier) else []
        for mark in (*(pending.mark for pending in self._pending.copy()), *copies):
            mark.time_ns = mark.time_ns or LOST

    def close(self) -> None:
        """Destroy the events now, in the process that made them."""
        self.give_up()
        self._pending.clear()
        self._spare.clear()
        copier, self._copier, self._previous = self._copier, None, None
        if copier is not None:
            copier.give_back()
        _open.discard(self)

    def abandon(self) -> None:
        """Stop after a CUDA error. The events stay, as torch would print the error for each."""
        marked = filter(None, (*self._pending, self._previous))
        keep_forever([*self._spare, *(pending.event for pending in marked)])
        self.close()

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

    def _selected(self) -> Any:
        """Make our device the current one. Calls could make a context on an unused one."""
        if self._cuda.current_device() == self.index:
            return _ALREADY_SELECTED
        return self._cuda.device(self.index)

    def _capturing(self) -> bool:
        """Whether a CUDA graph is being captured. Our device must be the current one."""
        return bool(captures.graphs or self._cuda.is_current_stream_capturing())


_open: set[DeviceTimeline] = set()


def _leak_in_child() -> None:
    """Not even the interpreter's exit may destroy the parent's events."""
    for timeline in _open:
        keep_forever(timeline)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_in_child)
