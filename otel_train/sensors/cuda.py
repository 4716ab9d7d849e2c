"""CUDA events time the GPU's side of a span, without ever waiting for the device."""

import bisect
import contextlib
import inspect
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
    """A mark is a point in the GPU's work, which the device reaches after the host has set it."""

    time_ns: int | None = None
    """When the device got there, on the host's clock; None until we know that it has."""
    caught_up_ns: int = 0
    """A running total of the time in which the device had passed every mark that was set. Only
    then can it have been waiting for the host."""
    value: Any = None
    """If the mark is the end of a tensor's copy to the host, the tensor's content."""


class Memory(NamedTuple):
    """What torch's allocator says of one device."""

    allocated_bytes: int
    peak_bytes: int
    """The most that was ever allocated. We never reset it."""
    reserved_bytes: int
    """The tensors, and the cache around them."""
    retries: int
    """How often the allocator has had to empty its cache to find room."""


class _Pending(NamedTuple):
    mark: Mark
    event: Any
    set_ns: int
    reached_by_ns: int | None
    """This bound is known only if the device was idle."""


class _Captures:
    """The hooks note here each CUDA graph that any thread is capturing.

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
    """Return the CUDA device that holds this process's tensors. Asking makes no CUDA context."""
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
    """Return whether `torch.cuda.graph` captures on its own stream, which needs no hook."""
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
    """A thread's timeline sets marks in one device's work, and learns when they were reached.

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
        # Our own events need not pass through our hook on this method.
        self._record = inspect.unwrap(self._cuda.Event.record)
        self._pending: deque[_Pending] = deque()
        self._on_one_stream = 0
        """This many of the latest marks were set on the same stream."""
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

    def memory(self) -> Memory | None:
        """Return None if the allocator has no statistics."""
        if not self._has_statistics:
            return None
        try:
            # Unlike `max_memory_allocated`, this does not flatten and sort all of the statistics.
            stats = self._cuda.memory_stats_as_nested_dict(self.index)
        except RuntimeError as error:
            pass_on_if_users(error)
            self._has_statistics = False
            return None
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        retries = stats["num_alloc_retries"]
        return Memory(allocated["current"], allocated["peak"], reserved["current"], retries)

    def mark(self, *, computes: bool = False, ends_call: bool = False) -> Mark | None:
        """Set a mark after the training's work so far; None while a CUDA graph is captured.

        If what follows `computes` the model, the current stream is the training's from now on.
        A mark `ends_call` if a hook has seen that call begin, outside any capture.
        """
        if captures.graphs:
            return None
        streams = self.streams
        is_due = now_ns() - self._asked_ns > _ASK_EVERY_NS
        queries = is_due and threading.get_ident() == self._thread
        # After such a call the default stream is still the training's, and the hooks know of any
        # capture that the call has begun. Before a query we make sure all the same.
        if queries or not (ends_call and streams.training is streams.default):
            if self._is_capturing(current := streams.current()):
                return None
            if streams.follow(current, computes):
                self._on_one_stream = 0
        self.last = mark = Mark()
        if len(self._pending) >= _MAX_PENDING:
            mark.time_ns = LOST
            return mark
        stream, idle = streams.training, False
        if queries:
            self._asked_ns, idle = now_ns(), stream.query()
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        set_ns = now_ns()
        try:
            self._record(event, stream)
        except RuntimeError:
            # For `abandon` to keep.
            self._spare.append(event)
            raise
        self._on_one_stream += 1
        self._pending.append(
            _Pending(mark, event, set_ns, now_ns() + _LATENCY_NS if idle else None)
        )
        return mark

    def fetch(self, tensor: Any) -> Mark | None:
        """Start copying `tensor` to the host. The mark gets its value, unless the copy fails."""
        if not tensor.is_cuda or tensor.get_device() != self.index:
            return None
        if self.behind >= _MAX_PENDING or self._is_capturing(current := self.streams.current()):
            return None
        mark = Mark()
        with self._selected():
            try:
                self._copier = self._copier or Copier.borrow(self._cuda, self.index)
                self._copier.start(tensor, current, mark)
            except RuntimeError as error:
                pass_on_if_users(error)
                # This raises if the device has failed, and not only the copy.
                self.streams.training.query()
                reason = str(error).partition("\n")[0][:100]
                warn_once("copy", f"a tensor on the GPU could not be copied ({reason})")
                mark.time_ns = now_ns()
        return mark

    def poll(self, *, stream_is_checked: bool = False) -> None:
        """Give each mark that the device has reached its time, or its value.

        The `stream_is_checked` if `mark` has just found that this thread is not capturing.
        """
        if not self.behind or captures.graphs:
            return
        if not stream_is_checked and self._is_capturing(self.streams.current()):
            return
        with self._selected():
            asked_ns = now_ns()
            for _ in range(self._count_reached()):
                self._time(self._pending[0])
                self._pending.popleft()
            if self._pending:
                self._unreached_ns = asked_ns
            if self._copier is not None:
                self._copier.poll()

    def unreached(self) -> set[Mark]:
        """Return the marks that the device has not reached. Any thread may ask, at some cost."""
        with contextlib.suppress(RuntimeError), background_queries() as allowed:
            pending = self._pending.copy() if allowed else ()
            return {each.mark for each in pending if not each.event.query()}
        return set()

    def works(self) -> bool:
        """Return whether the device answers without an error."""
        try:
            if self._is_capturing(self.streams.current()):
                return False
            with self._selected():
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

    def _count_reached(self) -> int:
        """Return how many of the oldest pending marks the device has reached."""

        def is_ahead(index: int) -> bool:
            return not self._pending[index].event.query()

        count = len(self._pending)
        if not 0 < count <= self._on_one_stream:
            return next(filter(is_ahead, range(count)), count)
        # A stream reaches its events in order, so a few queries tell for all of them.
        if not is_ahead(count - 1):
            return count
        return bisect.bisect_left(range(count - 1), True, key=is_ahead)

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

    def _is_capturing(self, current: Any) -> bool:
        """Return whether a CUDA graph is being captured. `current` is this thread's stream."""
        if captures.graphs:
            return True
        if current is self.streams.default:
            # CUDA cannot capture the default stream.
            return False
        with self._selected():
            return bool(self._cuda.is_current_stream_capturing())


_open: set[DeviceTimeline] = set()


def _leak_in_child() -> None:
    """Keep the parent's events, which not even the interpreter's exit may destroy."""
    for timeline in _open:
        keep_forever(timeline)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_in_child)
