"""The GPU's clock gives records their marks on the device, and fetches values from there."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from otel_train.base import schema
from otel_train.base.guard import pass_on_if_users, warn_once
from otel_train.base.phases import WORK_PHASES
from otel_train.record import values
from otel_train.record.records import Iteration, Record
from otel_train.sensors import cuda
from otel_train.sensors.cuda import Mark

T = TypeVar("T")

_POLL_EVERY_NS = 100_000_000
"""Inside a long iteration, the device is polled this often at most."""
_READ_MEMORY_EVERY_NS = 10_000_000
"""Quicker iterations repeat the last peak."""
_ALWAYS_READ_ITERATIONS = 20
"""The memory is read after each of these first iterations, however quick they are."""


class GpuClock:
    """One thread's clock never waits for the device, and survives the device's errors.

    off --start--> following a device --start(timed=True)--> also timing the spans
     ^                      |                                          |
     +----------------------+------- stop, or a CUDA error ------------+
    """

    def __init__(self) -> None:
        self.timeline: cuda.DeviceTimeline | None = None
        self.times_spans = False
        self.untimed_device: str | None = None
        """An accelerator without CUDA, such as `xpu:0` or `mps:0`, that a value has come from."""
        self.is_sharing = False
        """No code of the user's can run now, so none can give the device work."""
        self.shared_cuda_event: Mark | None = None
        """The spans that start and end while `is_sharing` all get this mark."""
        self._thread = threading.get_ident()
        self._failed: cuda.DeviceTimeline | None = None
        """The timeline that last met a CUDA error."""
        self._polled_ns = self._read_memory_ns = self._iterations = 0
        self._peak_bytes: int | None = None

    def start(self, *, timed: bool) -> cuda.DeviceTimeline | None:
        """Start following the GPU, if this process has begun to use one."""
        may_start = self.timeline is None and (self._failed is None or self._failed.works())
        if may_start and (index := cuda.device_in_use()) is not None:
            self.timeline = cuda.DeviceTimeline(index)
        self.times_spans |= timed and self.timeline is not None
        return self.timeline

    def stop(self) -> None:
        """Stop following the GPU. What it has not been seen to finish keeps the host's times."""
        timeline, self.timeline, self.times_spans = self.timeline, None, False
        if timeline is not None:
            timeline.close()

    def poll(self, *, stream_is_checked: bool = False) -> int:
        """Learn how far the device has come, and return by how many marks it is behind."""
        try:
            if self.timeline is not None:
                self.timeline.poll(stream_is_checked=stream_is_checked)
        except RuntimeError as error:
            self._lose_device(error)
        return self.timeline.behind if self.timeline else 0

    # Marks

    def mark(self, *, computes: bool = False, ends_call: bool = False) -> Mark | None:
        """Set a mark after the training's work so far. `DeviceTimeline.mark` has the details."""
        if self.shared_cuda_event is not None and not computes:
            return self.shared_cuda_event
        if (timeline := self.timeline) is None or not self.times_spans:
            return None
        try:
            mark = timeline.mark(computes=computes, ends_call=ends_call)
        except RuntimeError as error:
            self._lose_device(error)
            return None
        if mark is not None and self.is_sharing:
            self.shared_cuda_event = mark
        return mark

    def mark_end(self, record: Record) -> None:
        """Mark the end of `record`. After an iteration, or a while, poll the device too."""
        is_call = record.auto and type(record) is Record and record.start_mark is not None
        ends_call = is_call and not self.is_sharing
        record.end_mark = self.mark(ends_call=ends_call)
        is_due = type(record) is Iteration or record.end_ns - self._polled_ns >= _POLL_EVERY_NS
        # The autograd engine's threads also end records, and must not ask about events.
        if is_due and threading.get_ident() == self._thread:
            self._polled_ns = record.end_ns
            self.poll(stream_is_checked=record.end_mark is not None and not ends_call)

    def mark_collection(self, collection: Record, start: Mark | None) -> None:
        """Let a garbage collection last as long as the device stood still for it.

        Without a mark at its `start` that is unknown, and it gets no time.
        """
        if start is not None:
            collection.start_mark, collection.end_mark = start, Mark()
            collection.end_mark.time_ns = collection.end_ns
        elif self.timeline is not None:
            collection.start_mark = collection.end_mark = self.timeline.last

    def with_shared_event(self, event: Callable[..., T], /, *args: Any) -> T:
        """Call an event of the loop that ends and starts several spans at one moment."""
        self.is_sharing = True
        try:
            return event(*args)
        finally:
            self.is_sharing, self.shared_cuda_event = False, None

    def describe(self, iteration: Iteration, now_ns: int, world_size: int) -> None:
        """Tell an ending iteration the device's memory, and the phases whose waits went unseen."""
        if (timeline := self.timeline) is None:
            if self.untimed_device:
                iteration.set(schema.UNTIMED_DEVICE, True)
                iteration.hide_waits(WORK_PHASES if world_size > 1 else ())
            return
        self._iterations += 1
        is_due = now_ns - self._read_memory_ns >= _READ_MEMORY_EVERY_NS
        if is_due or self._iterations <= _ALWAYS_READ_ITERATIONS:
            self._read_memory_ns = now_ns
            iteration.gpu_memory = memory = timeline.memory()
            self._peak_bytes = None if memory is None else memory.peak_bytes
        if self._peak_bytes is not None:
            iteration.set(schema.GPU_MEMORY_PEAK, self._peak_bytes)
        if not self.times_spans:
            self.poll()
        if self.timeline is None or world_size == 1:
            return
        if not self.times_spans:
            # The host waits wherever it next needs a result.
            iteration.hide_waits(WORK_PHASES)
        elif timeline.streams.waits_unseen:
            iteration.hide_waits(set(WORK_PHASES) - {schema.DATALOADING})

    # Values

    def copy_values(
        self, record: Record, given: Mapping[str, Any], max_items: int
    ) -> dict[str, Any]:
        """Return the user's values as plain ones. `record` waits for those still on the device."""
        return values.plain(given, max_items, partial(self._fetch, record))

    def read(self, number: Any, record: Record | None = None) -> Any:
        """Return a tensor's one number, a mark of it for which `record` waits, or None."""
        return values.copy_tensor(number, 1, partial(self._fetch, record))

    def _fetch(self, record: Record | None, tensor: Any) -> Mark | None:
        if not (tensor.is_cuda or tensor.is_meta):
            self.untimed_device = str(tensor.device)
            warn_once(
                "device",
                f"{self.untimed_device} is not timed, so spans have the host's times. Its tensors "
                "are not read, as training would have to wait: give ot.log numbers, from .item()",
            )
            return Mark()
        timeline, mark = self.timeline or self.start(timed=False), None
        try:
            mark = timeline.fetch(tensor) if timeline else None
        except RuntimeError as error:
            self._lose_device(error)
        if self.timeline is None and self._failed is not None:
            # No value will come, and the tensor is not at fault.
            return Mark()
        if record is not None and mark is not None and mark.time_ns is None:
            # Copies arrive in order, so the last one stands for all.
            record.awaited = (mark,)
        return mark

    def _lose_device(self, error: Exception) -> None:
        pass_on_if_users(error)
        # A CUDA error is sticky: the user's next call raises it too, and their spans must survive.
        if self.timeline is not None:
            self.timeline.abandon()
            self._failed = self.timeline
        self.timeline, self.times_spans = None, False
        warn_once("cuda", "CUDA reports an error; spans have the host's times from here on")
