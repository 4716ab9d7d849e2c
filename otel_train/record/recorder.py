"""The span stack of one thread. It takes timestamps, and knows nothing of loops."""

import itertools
import secrets
import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from opentelemetry.context import get_current
from opentelemetry.trace import SpanContext

from otel_train.base import schema
from otel_train.base.guard import contained
from otel_train.base.phases import COMPUTING_PHASES, OPAQUE_PHASES
from otel_train.record import values
from otel_train.record.bridge import Bridges
from otel_train.record.clock import GpuClock
from otel_train.record.nvtx import NvtxRanges
from otel_train.record.records import Record, now_ns
from otel_train.sensors.cuda import Mark

R = TypeVar("R", bound=Record)
Attributes = Mapping[str, Any] | None
Collection = tuple[list[Record], int, int, Mark | None]
"""The record that was open, if any, the start, the end, and the GPU's mark at the start."""

MAX_WAITING = 200_000
"""This many records may wait for the worker. Further ones are dropped and counted."""
OPAQUE = frozenset({*OPAQUE_PHASES, schema.OPTIMIZER_INIT})
"""What torch does inside these spans is part of them. So a transform is not a forward."""

_MAX_COLLECTIONS = 1000


class RecordQueue:
    """The queue carries ended records from all threads to the worker."""

    def __init__(self) -> None:
        self.context_of: Callable[[Record], SpanContext | None] = lambda record: None
        """Returns the ids that a record will have in this queue's run."""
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
    """The recorder keeps one thread's open records, and passes ended ones on to the queue.

    open ---close---> held, while an iteration is undecided ---release---> queued
     |  ^              ^
     |  resume         publish
     v  |              |
    closed with `publish=False`
    """

    def __init__(self, queue: RecordQueue, *, nvtx: bool) -> None:
        self.queue = queue
        self.thread = threading.current_thread()
        self.clock = GpuClock()
        self.stack: list[Record] = []
        self.inside: str | None = None
        """The name of the outermost open phase that is opaque."""
        self.publish: Callable[[Record], None] = queue.put
        self.held: list[Record] = []
        self.pending_checkpoint: deque[Record] = deque()
        """A checkpoint that may get another file. It has ended when anything else happens."""
        self.collections: deque[Collection] = deque(maxlen=_MAX_COLLECTIONS)
        """Long garbage collections. They get their records when the next record starts or ends."""
        self.moved_ns = now_ns()
        """When a record last ended, for the watchdog."""
        self.busy_ns = 0
        """The last sign of progress inside a phase: a call of the model in a rollout, or a fetch
        inside another, as when a resumed run skips batches."""
        self._opaque: Record | None = None
        self._ids = queue.ids
        self._bridges = Bridges(self._context)
        self._ranges = NvtxRanges() if nvtx else None

    def open(self, record: R, name: str, attributes: Attributes = None, auto: bool = False) -> R:
        """Start `record` inside the innermost open one."""
        stack = self.stack
        if self.collections or self.pending_checkpoint:
            self._publish_earlier()
        if stack:
            parent = stack[-1]
            record.parent = self.innermost(schema.TRAINING_LOOP) if parent.detached else parent
            if get_current() is not self._bridges.context:
                self._bridges.cover(record)
        else:
            self._bridges.begin()
        if not stack or name == schema.TRAINING_LOOP:
            record.callers = self._bridges.callers
        record.name, record.auto, record.id = name, auto, next(self._ids)
        if attributes:
            self.describe(record, attributes)
        stack.append(record)
        if self._opaque is None and name in OPAQUE and not record.suppressed:
            self._opaque, self.inside = record, name
        if self._ranges is not None:
            self._ranges.start(record)
        if self.clock.times_spans:
            record.start_mark = self.clock.mark(computes=name in COMPUTING_PHASES)
        record.start_ns = now_ns()
        return record

    def close(self, record: Record, publish: bool = True) -> None:
        """End `record` now. The records above it stay open."""
        self.moved_ns = record.end_ns = now_ns()
        if self.collections or self.pending_checkpoint:
            self._publish_earlier()
        if self.clock.times_spans:
            self.clock.mark_end(record)
        if self._ranges is not None:
            self._ranges.end(record)
        stack = self.stack
        if stack[-1] is not record:
            stack.remove(record)
            self.find_opaque()
        elif stack.pop() is self._opaque:
            self._opaque = self.inside = None
        if not stack:
            self._bridges.end()
        elif self._bridges.inner and (bridge := self._bridges.inner.pop(record, None)):
            bridge.close()
        if publish and not record.suppressed:
            self.publish(record)

    def resume(self, record: Record) -> None:
        """Open a record that was not published again, as if it had never ended."""
        if not self.stack:
            self._bridges.begin()
        elif get_current() is not self._bridges.context:
            self._bridges.cover(record)
        self.stack.append(record)
        record.end_mark = None
        if self._opaque is None:
            self.find_opaque()
        if self._ranges is not None:
            self._ranges.start(record)

    def replace(self, ended: Record, following: Record) -> None:
        """Put `following` in the place of an open record. One NVTX range covers both."""
        self.stack[self.stack.index(ended)] = following
        if self._ranges is not None:
            self._ranges.pass_on(ended, following)

    def adopt(self, record: R, parent: Record | None, start: Record | None = None) -> R:
        """Give `record` its id and place without opening it. It starts with `start`, or now."""
        record.id = next(self._ids)
        record.parent = parent
        if parent is None:
            record.callers = self._bridges.callers
        record.start_ns = start.start_ns if start else now_ns()
        record.start_mark = start.start_mark if start else None
        return record

    def innermost(self, name: str) -> Record | None:
        for record in reversed(self.stack):
            if record.name == name and not record.suppressed:
                return record
        return None

    def find_opaque(self) -> None:
        """Bring `inside` up to date, after an open record was renamed or suppressed."""
        for record in self.stack:
            if record.name in OPAQUE and not record.suppressed:
                self._opaque, self.inside = record, record.name
                return
        self._opaque = self.inside = None

    def describe(self, record: Record, attributes: Mapping[str, Any]) -> None:
        copied = self.clock.copy_values(record, attributes, values.MAX_ATTRIBUTE_ITEMS)
        record.attributes = {**record.attributes, **copied} if record.attributes else copied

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

    def take_pending_checkpoint(self) -> Record | None:
        """Remove and return the pending checkpoint. Any thread may call this."""
        try:
            return self.pending_checkpoint.pop()
        except IndexError:
            return None

    def end_pending_checkpoint(self) -> None:
        if (record := self.take_pending_checkpoint()) is not None:
            self.publish(record)

    def connect(self, queue: RecordQueue) -> None:
        """Pass the records on to another run's queue from now on."""
        self.queue, self._ids = queue, queue.ids
        if not self.holds:
            self.publish = queue.put

    def disconnect(self) -> RecordQueue:
        """Pass nothing on any more, and return the queue that the records went to."""
        self.end_pending_checkpoint()
        queue, self.queue = self.queue, RecordQueue()
        self.publish = self.queue.put
        self._bridges.end()
        return queue

    def _publish_earlier(self) -> None:
        """Publish the garbage collections and the checkpoint that ended before this move."""
        while self.collections:
            innermost, start_ns, end_ns, mark = self.collections.popleft()
            if innermost and 0 < innermost[0].start_ns <= start_ns:
                record = self.adopt(Record(), innermost[0])
                record.name, record.start_ns, record.end_ns = schema.GC, start_ns, end_ns
                self.clock.mark_collection(record, mark)
                self.publish(record)
        self.end_pending_checkpoint()

    def _context(self) -> SpanContext | None:
        with contained("the link to the user's spans"):
            for record in self.stack[-1:]:
                return self.queue.context_of(record)
        return None
