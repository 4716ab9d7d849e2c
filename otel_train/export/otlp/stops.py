"""Adds to a dead rank's journal that SIGTERM stopped it, which only its parent process knows."""

import secrets
import sys
import time
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, Span, Status

from otel_train.base import schema
from otel_train.diagnose.failures.progress import RUNNING
from otel_train.store.journal import segments
from otel_train.store.journal.frames import Frame
from otel_train.store.otlp import attributes, steps


def append_sigterm(journal: Path) -> None:
    """Write a `failure` span, unless the rank had left its training loop or has no journal."""
    last_frame, last_rows = None, None
    for last_frame in segments.read(journal, lambda note: None, sys.maxsize, heads=True):
        for group in last_frame.request().resource_spans:
            if any(scope.scope.name == schema.STEPS_SCOPE for scope in group.scope_spans):
                last_rows = group
    if last_frame is None or last_rows is None:
        return
    if steps.heartbeat_of(last_rows.scope_spans[0].spans[-1])[0].state == RUNNING:
        writer = segments.Journal(journal, sys.maxsize)
        writer.append(Frame.of(_failure(last_rows), last_frame.end, last_frame.dropped))
        writer.close()


def _failure(rows: ResourceSpans) -> ExportTraceServiceRequest:
    resource = attributes.as_dict(rows.resource.attributes)
    resource[schema.SERVICE_NAME] = resource[schema.SERVICE_NAME].removesuffix(schema.STEPS_SERVICE)
    request = ExportTraceServiceRequest()
    group = request.resource_spans.add()
    attributes.fill(group.resource.attributes, resource)
    scope = group.scope_spans.add()
    scope.scope.name = schema.SCOPE
    span = scope.spans.add(name=schema.FAILURE, kind=Span.SPAN_KIND_INTERNAL)
    span.trace_id, span.span_id = secrets.token_bytes(16), secrets.token_bytes(8)
    span.start_time_unix_nano = span.end_time_unix_nano = time.time_ns()
    span.status.code, span.status.message = Status.STATUS_CODE_ERROR, schema.SIGTERM
    attributes.fill(span.attributes, {schema.RANK: resource[schema.RANK], schema.INTERRUPTED: True})
    return request
