"""One thread's open spans. Everything here runs on the training thread, and only takes notes."""

import itertools
import secrets
import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from opentelemetry.trace import SpanContext

from otel_train.base import schema
from otel_train.base.guard import contained, pass_on_if_users, warn_once
from otel_train.base.phases import COMPUTING_PHASES
from otel_train.record import values
from otel_train.record.bridge import Bridge
from otel_train.record.records import Record, now_ns
from otel_train.sensors import cuda
from otel_train.sensors.cuda import Mark

R = TypeVar("R", bound=Record)
T = TypeVar("T")
Attributes = Mapping[str, Any] | None
Collection = tuple[list[Record], int, int, Mark | None]
"""The record that was open, if any, the start, the end, and the GPU's mark at the start."""

MAX_WAITING = 200_000
"""Records that may wait for the worker; further ones are dropped and counted."""

_MAX_COLLECTIONS = 1000
_BRIEF_NS = 10_000_000
"""A step can have hundreds of waits that return sooner, which are not worth a poll each."""
_COMPUTING = frozenset(COMPUTING_PHASES)


class RecordQueue:
    """Carries ended records from all threads to the worker."""

    def __init__(self) -> None:
        self.records: deque[Record] = deque()
        self.dropped = 0
        # Counting up from a random start keeps ids apart, whatever is seeded, and compresses well.
        self.ids = itertools.count(secrets.randbits(63) + 1)

    def put(self, record: Record) -> None:
        if len(self.records) < MAX_WAITING:
            self.records.append(record)
        elif not record.suppressed:
            self.dropped += 1


