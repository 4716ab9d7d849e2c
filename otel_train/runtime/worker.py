"""The thread that reads the tape: each ended record goes to the meter, then into a request."""

import os
import re
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import TYPE_CHECKING

from otel_train import schema
from otel_train.cluster.resource import Resource
from otel_train.metrics.meter import Meter
from otel_train.metrics.totals import Totals
from otel_train.otlp import sdk
from otel_train.otlp.destinations import Destinations
from otel_train.otlp.encoder import Encoder
from otel_train.record.recorder import Tape
from otel_train.record.records import Iteration, Record, TraceWindow, now_ns
from otel_train.runtime.background import Background, Deadline, give_way
from otel_train.runtime.guard import contain, contained

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

PERIOD_S = 1.0
FRAME_BYTES = 512 << 10
MAX_FOREIGN = 20_000

_LATE_LOG_NS = 400_000_000
"""How long an ended iteration waits for an `ot.log` that follows its block."""
_DEVICE_WAIT_NS = 120_000_000_000
_SLICE_NS = 300_000
"""The longest that we keep the GIL while the training thread may want it."""
_FAR_BEHIND = 20_000
_MAX_CHECKPOINT_FILES = 2000
_URL_SECRETS = re.compile(r"(?<=://)[^/:]*:[^/]*@|\?.*")


class Worker:
    def __init__(
        self,
        tape: Tape,
        meter: Meter,
        destinations: Destinations,
        resource: Resource,
        totals: Totals,
        on_tick: Callable[[], None],
    ) -> None:
        """`on_tick` runs after each pass over the tape."""
        self.encoder: Encoder | None = None
        """Set once the ids are settled. Until then the records stay on the tape."""
        self._tape = tape
        self._meter = meter
        self._destinations = destinations
        self._resource = resource
        self._totals = totals
        self._on_tick = on_tick
        self._foreign: deque[ReadableSpan] = deque()
        self._requests: deque[Callable[[], None]] = deque()
        self._last_roots: list[Record] = []
        self._thread = Background("worker", self._work, PERIOD_S)

    @property
    def has_foreign(self) -> bool:
        return bool(self._foreign)

    def add_foreign(self, span: "ReadableSpan") -> None:
        if len(self._foreign) < MAX_FOREIGN:
            self._foreign.append(span)
        else:
            self._tape.dropped += 1

    def catch_up(self, deadline: Deadline, then: Callable[[], None] | None = None) -> bool:
        """Read the whole tape without waiting for stragglers, then call `then` in our thread."""
        self._requests.append(then or (lambda: None))
        return self._thread.run(deadline)

    def flush(self, deadline: Deadline) -> bool:
        """Hand all that has ended to the destinations."""
        return self.catch_up(deadline, self._write_all)

    def close(self) -> None:
        self._thread.stop(Deadline(0))

    def _work(self) -> None:
        requests = [self._requests.popleft() for _ in range(len(self._requests))]
        if (encoder := self.encoder) is not None:
            self._read(encoder, patient=not requests)
            give_way()
            self._meter.fold()
            self._read_foreign(encoder)
            for request in requests:
                with contained("the worker"):
                    request()
            self._write(encoder)
        self._on_tick()

    def _read(self, encoder: Encoder, *, patient: bool) -> None:
        records, meter = self._tape.records, self._meter
        started_ns = sliced_ns = now_ns()
        for count in range(len(records)):
            record = records[0]
            plain = type(record) is Record
            if record.end_mark is not None or record.awaited or not plain:
                if patient and _waits(record, started_ns):
                    break
                _use_device_times(record)
            records.popleft()
            try:
                meter.add(record)
                if not plain and isinstance(record, TraceWindow) and record.last:
                    # It waits for the row of its last metrics window, which it carries.
                    self._last_roots.append(record)
                    continue
                if record.attributes and schema.CHECKPOINT_PATH in record.attributes:
                    self._measure_checkpoint(record, record.attributes)
                encoder.add(record)
            except Exception as error:
                self._tape.dropped += not record.void
                contain("the worker", error)
            if not plain or record.place is not None:
                record.release()
            if count % 8 == 0 or record.attributes:
                if encoder.size >= FRAME_BYTES:
                    self._write(encoder)
                if patient and now_ns() - sliced_ns > _SLICE_NS and len(records) < _FAR_BEHIND:
                    give_way()
                    sliced_ns = now_ns()

    def _read_foreign(self, encoder: Encoder) -> None:
        left = len(self._foreign)
        while left:
            spans = [self._foreign.popleft() for _ in range(min(left, 8))]
            left -= len(spans)
            try:
                encoder.add_foreign(sdk.encode(spans, self._resource.current()))
            except Exception as error:
                self._tape.dropped += len(spans)
                contain("encoding the user's spans", error)
            if encoder.size >= FRAME_BYTES:
                self._write(encoder)
            give_way()

    def _write_all(self) -> None:
        if (encoder := self.encoder) is not None:
            while self._last_roots:
                encoder.add(self._last_roots.pop(0))
            self._write(encoder)

    def _write(self, encoder: Encoder) -> None:
        if encoder.size or self._tape.dropped:
            self._destinations.put(encoder.take(self._resource.current()), self._tape.dropped)

    def _measure_checkpoint(self, record: Record, attributes: dict[str, object]) -> None:
        if "://" in (path := str(attributes[schema.CHECKPOINT_PATH])):
            attributes[schema.CHECKPOINT_PATH] = _URL_SECRETS.sub("", path)
        unwritten = attributes.get(schema.CHECKPOINT_MODE) == "async"
        if unwritten and record.name is schema.CHECKPOINT_SAVE:
            return
        size = attributes.get(schema.CHECKPOINT_BYTES)
        if size is None:
            size = attributes[schema.CHECKPOINT_BYTES] = _size(attributes[schema.CHECKPOINT_PATH])
        if isinstance(size, int) and record.name is not schema.CHECKPOINT_LOAD:
            self._totals.gauges[schema.METRIC_CHECKPOINT_SIZE] = size


def _waits(record: Record, now: int) -> bool:
    age_ns = now - record.end_ns
    if type(record) is Iteration and age_ns < _LATE_LOG_NS:
        return True
    mark = record.end_mark
    unreached = mark is not None and mark.time_ns is None
    return age_ns < _DEVICE_WAIT_NS and (
        unreached or any(each.time_ns is None for each in record.awaited)
    )


def _use_device_times(record: Record) -> None:
    start, end = record.start_mark, record.end_mark
    if end is not None and end.time_ns:
        record.host_ns = record.end_ns - record.start_ns
        # A span that began before the GPU was in use has no mark at its start.
        if start is not None and start.time_ns:
            record.start_ns = start.time_ns
        record.end_ns = max(record.start_ns, end.time_ns)


def _size(path: object) -> int | None:
    """The bytes in a local file or folder. Every rank asks, so a huge folder is not measured."""
    if not isinstance(path, str) or not os.path.exists(path):
        return None
    files = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    found = list(islice(files, _MAX_CHECKPOINT_FILES + 1)) if os.path.isdir(path) else [path]
    try:
        return sum(map(os.path.getsize, found)) if len(found) <= _MAX_CHECKPOINT_FILES else None
    except OSError:
        return None
