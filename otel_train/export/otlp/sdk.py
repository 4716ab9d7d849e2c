"""Takes the user's OpenTelemetry SDK spans into our journal, and ours to the user's exporters."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, SpanProcessor
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanKind, Status, StatusCode

from otel_train.base import schema
from otel_train.base.background import Background, Backlog, Deadline
from otel_train.base.guard import contain, contained, warn_once
from otel_train.base.text import storable
from otel_train.export.otlp.encoder import MAX_STACK_TEXT
from otel_train.export.otlp.trace_ids import span_context
from otel_train.store.journal.frames import Frame
from otel_train.store.journal.writer import BUFFER_BYTES
from otel_train.store.otlp import attributes

MAX_WAITING = 20_000
_MAX_SPAN_BYTES = 1 << 20


class JournalProcessor(SpanProcessor):
    """Hands the user's own spans to whichever run is current when they end."""

    def __init__(self, add: Callable[[ReadableSpan], object]) -> None:
        self._add = add

    @contained("the span processor")
    def on_end(self, span: ReadableSpan) -> None:
        if span.context is not None and span.context.trace_flags.sampled:
            self._add(span)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        """Nothing waits here. `otel_train.flush` is what flushes the journal."""
        return True


class UserSpans:
    """Holds the user's ended SDK spans until the worker takes them. Any thread may add one."""

    def __init__(self) -> None:
        self.waiting: deque[ReadableSpan] = deque()
        self.dropped = 0

    def add(self, span: ReadableSpan) -> None:
        if len(self.waiting) < MAX_WAITING:
            self.waiting.append(span)
        else:
            self.dropped += 1

    def encoded(
        self, resource: Callable[[], Mapping[str, Any]]
    ) -> Iterator[ExportTraceServiceRequest]:
        """Yield the spans that wait now, a few at a time."""
        for left in range(len(self.waiting), 0, -8):
            spans = [self.waiting.popleft() for _ in range(min(left, 8))]
            try:
                yield _encode(spans, resource())
            except Exception as error:
                self.dropped += len(spans)
                contain("encoding the user's spans", error)


def _encode(spans: Sequence[ReadableSpan], ours: Mapping[str, Any]) -> ExportTraceServiceRequest:
    """Encode the user's spans within our limits, adding what their resource lacks of `ours`."""
    request: ExportTraceServiceRequest = encode_spans(spans)
    for group in request.resource_spans:
        theirs = attributes.as_dict(group.resource.attributes)
        if str(theirs.get(schema.SERVICE_NAME)).startswith("unknown_service"):
            del theirs[schema.SERVICE_NAME]
        del group.resource.attributes[:]
        attributes.fill(group.resource.attributes, {**ours, **theirs})
        for scope in group.scope_spans:
            for span in scope.spans:
                _limit(span, ours[schema.RANK])
    return request


def decode(request: ExportTraceServiceRequest) -> Iterator[ReadableSpan]:
    for group in request.resource_spans:
        resource = Resource(attributes.as_dict(group.resource.attributes))
        for scope in group.scope_spans:
            source = InstrumentationScope(scope.scope.name, scope.scope.version or None)
            for span in scope.spans if source.name != schema.STEPS_SCOPE else ():
                yield _readable(span, resource, source)


class Exporters:
    """Gives the frames to the user's `SpanExporter`s, from a thread that they are free to block."""

    def __init__(self, exporters: Sequence[SpanExporter]) -> None:
        self._exporters = exporters
        self._frames: Backlog[Frame] = Backlog(4 * BUFFER_BYTES, lambda frame: len(frame.payload))
        self._job = Background("exporters", self._export)
        self._flushing = False

    def put(self, frame: Frame) -> None:
        self._frames.put(frame)
        self._job.wake()
        if self._frames.dropped:
            warn_once("exporters", "an exporter is too slow, and misses spans that the journal has")

    def flush(self, deadline: Deadline) -> bool:
        self._flushing = True
        return self._job.run(deadline)

    def close(self, deadline: Deadline) -> None:
        """Stop using the exporters. They are the user's, who may hand them to another run."""
        self.flush(deadline)
        self._job.stop()

    def _export(self) -> None:
        flushing, self._flushing = self._flushing, False
        for frame in self._frames.drain():
            spans = list(decode(frame.request()))
            for exporter in self._exporters if spans else ():
                _call(exporter, "export", spans)
        for exporter in self._exporters if flushing else ():
            if hasattr(exporter, "force_flush"):
                _call(exporter, "force_flush")


def _call(exporter: SpanExporter, method: str, *args: Any) -> None:
    try:
        if getattr(exporter, method)(*args) is not SpanExportResult.FAILURE:
            return
        reason = "it says so"
    except Exception as error:
        reason = type(error).__name__
    warn_once(id(exporter), f"the exporter {type(exporter).__name__} fails ({reason})")


def _limit(span: Span, rank: int) -> None:
    if all(attribute.key != schema.RANK for attribute in span.attributes):
        attributes.fill(span.attributes, {schema.RANK: rank})
    span.name = storable(span.name, 256)
    if span.status.message:
        span.status.message = storable(span.status.message)
    for event in span.events:
        event.name = storable(event.name, 256)
    holders: list[Any] = [span, *span.events, *span.links]
    for holder in holders:
        attributes.make_safe(holder.attributes, MAX_STACK_TEXT)
    while span.ByteSize() > _MAX_SPAN_BYTES and span.events:
        span.dropped_events_count += len(span.events) - len(span.events) // 2
        del span.events[len(span.events) // 2 :]
    while span.ByteSize() > _MAX_SPAN_BYTES and span.attributes:
        span.attributes.remove(max(span.attributes, key=lambda attribute: attribute.ByteSize()))
        span.dropped_attributes_count += 1


def _readable(span: Span, resource: Resource, scope: InstrumentationScope) -> ReadableSpan:
    code = StatusCode(span.status.code)
    return ReadableSpan(
        name=span.name,
        context=span_context(span.trace_id, span.span_id),
        parent=span_context(span.trace_id, span.parent_span_id) if span.parent_span_id else None,
        resource=resource,
        attributes=attributes.as_dict(span.attributes),
        events=[
            Event(event.name, attributes.as_dict(event.attributes), event.time_unix_nano)
            for event in span.events
        ],
        links=[
            Link(span_context(link.trace_id, link.span_id), attributes.as_dict(link.attributes))
            for link in span.links
        ],
        kind=SpanKind(max(span.kind - 1, 0)),
        status=Status(code, span.status.message if code is StatusCode.ERROR else None),
        start_time=span.start_time_unix_nano,
        end_time=span.end_time_unix_nano,
        instrumentation_scope=scope,
    )
