"""Fills OTLP messages from records.

Building SDK spans only to encode them costs ten times as much, and under the GIL this thread's
time is the training thread's too.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from otel_train.base import schema
from otel_train.base.identity import Identity
from otel_train.base.phases import PER_BATCH_PHASES
from otel_train.base.settings import Settings
from otel_train.base.text import storable
from otel_train.export.otlp.trace_ids import TraceIds, root_of
from otel_train.record.records import (
    Failure,
    Iteration,
    Record,
    TraceWindow,
    Validation,
    ValidationPart,
)
from otel_train.store.otlp import attributes

MAX_COLLECTIVES = 8
MAX_STACK_TEXT = 32 << 10

Events = deque[tuple[int, Mapping[str, Any]]]
"""Metrics rows for the next `training_loop` span, each with its time."""

_MICROBATCH_PHASES = frozenset(PER_BATCH_PHASES)
_LONG_TEXTS = (schema.HANG_STACK, schema.HANG_WORKER_STACK, schema.HANG_POSITION)
_PLAIN_SPAN_BYTES = 150
_MOST_PLACES = 1000


@dataclass(slots=True)
class _Place:
    """What the children of one record have in common."""

    trace: bytes
    """A serialized span with the fields of the whole trace."""
    head: bytes
    """The same, and the parent and the step. Merging it in is cheaper than setting each field."""
    sampled: bool
    iteration: Iteration | None
    counts: dict[str, int]
    """How many of each phase the iteration has had."""
    collectives: list[Record]
    """They are kept back until the record ends, when we know how many there were."""
    collective_ns: int = 0


class Encoder:
    """Collects spans into one request, until `take` starts the next."""

    def __init__(
        self, identity: Identity, settings: Settings, offset_ns: int, events: Events
    ) -> None:
        self.ids = TraceIds(identity, settings)
        self._rank, self._offset_ns, self._events = identity.rank, offset_ns, events
        self._whole = settings.detail == "phases"
        self._accumulating = False
        self._places: dict[int, _Place] = {}
        """By the id of a record whose children have begun to come."""
        self._fragments: dict[tuple[Any, ...], bytes] = {}
        self._start_request()

    @property
    def size(self) -> int:
        """About how many bytes the request has."""
        return len(self._spans) * _PLAIN_SPAN_BYTES + self._extra_bytes

    def take(self, resource: Mapping[str, Any]) -> ExportTraceServiceRequest:
        request = self._request
        if self._spans:
            attributes.fill(request.resource_spans[0].resource.attributes, resource)
        else:
            del request.resource_spans[0]
        self._start_request()
        return request

    def add(self, record: Record) -> None:
        if record.id in self._places and (own := self._places.pop(record.id)).collectives:
            self._add_collectives(record, own)
        parent = record.parent
        if record.suppressed or not (self._whole or self.ids.exported(record)):
            return
        if parent is None:
            self.eventful |= record.name == schema.HANG or (
                type(record) is TraceWindow and record.last
            )
            self._add_root(record)
            return
        place = self._places.get(parent.id) or self._place_in(parent)
        if not place.sampled and record.failure is None:
            return
        if record.name is schema.COLLECTIVE and self._gather(record, parent):
            return
        span = self._add_span(record, place.head if place.sampled else self._alone(record, place))
        iteration = place.iteration
        if type(record) is not Record:
            self._describe_frame(record, span, inside=iteration is not None)
        elif iteration is not None and record.name in _MICROBATCH_PHASES:
            count = place.counts.get(record.name, 0)
            place.counts[record.name] = count + 1
            if (self._accumulating or iteration.backwards > 1) and iteration.validation is None:
                self._accumulating = True
                span.MergeFromString(self._fragment(schema.MICROBATCH, count))

    def add_foreign(self, request: ExportTraceServiceRequest) -> None:
        """Add spans that the SDK has encoded."""
        self._request.resource_spans.extend(request.resource_spans)
        self._extra_bytes += request.ByteSize()

    def _start_request(self) -> None:
        # A message frees its memory only as a whole, so none may outlive a request.
        self._request = ExportTraceServiceRequest()
        scope = self._request.resource_spans.add().scope_spans.add()
        scope.scope.name = schema.SCOPE
        self._spans = scope.spans
        self._extra_bytes = 0
        self.eventful = False
        """Whether the request has a failure, a hang or the end of a loop."""
        self._stepped = Span()
        self._step = self._stepped.attributes.add(key=schema.STEP).value

    def _add_span(self, record: Record, head: bytes) -> Span:
        span = self._spans.add()
        span.MergeFromString(head)
        span.name = record.name
        span.span_id = record.id.to_bytes(8, "big")
        span.start_time_unix_nano = record.start_ns + self._offset_ns
        span.end_time_unix_nano = record.end_ns + self._offset_ns
        if record.attributes or record.host_ns is not None or record.failure is not None:
            self._describe(record, span)
        return span

    def _describe(self, record: Record, span: Span) -> None:
        if given := record.attributes:
            if schema.STEP in given or schema.RANK in given:
                present = {*_LONG_TEXTS, *(attribute.key for attribute in span.attributes)}
                for key in filter(given.get, _LONG_TEXTS):
                    _add_text(span.attributes, key, given[key])
                given = {key: value for key, value in given.items() if key not in present}
            attributes.fill(span.attributes, given)
        if record.host_ns is not None:
            span.attributes.add(key=schema.HOST_DURATION).value.double_value = record.host_ns / 1e9
        if record.failure is not None:
            self.eventful = True
            _describe_failure(record.failure, span)
        self._extra_bytes += span.ByteSize()

    def _describe_frame(self, record: Record, span: Span, *, inside: bool) -> None:
        if isinstance(record, Iteration):
            if inside:
                span.attributes[1].value.int_value = record.step
            else:
                self._step.int_value = record.step
                self._stepped.ClearField("parent_span_id")
                span.MergeFrom(self._stepped)
            mode = schema.TRAIN if record.validation is None else schema.VALIDATION
            span.MergeFromString(self._fragment(schema.MODE, mode, schema.EPOCH, record.epoch))
            if record.validation is not None and schema.BATCH not in (record.attributes or ()):
                attributes.fill(span.attributes, {schema.BATCH: record.batch})
        elif isinstance(record, Validation):
            step = None if inside else record.step
            counts = {schema.STEP: step, schema.ITERATIONS: record.iterations}
            attributes.fill(span.attributes, counts)

    def _add_root(self, record: Record) -> None:
        ids = self.ids
        wanted = ids.sampled(record) or record.failure is not None
        if isinstance(record, TraceWindow) and not ids.writes_roots:
            if record.failure is not None:
                self._add_failure(record)
        elif wanted:
            span = self._add_span(record, self._trace(record))
            span.span_id = ids.span_id(record)
            if isinstance(record, TraceWindow):
                self._add_events(span)
            elif isinstance(record, ValidationPart):
                validation = record.validation
                trace_id = ids.trace_id(root_of(validation))
                span.links.add(trace_id=trace_id, span_id=ids.span_id(validation))
                continued = {schema.STEP: validation.step, schema.CONTINUED: True}
                attributes.fill(span.attributes, continued)
            else:
                self._describe_frame(record, span, inside=False)

    def _add_events(self, span: Span) -> None:
        while self._events:
            time_ns, row = self._events.popleft()
            event = span.events.add(name=schema.WINDOW_EVENT)
            event.time_unix_nano = min(time_ns + self._offset_ns, span.end_time_unix_nano)
            attributes.fill(event.attributes, row)
            self._extra_bytes += event.ByteSize()

    def _add_failure(self, window: TraceWindow) -> None:
        """Keep the failure of a rank that does not write the `training_loop` span."""
        record = Record()
        record.name, record.id, record.parent = schema.FAILURE, window.id, window
        record.start_ns = record.end_ns = window.end_ns
        record.failure = window.failure
        self.add(record)

    def _gather(self, collective: Record, parent: Record) -> bool:
        while parent.suppressed and parent.parent is not None:
            parent = parent.parent
        place = self._places.get(parent.id) or self._place_in(parent)
        if place.iteration is None or collective.failure is not None:
            return False
        if len(place.collectives) <= MAX_COLLECTIVES:
            place.collectives.append(collective)
        place.collective_ns += collective.end_ns - collective.start_ns
        return True

    def _add_collectives(self, record: Record, place: _Place) -> None:
        if len(place.collectives) > MAX_COLLECTIVES:
            record.set(schema.WAIT, place.collective_ns / 1e9)
        else:
            for collective in place.collectives:
                self._add_span(collective, place.head)

    def _trace(self, root: Record) -> bytes:
        trace = Span(trace_id=self.ids.trace_id(root), kind=Span.SPAN_KIND_INTERNAL)
        return trace.SerializeToString() + self._fragment(schema.RANK, self._rank)

    def _place_in(self, parent: Record) -> _Place:
        ids = self.ids
        if parent.parent is None:
            trace = self._trace(parent)
            place = _Place(trace, trace, ids.sampled(parent), None, {}, [])
        else:
            outer = self._places.get(parent.parent.id) or self._place_in(parent.parent)
            place = _Place(
                outer.trace, outer.head, outer.sampled, outer.iteration, outer.counts, []
            )
        if not parent.suppressed and (self._whole or ids.exported(parent)):
            if isinstance(parent, Iteration):
                place.iteration, place.counts = parent, {}
            if place.iteration is None:
                own = Span(parent_span_id=ids.span_id(parent))
            else:
                own, self._step.int_value = self._stepped, place.iteration.step
                own.parent_span_id = parent.id.to_bytes(8, "big")
            place.head = place.trace + own.SerializeToString()
        if len(self._places) >= _MOST_PLACES:
            # That of a record that gives no span, or has a late child, is never taken out.
            del self._places[next(iter(self._places))]
        self._places[parent.id] = place
        return place

    def _alone(self, record: Record, place: _Place) -> bytes:
        """A trace of its own, for a failure in a trace that is not exported."""
        span = Span.FromString(place.head)
        span.trace_id, span.parent_span_id = self.ids.trace_id(record), b""
        return span.SerializeToString()

    def _fragment(self, *pairs: Any) -> bytes:
        """A serialized span with only these attributes, given as key, value, key, value."""
        fragment = self._fragments.get(pairs)
        if fragment is None:
            if len(self._fragments) > 1000:
                self._fragments.clear()
            span = Span()
            attributes.fill(span.attributes, dict(zip(pairs[::2], pairs[1::2], strict=True)))
            fragment = self._fragments[pairs] = span.SerializeToString()
        return fragment


def _describe_failure(failure: Failure, span: Span) -> None:
    if failure.interrupted:
        attributes.fill(span.attributes, {schema.INTERRUPTED: True})
    if failure.is_error:
        kind = f"{failure.exception_type}: " if failure.exception_type else ""
        span.status.code = Status.STATUS_CODE_ERROR
        span.status.message = storable(kind + failure.message, 512)
    if failure.exception_type:
        event = span.events.add(name="exception", time_unix_nano=span.end_time_unix_nano)
        details = {"exception.type": failure.exception_type, "exception.message": failure.message}
        attributes.fill(event.attributes, details)
        _add_text(event.attributes, "exception.stacktrace", failure.stacktrace)


def _add_text(target: Any, key: str, text: str) -> None:
    target.add(key=key).value.string_value = storable(text, MAX_STACK_TEXT)
