"""The thread that reads the tape: each ended record goes to the meter, then into a request."""

import math
from collections import deque
from collections.abc import Callable

from otel_train.base.background import Background, Deadline, yield_gil
from otel_train.base.guard import contain, contained
from otel_train.export.metrics.meter import Meter
from otel_train.export.otlp.destinations import Destinations
from otel_train.export.otlp.encoder import Encoder
from otel_train.export.otlp.sdk import UserSpans
from otel_train.export.otlp.trace_ids import EarlyIds
from otel_train.export.resource import Resource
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
    def __init__(
        self,
        tape: RecordQueue,
        meter: Meter,
        destinations: Destinations,
        resource: Resource,
        life: Callable[[], Heartbeat],
        on_tick: Callable[[], None],
    ) -> None:
        """`on_tick` runs after each pass over the tape."""
        self.encoder: Encoder | None = None
        """Set once the ids are settled. Until then the records stay on the tape."""
        self.user_spans = UserSpans()
        self.early_ids: EarlyIds | None = None
        self.urgent: deque[Record] = deque()
        """Records that must not wait behind those on the tape, which may wait for a stuck GPU."""
        self._tape = tape
        self._meter = meter
        self._destinations = destinations
        self._resource = resource
        self._life, self._on_tick = life, on_tick
        self._requests: deque[Callable[[], None]] = deque()
        self._last_roots: deque[Record] = deque()
        self._thread = Background("worker", self._work, PERIOD_S)

    def catch_up(self, then: Callable[[], None] = lambda: None, timeout_s: float = WAIT_S) -> bool:
        """Read the tape as far as the GPU has come, then call `then` in our thread."""
        self._requests.append(then)
        return self._thread.run(Deadline(timeout_s))

    def flush(self, timeout_s: float = WAIT_S) -> bool:
        """Hand all that has ended to the destinations."""
        return self.catch_up(self._add_last_roots, timeout_s)

    def close(self) -> None:
        self.flush()
        self._thread.stop()

    def _work(self) -> None:
        requests = [self._requests.popleft() for _ in range(len(self._requests))]
        if (encoder := self.encoder) is not None:
            self._meter.observations.hear_workers()
            self._read(encoder, patient=not requests)
            while self.urgent:
                self._meter.add(record := self.urgent.popleft())
                encoder.add(record)
            yield_gil()
            self._meter.fold()
            for spans in self.user_spans.encoded(self._resource.current):
                if self.early_ids is not None:
                    self.early_ids.correct(spans, encoder.ids)
                encoder.add_foreign(spans)
                self._write(encoder, if_full=True)
                yield_gil()
            yield_gil()
            self._add_last_roots(now_ns() - _ROW_NS)
            for request in requests:
                with contained("the worker"):
                    request()
            self._write(encoder)
        self._on_tick()

    def _read(self, encoder: Encoder, *, patient: bool) -> None:
        records, meter = self._tape.records, self._meter
        started_ns = now_ns()
        for count in range(len(records)):
            record = records[0]
            plain = type(record) is Record
            if record.end_mark is not None or record.awaited or not plain:
                if patient and may_get_logs(record, started_ns):
                    break
                if record.end_mark is not None or record.awaited:
                    if awaits_device(record, records):
                        break
                    use_device_times(record)
            records.popleft()
            try:
                meter.add(record)
                if not plain and isinstance(record, TraceWindow) and record.last:
                    # It waits for the row of its last metrics window, which it carries.
                    self._last_roots.append(record)
                else:
                    encoder.add(record)
            except Exception as error:
                self._tape.dropped += not record.suppressed
                contain("the worker", error)
            if not plain and isinstance(record, Iteration):
                record.release()
            if count % 8 == 0 or record.attributes:
                self._write(encoder, if_full=True)
                if len(records) < _FAR_BEHIND:
                    yield_gil()

    def _add_last_roots(self, ended_by_ns: float = math.inf) -> None:
        roots = self._last_roots
        while self.encoder is not None and roots and roots[0].end_ns <= ended_by_ns:
            self.encoder.add(roots.popleft())

    def _write(self, encoder: Encoder, *, if_full: bool = False) -> None:
        rows = self._meter.journal_rows
        if not if_full or encoder.size >= FRAME_BYTES or len(rows.new.rows) >= FRAME_ROWS:
            dropped = self._tape.dropped + self.user_spans.dropped
            self._destinations.put(encoder, self._resource.current(), dropped, (rows, self._life()))