class Recorder:
    """A stack of open records. `LoopState` builds loops and iterations from them."""

    def __init__(
        self,
        tape: RecordQueue,
        context_of: Callable[[Record], SpanContext | None],
        *,
        nvtx: bool,
    ) -> None:
        self.queue = tape
        self.thread = threading.current_thread()
        self.stack: list[Record] = []
        self.publish: Callable[[Record], None] = tape.put
        self.held: list[Record] = []
        self.pending_checkpoint: deque[Record] = deque()
        """A checkpoint that may get another file. It has ended when anything else happens."""
        self.collections: deque[Collection] = deque(maxlen=_MAX_COLLECTIONS)
        """Long garbage collections. They get their records when the next one starts or ends."""
        self.moved_ns = now_ns()
        """When a record last ended, for the watchdog."""
        self.timeline: cuda.DeviceTimeline | None = None
        self.at_once: list[Mark] | None = None
        """A list while no code of the user's can run, and so none can launch work: the spans
        that start and end meanwhile share one mark, which it then holds."""
        self._ids = tape.ids
        self._context_of = context_of
        self._bridge: Bridge | None = None
        self._timing: cuda.DeviceTimeline | None = None
        self._failed: cuda.DeviceTimeline | None = None
        """The timeline that last met a CUDA error."""
        self._nvtx = nvtx
        self._ranges: dict[int, int] = {}
        self._on_device = nvtx
        self._awaited: list[Mark] = []

    def open(self, record: R, attributes: Attributes = None) -> R:
        """Start `record` inside the innermost open one."""
        stack = self.stack
        if self.collections:
            self._add_collections()
        if self.pending_checkpoint:
            self.end_pending_checkpoint()
        if stack:
            parent = stack[-1]
            record.parent = self.innermost(schema.TRAINING_LOOP) if parent.detached else parent
        else:
            self._bridge = Bridge(self._context)
        record.id = next(self._ids)
        if attributes:
            self.describe(record, attributes)
        stack.append(record)
        if self._on_device:
            self._start_on_device(record)
        record.start_ns = now_ns()
        return record

    def pause(self, record: Record) -> None:
        """End `record` now, but do not publish it. Records above it stay open."""
        self.moved_ns = record.end_ns = now_ns()
        if self.collections:
            self._add_collections()
        if self.pending_checkpoint:
            self.end_pending_checkpoint()
        if self._on_device:
            self._end_on_device(record)
        stack = self.stack
        if stack[-1] is record:
            stack.pop()
        else:
            stack.remove(record)
        if not stack and self._bridge is not None:
            self._bridge.close()

    def take_pending_checkpoint(self) -> Record | None:
        """Any thread may call this, and the next."""
        try:
            return self.pending_checkpoint.pop()
        except IndexError:
            return None

    def end_pending_checkpoint(self) -> None:
        if (record := self.take_pending_checkpoint()) is not None:
            self.publish(record)

    @property
    def holds(self) -> bool:
        return self.publish == self.held.append

    def hold(self) -> None:
        """Keep back what is published from now on, until `release`."""
        self.publish = self.held.append

    def release(self) -> None:
        self.publish = put = self.queue.put
        for record in self.held:
            put(record)
        self.held.clear()

    def disconnect(self) -> RecordQueue:
        """Pass nothing on any more, and return the tape that we were writing to."""
        self.end_pending_checkpoint()
        tape, self.queue = self.queue, RecordQueue()
        self.publish = self.queue.put
        if self._bridge is not None:
            self._bridge.close()
        return tape

    def resume(self, record: Record) -> None:
        """Open a paused record again, as if it had never ended."""
        if not self.stack:
            self._bridge = Bridge(self._context)
        self.stack.append(record)
        if self._nvtx:
            self._start_range(record)

    def adopt(self, record: R, parent: Record | None, start: Record | None = None) -> R:
        """Give `record` its id and place without opening it. It starts with `start`, or now."""
        record.id = next(self._ids)
        record.parent = parent
        record.start_ns = start.start_ns if start else now_ns()
        record.start_mark = start.start_mark if start else None
        return record

    def innermost(self, name: str) -> Record | None:
        for record in reversed(self.stack):
            if record.name == name and not record.suppressed:
                return record
        return None

    def describe(self, record: Record, attributes: Mapping[str, Any]) -> None:
        copied = self.copy(record, attributes, values.MAX_ATTRIBUTE_ITEMS)
        record.attributes = {**record.attributes, **copied} if record.attributes else copied

    def copy(self, record: Record, given: Mapping[str, Any], max_items: int) -> dict[str, Any]:
        """Return the user's values as plain ones; `record` waits for those still on the device."""
        copied = values.plain(given, max_items, self._fetch)
        if self._awaited:
            record.awaited = (self._awaited[-1],)
            self._awaited.clear()
        return copied

    def read(self, record: Record, number: Any) -> Any:
        """Return a tensor's one number, or a mark of it, for which `record` waits; else None."""
        value = values.copy_tensor(number, 1, self._fetch)
        if self._awaited:
            record.awaited = (self._awaited.pop(),)
        return value

    def read_soon(self, number: Any) -> Any:
        """Return the same as `read`, but let no record wait for it."""
        value = values.copy_tensor(number, 1, self._fetch)
        self._awaited.clear()
        return value

    def use_device(self, *, timed: bool) -> cuda.DeviceTimeline | None:
        """Start following the GPU, if this process has begun to use one."""
        if self.timeline is None and (index := self._usable_device()) is not None:
            self.timeline = cuda.DeviceTimeline(index)
        if timed and self.timeline is not None:
            self._timing, self._on_device = self.timeline, True
        return self.timeline

    @property
    def times_device(self) -> bool:
        return self._timing is not None

    def poll_device(self) -> int:
        """Learn how far the device has come, and return by how many marks it is behind."""
        try:
            if self.timeline is not None:
                self.timeline.poll()
        except RuntimeError as error:
            self._lose_device(error)
        return self.timeline.behind if self.timeline else 0

    def release_device(self) -> None:
        """Stop following the GPU. What it has not been seen to finish keeps the host's times."""
        timeline, self.timeline, self._timing = self.timeline, None, None
        if timeline is not None:
            timeline.close()

    def mark(self, *, computes: bool = False) -> Mark | None:
        if self.at_once and not computes:
            return self.at_once[0]
        try:
            mark = self._timing.mark(computes=computes) if self._timing else None
        except RuntimeError as error:
            self._lose_device(error)
            return None
        if mark is not None and self.at_once is not None:
            self.at_once[:] = [mark]
        return mark

    def with_one_mark(self, event: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call an event of the machine that ends and starts several spans."""
        self.at_once = []
        try:
            return event(*args, **kwargs)
        finally:
            self.at_once = None

    def replace(self, ended: Record, following: Record) -> None:
        """Put `following` in the place of an open record. One NVTX range covers both."""
        self.stack[self.stack.index(ended)] = following
        if ended.id in self._ranges:
            self._ranges[following.id] = self._ranges.pop(ended.id)

    def _add_collections(self) -> None:
        """On a GPU each lasts as long as the device stood still for it: without a mark, no time."""
        while self.collections:
            innermost, start_ns, end_ns, mark = self.collections.popleft()
            if innermost and 0 < innermost[0].start_ns <= start_ns:
                record = self.adopt(Record(), innermost[0])
                record.name, record.start_ns, record.end_ns = schema.GC, start_ns, end_ns
                if mark is not None:
                    record.start_mark, record.end_mark = mark, Mark()
                    record.end_mark.time_ns = end_ns
                elif self.timeline is not None:
                    record.start_mark = record.end_mark = self.timeline.last
                self.publish(record)

    def _context(self) -> SpanContext | None:
        with contained("the link to the user's spans"):
            for record in self.stack[-1:]:
                return self._context_of(record)
        return None

    def _fetch(self, tensor: Any) -> Mark | None:
        timeline, mark = self.use_device(timed=False), None
        try:
            mark = timeline.fetch(tensor) if timeline else None
        except RuntimeError as error:
            self._lose_device(error)
        if self.timeline is None and self._failed is not None:
            # No value will come, and the tensor is not at fault.
            return Mark()
        if mark is not None and mark.time_ns is None:
            self._awaited.append(mark)
        return mark

    def _usable_device(self) -> int | None:
        return cuda.device_in_use() if self._failed is None or self._failed.works() else None

    def _start_on_device(self, record: Record) -> None:
        if self._nvtx:
            self._start_range(record)
        record.start_mark = self.mark(computes=record.name in _COMPUTING)

    def _end_on_device(self, record: Record) -> None:
        polled, record.end_mark = bool(self.at_once), self.mark()
        if record.id in self._ranges:
            cuda.driver().nvtx.range_end(self._ranges.pop(record.id))
        # The autograd engine's threads also end records, and must not ask about events.
        brief = record.name is schema.COLLECTIVE and record.end_ns - record.start_ns < _BRIEF_NS
        if not (brief or polled) and threading.current_thread() is self.thread:
            self.poll_device()

    def _start_range(self, record: Record) -> None:
        # Not push and pop, because ranges of ours can end out of order, or in another thread.
        try:
            self._ranges[record.id] = cuda.driver().nvtx.range_start(record.name)
        except (AttributeError, RuntimeError) as error:
            pass_on_if_users(error)
            self._nvtx = False
            warn_once("nvtx", "nvtx=True needs a build of torch with CUDA; no ranges are emitted")

    def _lose_device(self, error: Exception) -> None:
        pass_on_if_users(error)
        # A CUDA error is sticky: the user's next call raises it too, and their spans must survive.
        if self.timeline is not None:
            self.timeline.abandon()
            self._failed = self.timeline
        self.timeline = self._timing = None
        warn_once("cuda", "CUDA reports an error; spans have the host's times from here on")
