"""One journal, and what the report keeps of its rank. Its rows are handed on as they come."""

import io
import struct
import time
from collections.abc import Callable
from pathlib import Path

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans

from otel_train.diagnose.table import rows
from otel_train.diagnose.table.rows import PackedRows
from otel_train.store.journal.frames import Frame, Unpacker
from otel_train.store.journal.tail import Tail
from otel_train.store.otlp import steps
from otel_train.store.reader.collect import Collected, RankInput
from otel_train.store.reader.spool import SpooledRows

Key = tuple[float, float]
"""How often the steps have gone back, and the step."""
NO_KEY: Key = (-1.0, -1.0)
_KEY = struct.Struct("<dd")
_MOST_PREFIX_BYTES = 6
"""Before a request's first resource stand only a tag and a length."""


class PassingRows(SpooledRows):
    """Keeps only the first step, by which clocks are aligned. The others wait in `new`."""

    def __init__(self, first: PackedRows) -> None:
        self.new: list[tuple[str, bytes]] = []
        """The columns and the bytes of rows that have come for the first time."""
        self.reached = NO_KEY
        """That of its last row."""
        self._first_key, self._seen = NO_KEY, 0
        super().__init__(io.BytesIO(), first)

    @property
    def first_step(self) -> int:
        return int(self._first_key[1]) if self._first_key[1] >= 0 else 2**53

    def add(self, packed: PackedRows) -> None:
        size = rows.row_bytes(packed.columns)
        data = packed.data[max(0, self._seen - packed.first_row) * size : -size]
        if data:
            if not self._seen:
                super().add(packed._replace(data=data[:size] + packed.data[-size:]))
                self._first_key = _key(data, 0)
            self.new.append((packed.columns, data))
            self.reached = _key(data, len(data) - size)
            self._seen = packed.first_row + len(packed.data) // size - 1
        self.columns.add(packed.columns)
        if (packed.end_ns, packed.first_row) >= (self.latest.end_ns, self.latest.first_row):
            self.latest = packed


def _key(data: bytes, offset: int) -> Key:
    rewinds, step = _KEY.unpack_from(data, offset)
    if 0 <= rewinds <= 2**53 and 0 <= step <= 2**53:
        return rewinds, step
    # As `rows.unpack` bounds them. In this order, NaN becomes the lower bound.
    return min(max(-1.0, rewinds), 2.0**53), min(max(-1.0, step), 2.0**53)


class FollowedRank(Collected):
    """Times are those of `time.monotonic`."""

    input: RankInput
    rows: PassingRows
    """These two are there once `launch_id` is."""

    def __init__(self, folder: Path, unpacker: Unpacker, note: Callable[[str], None]) -> None:
        super().__init__(io.BytesIO())
        self.tail = Tail(folder, unpacker, note)
        self.launch_id: str | None = None
        self.looked_s = 0.0
        self.heard_s: float | None = None
        """When it was last seen to write. What was there at the first look does not count."""
        self._caught_up = False
        self._resource = b""
        """As it stood in the last head that was parsed in full."""
        self._note = note

    def read(self) -> bool:
        """Read up to the end of a batch, and say whether there was anything."""
        self.looked_s = time.monotonic()
        frames = self.tail.read()
        for frame in frames:
            try:
                if not self._add_rows(frame, last=frame is frames[-1]):
                    self._add_request(frame)
            except DecodeError:
                self._note(f"{self.tail.folder.name} has a frame that is not OTLP.")
        if frames and self._caught_up:
            self.heard_s = self.looked_s
        self._caught_up |= self.launch_id is not None and not self.tail.behind
        return bool(frames)

    def _add_request(self, frame: Frame) -> None:
        self.add(request := ExportTraceServiceRequest.FromString(frame.payload))
        if frame.head and self.launch_id is not None and len(request.resource_spans) == 1:
            resource = request.resource_spans[0].resource
            self._resource = ResourceSpans(resource=resource).SerializeToString()

    def _add_rows(self, frame: Frame, *, last: bool) -> bool:
        """Take a frame that holds only new rows, as most do; or else return False. Most of its
        bytes repeat the resource, and parsing those would double the cost of following a job."""
        if not (frame.interim and frame.head and self._resource):
            return False
        start = frame.payload.find(self._resource, 0, len(self._resource) + _MOST_PREFIX_BYTES)
        if start < 0:
            return False
        scopes = ResourceSpans.FromString(frame.payload[start + len(self._resource) :]).scope_spans
        spans = list(scopes[0].spans) if len(scopes) == 1 else []
        if len(spans) != 1 or (packed := steps.decode(span := spans[0])) is None:
            return False
        self.rows.add(packed)
        if last:
            self.input.add_heartbeat(*steps.heartbeat_of(span))
            self.input.end_ns = max(self.input.end_ns, packed.end_ns)
        return True

    def keep_rows(self, target: RankInput, packed: PackedRows) -> None:
        if self.launch_id is None:
            self.launch_id = next(key[1] for key, each in self.ranks.items() if each is target)
            self.input, self.rows = target, PassingRows(packed)
            target.rows = self.rows
        elif target is self.input:
            self.rows.add(packed)
        target.add_notes(packed)
