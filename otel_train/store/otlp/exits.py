"""The end of a rank's process as OTLP: a `failure` span that the rank could not write itself."""

import hashlib
import signal

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, Span, Status

from otel_train.base import schema
from otel_train.base.text import storable
from otel_train.diagnose.failures.progress import SILENT_S
from otel_train.store.journal.last_words import LastWords
from otel_train.store.otlp import attributes, steps

_LONGEST_STACK = 32 << 10


def table_in(request: ExportTraceServiceRequest) -> ResourceSpans | None:
    """Return the part with the table of steps, which is the first if there is one."""
    for group in request.resource_spans[:1]:
        if any(
            each.scope.name == schema.STEPS_SCOPE and each.spans for each in group.scope_spans[:1]
        ):
            return group
    return None


def time_of(words: LastWords, table: ResourceSpans) -> int:
    """Return when they were written. A copy, or a disk with a wrong clock, does not tell that."""
    written_ns = steps.heartbeat_of(table.scope_spans[0].spans[-1])[0].now_ns
    later_s = words.changed_s - written_ns / 1e9
    return written_ns + (int(later_s * 1e9) if 0 < later_s < SILENT_S else 0)


def encode(
    table: ResourceSpans,
    status: int,
    time_ns: int,
    words: LastWords | None,
    *,
    by_launcher: bool = False,
) -> ExportTraceServiceRequest:
    """Return the span for the rank that wrote `table`. A negative `status` is a signal."""
    resource = attributes.as_dict(table.resource.attributes)
    service = str(resource.get(schema.SERVICE_NAME, "")).removesuffix(schema.STEPS_SERVICE)
    request = ExportTraceServiceRequest()
    group = request.resource_spans.add()
    attributes.fill(group.resource.attributes, resource | {schema.SERVICE_NAME: service})
    scope = group.scope_spans.add()
    scope.scope.name = schema.SCOPE
    ids = hashlib.blake2b(table.scope_spans[0].spans[-1].trace_id, digest_size=16).digest()
    span = scope.spans.add(name=schema.FAILURE, kind=Span.SPAN_KIND_INTERNAL)
    span.trace_id, span.span_id = ids, ids[:8]
    span.start_time_unix_nano = span.end_time_unix_nano = max(time_ns, 1)
    if status:
        span.status.code, span.status.message = Status.STATUS_CODE_ERROR, _name(status)
    values = {schema.RANK: resource.get(schema.RANK), schema.INTERRUPTED: True}
    values[schema.EXIT_STATUS] = status
    if by_launcher:
        values[schema.EXIT_BY_LAUNCHER] = True
    if words is not None and words.native_thread:
        values[schema.EXIT_NATIVE_THREAD] = True
    attributes.fill(span.attributes, values)
    if words is not None and words.stack:
        stack = span.attributes.add(key=schema.FAILURE_STACK).value
        stack.string_value = storable(words.stack, _LONGEST_STACK)
    return request


def _name(status: int) -> str:
    if status > 0:
        return f"exit status {status}"
    return next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
