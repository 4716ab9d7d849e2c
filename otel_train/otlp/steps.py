"""The table of steps as OTLP: a span with a scope and a service of its own carries some rows."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_train import schema
from otel_train.diagnose.accounting import Accounting
from otel_train.diagnose.notes import Notes
from otel_train.diagnose.progress import HEARTBEAT_S, RUNNING
from otel_train.diagnose.rows import PackedRows, Row, RowPacker, row_bytes
from otel_train.otlp import attributes
from otel_train.runtime.background import give_way
from otel_train.sensors import processes, software

BATCH_ROWS = 250
SHORTEST_BATCH_NS, LONGEST_BATCH_NS = 2 * 10**9, 20 * 10**9
"""Only batches carry notes, which wait this long: a tenth of the run's age, within these."""
_PROMPT_NS = 2 * 10**9


class Life(NamedTuple):
    """A rank's sign of life."""

    state: str
    now_ns: int
    """Unix time."""
    beats: bool = False
    """Whether it must write even when it has nothing new."""


class JournalRows:
    """Each frame carries the new rows, so that a kill loses none. Now and then one repeats them
    all as a batch, because the report reads a few large parts much faster than many small ones."""

    def __init__(self, accounting: Accounting, start_ns: int) -> None:
        self.new, self._batch = RowPacker(start_ns, brief=True), RowPacker(start_ns)
        self._accounting = accounting
        self._software: dict[str, str] = {}
        self._state, self._written_ns, self._mark = "", 0, processes.mark(os.getpid())
        self._born_ns = self._batched_until_ns = self._taken_until_ns = accounting.end_ns

    @property
    def notes(self) -> Notes:
        return self._batch.notes

    def add(self, row: Row) -> None:
        self.new.rows.append(row)
        self._batch.rows.append(row)

    def take(
        self, resource: Mapping[str, Any], life: Life, *, batch: bool
    ) -> tuple[ExportTraceServiceRequest | None, bool]:
        """Return what is new, if anything is, and whether a later batch will repeat it."""
        changed = life.state != self._state
        beat = life.beats and life.now_ns - self._written_ns >= HEARTBEAT_S * 1e9
        accounting, batch = self._accounting, batch or len(self._batch.rows) >= BATCH_ROWS
        patience_ns = (accounting.end_ns - self._born_ns) // 10
        patience_ns = min(max(patience_ns, SHORTEST_BATCH_NS), LONGEST_BATCH_NS)
        batch |= self.notes.steps > 0 and accounting.end_ns - self._batched_until_ns >= patience_ns
        if batch:
            self._batched_until_ns = accounting.end_ns
        moved = self.new.rows or self._taken_until_ns != accounting.end_ns
        if not (batch or moved or changed or beat):
            return None, True
        self._taken_until_ns, rows = accounting.end_ns, accounting.pack(self.new)
        if batch and resource.get(schema.LOCAL_RANK) == 0:
            # Not in every frame, of which they would be a good part.
            self._software = self._software or software.describe()
            resource = {**self._software, **resource}
        give_way()
        request = encode(accounting.pack(self._batch) if batch else rows, resource)
        # Most frames of a run say none of this: it runs, and wrote them as its last step ended.
        sign: dict[str, Any] = {}
        if batch or changed or life.state != RUNNING or life.now_ns - rows.end_ns > _PROMPT_NS:
            sign = {schema.STEPS_STATE: life.state, schema.STEPS_WRITTEN: life.now_ns}
        if batch or changed:
            sign[schema.STEPS_PROCESS] = self._mark
        attributes.fill(request.resource_spans[0].scope_spans[0].spans[0].attributes, sign)
        self._state, self._written_ns = life.state, life.now_ns
        return request, not batch


def encode(rows: PackedRows, resource: Mapping[str, Any]) -> ExportTraceServiceRequest:
    request = ExportTraceServiceRequest()
    group = request.resource_spans.add()
    service = f"{resource[schema.SERVICE_NAME]}{schema.STEPS_SERVICE}"
    attributes.fill(group.resource.attributes, {**resource, schema.SERVICE_NAME: service})
    scope = group.scope_spans.add()
    scope.scope.name = schema.STEPS_SCOPE
    words = f"{resource[schema.LAUNCH_ID]}/{resource[schema.RANK]}/{rows.first_row}/{rows.end_ns}"
    trace_id = hashlib.blake2b(words.encode(), digest_size=16).digest()
    span = scope.spans.add(name=schema.STEPS_SCOPE, trace_id=trace_id, span_id=trace_id[:8])
    span.start_time_unix_nano, span.end_time_unix_nano = rows.start_ns, rows.end_ns
    span.attributes.add(key=schema.RANK).value.int_value = resource[schema.RANK]
    span.attributes.add(key=schema.STEPS_COLUMNS).value.string_value = rows.columns
    span.attributes.add(key=schema.STEPS_FIRST_ROW).value.int_value = rows.first_row
    span.attributes.add(key=schema.STEPS_DATA).value.bytes_value = rows.data
    if rows.notes:
        span.attributes.add(key=schema.STEPS_NOTES).value.string_value = rows.notes
    return request


def decode(span: Span) -> PackedRows | None:
    """Return None if the span was changed on its way, and no longer holds whole rows."""
    values = {attribute.key: attribute.value for attribute in span.attributes}
    try:
        columns = values[schema.STEPS_COLUMNS].string_value
        data = values[schema.STEPS_DATA].bytes_value
        first_row = values[schema.STEPS_FIRST_ROW].int_value
    except KeyError:
        return None
    start_ns, end_ns = span.start_time_unix_nano, span.end_time_unix_nano
    if not data or len(data) % row_bytes(columns) or not 0 < start_ns <= end_ns:
        return None
    notes = values[schema.STEPS_NOTES].string_value if schema.STEPS_NOTES in values else ""
    return PackedRows(columns, first_row, start_ns, end_ns, data, notes)


def sign_of_life(span: Span) -> tuple[Life, str | None]:
    """Return it, and the mark of the rank's process if the span has that."""
    values = {attribute.key: attribute.value for attribute in span.attributes}
    mark = values[schema.STEPS_PROCESS].string_value if schema.STEPS_PROCESS in values else None
    if schema.STEPS_STATE in values and schema.STEPS_WRITTEN in values:
        state, written = values[schema.STEPS_STATE], values[schema.STEPS_WRITTEN]
        return Life(state.string_value, written.int_value), mark
    return Life(RUNNING, span.end_time_unix_nano), mark
