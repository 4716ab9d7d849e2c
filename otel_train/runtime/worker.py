"""Reads the queue of ended records. Each goes to the meter, and then into a request."""

import math
from collections import deque
from collections.abc import Callable

from otel_train.base import schema
from otel_train.base.background import Background, Deadline, yield_gil
from otel_train.base.guard import contain, contained
from otel_train.export.metrics.meter import Meter
from otel_train.export.otlp.destinations import Destinations
from otel_train.export.otlp.encoder import Encoder
from otel_train.export.otlp.sdk import UserSpans
from otel_train.export.otlp.trace_ids import EarlyIds
from otel_train.export.resource import Resource
from otel_train.record.boundary import Boundary
from otel_train.record.calls import CallCounts
from otel_train.record.readiness import awaits_device, may_get_logs, use_device_times
from otel_train.record.recorder import RecordQueue
from otel_train.record.records import Iteration, Record, TraceWindow, now_ns
from otel_train.store.otlp.steps import Heartbeat

PERIOD_S = 1.0
WAIT_S = 30.0
FRAME_BYTES = 512 << 10
FRAME_ROWS = 5000

_FAR_BEHIND = 20_000
_ROW_NS = 3 * 10**9
"""Without a flush, the last span of a loop waits this long for the row of its last window."""


class Worker:
    """Makes a pass over the queue once a second, and whenever a flush asks for one."""

    def __init__(
        self,
        queue: RecordQueue,
        meter: Meter,
        destinations: Destinations,
        resource: Resource,
        heartbeat: Callable[[], Heartbeat],
        on_tick: Callable[[], None],
    ) -> None:
        """`on_tick` runs after each pass over the queue."""
        self.encoder: Encoder | None = None
        """This is set once the ids are settled. Until then the records stay in the queue."""
        self.user_spans = UserSpans()
        self.calls = CallCounts()
        self.early_ids: EarlyIds | None = None
        self.urgent: deque[Record] = deque()
        """Records that must not wait behind the queued ones, which may wait for a stuck GPU."""
        self._queue = queue
        self._meter = meter
        self._destinations = destinations
        self._resource = resource
        self._heartbeat, self._on_tick = heartbeat, on_tick
        self._requests: deque[Callable[[], None]] = deque()
        self._last_roots: deque[Record] = deque()
        self._job = Background("worker", self._work, PERIOD_S)

    def catch_up(self, then: Callable[[], None] = lambda: None, timeout_s: float = WAIT_S) -> bool:
        """Read the queue as far as the GPU has come, then call `then` in our thread."""
        self._requests.append(then)
        return self._job.run(Deadline(timeout_s))

    def wake(self) -> None:
        self._job.wake()

    def flush(self, timeout_s: float = WAIT_S) -> bool:
        """Hand all that has ended to the destinations."""
        return self.catch_up(self._add_last_roots, timeout_s)

    def close(self) -> None:
        self.flush()
        self._job.stop()

    def _work(self) -> None:
        requests = [self._requests.popleft() for _ in range(len(self._requests))]
        if (encoder := self.encoder) is not None:
            self._meter.observations.receive_worker_samples()
            self._read(encoder, patient=not requests)
            while self.urgent:
                self._meter.add(record := self.urgent.popleft())
                encoder.add(record)
            yield_gil()
            self._meter.fold()
            for spans in self.user_spans.encoded(self._resource.current):
                if self.early_ids is not None:
                    self.early_ids.correct(spans, encoder.ids)
                encoder.add_users(spans)
                self._write_if_full(encoder)
                yield_gil()
            self._add_last_roots(now_ns() - _ROW_NS)
            for request in requests:
                with contained("the worker"):
                    request()
            self._write(encoder)
        self._on_tick()

    def _read(self, encoder: Encoder, *, patient: bool) -> None:
        records, meter = self._queue.records, self._meter
        started_ns = now_ns()
        for count in range(len(records)):
            if not records:
                return  # Those after a boundary have gone to a new run.
            record = records[0]
            plain = type(record) is Record
            if not plain and type(record) is Boundary:
                if record.keeps_back(records):
                    return
                records.popleft()
                continue
            if record.end_mark is not None or record.awaited or not plain:
                if patient and may_get_logs(record, started_ns):
                    break
                if record.end_mark is not None or record.awaited:
                    if awaits_device(record, records):
                        break
                    use_device_times(record)
            records.popleft()
            try:
                self.calls.add(record)
                meter.add(record)
                if not plain and meter.inspected is not None:
                    self._add_modules(encoder)
                if not plain and isinstance(record, TraceWindow) and record.last:
                    # It waits for the row of its last metrics window, which it carries.
                    self._last_roots.append(record)
                else:
                    encoder.add(record)
            except Exception as error:
                self._queue.dropped += not record.suppressed
                contain("the worker", error)
            if not plain and isinstance(record, Iteration):
                record.release()
            if count % 8 == 0 or (plain and record.attributes):
                self._write_if_full(encoder)
                if len(records) < _FAR_BEHIND:
                    yield_gil()

    def _add_modules(self, encoder: Encoder) -> None:
        step, self._meter.inspected = self._meter.inspected, None
        assert step is not None
        for record in step.spans(self._queue.ids, self._resource.attributes[schema.WORLD_SIZE]):
            encoder.add(record)

    def _add_last_roots(self, ended_by_ns: float = math.inf) -> None:
        roots = self._last_roots
        while self.encoder is not None and roots and roots[0].end_ns <= ended_by_ns:
            self.encoder.add(roots.popleft())

    def _write_if_full(self, encoder: Encoder) -> None:
        if encoder.size >= FRAME_BYTES or self._meter.journal_rows.new_rows >= FRAME_ROWS:
            self._meter.fold()
            self._write(encoder)

    def _write(self, encoder: Encoder) -> None:
        dropped = self._queue.dropped + self.user_spans.dropped
        steps = self._meter.journal_rows, self._heartbeat()
        self._destinations.put(encoder, self._resource.current(), dropped, steps)
