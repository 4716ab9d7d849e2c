"""The table of steps as OTLP: a span with a scope and a service of its own carries some rows."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_train.base import schema
from otel_train.diagnose.failures.progress import RUNNING
from otel_train.diagnose.table.rows import PackedRows, row_bytes
from otel_train.store.otlp import attributes


class Heartbeat(NamedTuple):
    """A rank's sign of life."""

    state: str
    now_ns: int
    """Unix time."""
    beats: bool = False
    """Whether it must write even when it has nothing new."""
    startup: str = ""
    """Until its first step: where it stands, as `StartNote` writes that."""


def encode(
    rows: PackedRows, resource: Mapping[str, Any], ordinal: int = 0
) -> ExportTraceServiceRequest:
    """Return a request with one span. `ordinal` counts the rank's earlier spans of this kind,
    which gives a heartbeat or a batch an id of its own even if it repeats the same rows."""
    request = ExportTraceServiceRequest()
    group = request.resource_spans.add()
    service = f"{resource[schema.SERVICE_NAME]}{schema.STEPS_SERVICE}"
    attributes.fill(group.resource.attributes, {**resource, schema.SERVICE_NAME: service})
    scope = group.scope_spans.add()
    scope.scope.name = schema.STEPS_SCOPE
    writer = f"{resource[schema.LAUNCH_ID]}/{resource[schema.RANK]}"
    words = f"{writer}/{ordinal}/{rows.first_row}/{rows.end_ns}"
    trace_id = hashlib.blake2b(words.encode(), digest_size=16).digest()
    span = scope.spans.add(name=schema.STEPS_SCOPE, trace_id=trace_id, span_id=trace_id[:8])
    span.start_time_unix_nano, span.end_time_unix_nano = rows.start_ns, rows.end_ns
    span.attributes.add(key=schema.RANK).value.int_value = resource[schema.RANK]
    span.attributes.add(key=schema.STEPS_COLUMNS).value.string_value = rows.columns
    span.attributes.add(key=schema.STEPS_FIRST_ROW).value.int_value = rows.first_row
    span.attributes.add(key=schema.STEPS_DATA).value.bytes_value = rows.data
    if rows.notes:
        span.attributes.add(key=schema.STEPS_NOTES).value.string_value = rows.notes
    if rows.inspections:
        span.attributes.add(key=schema.STEPS_INSPECTIONS).value.string_value = rows.inspections
    return request


def values_of(span: Span) -> dict[str, AnyValue]:
    """Return the attributes. Reading them is costly, so the two functions below can share them."""
    return {attribute.key: attribute.value for attribute in span.attributes}


def decode(span: Span, values: dict[str, AnyValue] | None = None) -> PackedRows | None:
    """Return None if the span was changed on its way, and no longer holds whole rows."""
    values = values or values_of(span)
    try:
        columns = values[schema.STEPS_COLUMNS].string_value
        data = values[schema.STEPS_DATA].bytes_value
        first_row = values[schema.STEPS_FIRST_ROW].int_value
    except KeyError:
        return None
    start_ns, end_ns = span.start_time_unix_nano, span.end_time_unix_nano
    if not data or len(data) % row_bytes(columns) or not 0 < start_ns <= end_ns:
        return None
    if not 0 <= first_row < 2**53:
        return None
    keys = schema.STEPS_NOTES, schema.STEPS_INSPECTIONS
    texts = [values[key].string_value if key in values else "" for key in keys]
    return PackedRows(columns, first_row, start_ns, end_ns, data, *texts)


def heartbeat_of(
    span: Span, values: dict[str, AnyValue] | None = None
) -> tuple[Heartbeat, str | None]:
    """Return the span's heartbeat, and the mark of the rank's process if the span has that."""
    values = values or values_of(span)
    mark = values[schema.STEPS_PROCESS].string_value if schema.STEPS_PROCESS in values else None
    if schema.STEPS_STATE in values and schema.STEPS_WRITTEN in values:
        state, written = values[schema.STEPS_STATE], values[schema.STEPS_WRITTEN]
        note = values[schema.STEPS_STARTUP].string_value if schema.STEPS_STARTUP in values else ""
        return Heartbeat(state.string_value, written.int_value, startup=note), mark
    return Heartbeat(RUNNING, span.end_time_unix_nano), mark
