"""Gives each record its trace id and span id. Ranks agree on them without talking."""

import hashlib
import os
from dataclasses import replace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.trace import SpanContext, TraceFlags, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_train.base import schema
from otel_train.base.identity import Identity
from otel_train.base.settings import Settings
from otel_train.record.records import (
    Iteration,
    Record,
    TraceWindow,
    ValidationPart,
    iteration_around,
)
from otel_train.record.traces import RANKS_PER_TRACE


class TraceIds:
    def __init__(self, identity: Identity, settings: Settings) -> None:
        self.writes_roots = identity.rank % RANKS_PER_TRACE == 0
        self._launch = identity.launch_id
        self._block = identity.rank // RANKS_PER_TRACE
        self._trace_every = settings.trace_every
        self._detail = settings.detail

    def trace_id(self, root: Record) -> bytes:
        if isinstance(root, TraceWindow):
            words = f"{self._launch}/{root.loop.ordinal}/{self._block}/{root.ordinal}"
        else:
            words = f"{self._launch}/{root.id}"
        return hashlib.blake2b(words.encode(), digest_size=16).digest()

    def span_id(self, record: Record) -> bytes:
        if isinstance(record, TraceWindow):
            return self.trace_id(record)[:8]
        return record.id.to_bytes(8, "big")

    def sampled(self, root: Record) -> bool:
        if isinstance(root, ValidationPart):
            return self.sampled(root_of(root.validation))
        return not isinstance(root, TraceWindow) or root.ordinal % self._trace_every == 0

    def exported(self, record: Record) -> bool:
        """Whether `record` gives a span at the chosen level of detail."""
        if record.suppressed or self._detail == "phases":
            return not record.suppressed
        if self._detail == "loop" and isinstance(record, Iteration | ValidationPart):
            return False
        if iteration_around(record) is None:
            return True
        # A validation loop can be inside an iteration, and has iterations of its own.
        frames = (schema.ITERATION, schema.VALIDATION_LOOP)
        return self._detail == "iterations" and record.name in frames

    def context(self, record: Record) -> SpanContext | None:
        """Return the parent for a span that the user starts inside the open `record`."""
        root, parent = record, None
        while True:
            root.shared = True
            if parent is None and self.exported(root):
                parent = root
            if root.parent is None:
                break
            root = root.parent
        if parent is None:
            return None
        return span_context(self.trace_id(root), self.span_id(parent), self.sampled(root))


class EarlyIds(TraceIds):
    """Stands in for the ids until the ranks have agreed on them, so that training need not wait."""

    def __init__(self, proposed: Identity, settings: Settings) -> None:
        super().__init__(replace(proposed, launch_id=os.urandom(16).hex()), settings)
        self._roots: dict[bytes, Record] = {}

    def trace_id(self, root: Record) -> bytes:
        self._roots[trace_id := super().trace_id(root)] = root
        return trace_id

    def correct(self, request: ExportTraceServiceRequest, agreed: TraceIds) -> None:
        """Move the spans that were started with our ids into the agreed traces."""
        scopes = (scope for group in request.resource_spans for scope in group.scope_spans)
        for span in (span for scope in scopes for span in scope.spans):
            if (root := self._roots.get(span.trace_id)) is not None:
                if span.parent_span_id == self.span_id(root):
                    span.parent_span_id = agreed.span_id(root)
                span.trace_id = agreed.trace_id(root)


def span_context(trace_id: bytes, span_id: bytes, sampled: bool = True) -> SpanContext:
    trace, span = int.from_bytes(trace_id, "big"), int.from_bytes(span_id, "big")
    return SpanContext(trace, span, is_remote=False, trace_flags=TraceFlags(sampled))


def launcher_spans() -> tuple[SpanContext, ...]:
    """Return the span that `TRACEPARENT` names, if that is valid."""
    carrier = {"traceparent": os.environ.get("TRACEPARENT", "")}
    ids = get_current_span(TraceContextTextMapPropagator().extract(carrier)).get_span_context()
    return (ids,) if ids.is_valid else ()


def root_of(record: Record) -> Record:
    while record.parent is not None:
        record = record.parent
    return record
