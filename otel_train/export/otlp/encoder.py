"""Encodes records as OTLP spans.

Building SDK spans only to encode them costs ten times as much, and under the GIL this thread's
time is the training thread's too.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from otel_train.base import schema
from otel_train.base.identity import Identity
from otel_train.base.phases import PER_BATCH_PHASES
from otel_train.base.settings import Settings
from otel_train.base.text import storable
from otel_train.export.otlp import wire
from otel_train.export.otlp.shapes import Shapes
from otel_train.export.otlp.trace_ids import TraceIds, launcher_spans, root_of
from otel_train.record.records import (
    Failure,
    Iteration,
    Record,
    TraceWindow,
    Validation,
    ValidationPart,
)
from otel_train.store.journal.frames import count_spans
from otel_train.store.otlp import attributes

MAX_COLLECTIVES = 8
MAX_STACK_TEXT = 32 << 10

Events = deque[tuple[int, Mapping[str, Any]]]
"""Metrics rows for the next `training_loop` span, each with its time."""

_MICROBATCH_PHASES = frozenset(PER_BATCH_PHASES)
_LONG_TEXTS = (schema.HANG_STACK, schema.HANG_WORKER_STACK, schema.HANG_POSITION)
_MOST_OPEN = 1000


@dataclass(slots=True)
class _Parent:
    """Holds what the children of one record have in common."""

    trace_id: bytes
    span_id: bytes
    attributes: bytes
    """The rank and, inside an iteration, the step."""
    sampled: bool
    iteration: Iteration | None
    counts: dict[str, int]
    """How many of each phase the iteration has had."""
    collectives: list[Record]
    """Collectives are kept back until the record ends, when we know how many there were."""
    collective_ns: int = 0


class Encoder:
    """Collects spans into one request, until `take` starts the next."""

    def __init__(
        self, identity: Identity, settings: Settings, offset_ns: int, events: Events
    ) -> None:
        self.ids = TraceIds(identity, settings)
        self.eventful = False
        """Whether the request has a failure, a hang or the end of a loop."""
        self._offset_ns, self._events = offset_ns, events
        self._rank = wire.repeated_attribute(schema.RANK, identity.rank)
        self._launcher = launcher_spans()
        self._whole = settings.detail == "phases"
        self._accumulating = False
        self._shapes = {schema.TRAIN: Shapes(), schema.VALIDATION: Shapes()}
        self._parents: dict[int, _Parent] = {}
        """By the id of a record whose children have begun to come."""
        self._spans, self._users, self._count = bytearray(), bytearray(), 0
        self._step_holder = Span()
        self._step = self._step_holder.attributes.add(key=schema.STEP).value

    @property
    def size(self) -> int:
        """About how many bytes the request has."""
        return len(self._spans) + len(self._users)

    def take(self, resource: Mapping[str, Any]) -> tuple[bytes, int]:
        """Return the serialized request, and the number of its spans."""
        ours = wire.request(resource, bytes(self._spans)) if self._spans else b""
        taken = ours + self._users, self._count
        self._spans, self._users, self._count, self.eventful = bytearray(), bytearray(), 0, False
        return taken

    def add(self, record: Record) -> None:
        own = self._parents.pop(record.id, None)
        if own is not None and own.collectives:
            self._add_collectives(record, own)
        outer = record.parent
        if record.suppressed or not (self._whole or self.ids.exported(record)):
            return
        if outer is None:
            self._add_root(record)
            return
        parent = self._parents.get(outer.id) or self._open(outer)
        if type(record) is Iteration and record.shape is not None:
            self._note_shape(record, record.shape)
        if not parent.sampled:
            if record.failure is None:
                return
            # A failure in a trace that is not exported gets a trace of its own.
            parent = replace(parent, trace_id=self.ids.trace_id(record), span_id=b"")
        if record.name is schema.COLLECTIVE and self._gather(record, outer):
            return
        iteration = parent.iteration
        if type(record) is not Record:
            self._add_frame(record, parent, own)
        elif iteration is not None and record.name in _MICROBATCH_PHASES:
            count = parent.counts.get(record.name, 0)
            parent.counts[record.name] = count + 1
            microbatch = b""
            if (self._accumulating or iteration.backwards > 1) and iteration.validation is None:
                self._accumulating = True
                microbatch = wire.repeated_attribute(schema.MICROBATCH, count)
            self._add_span(record, parent, parent.attributes, microbatch)
        else:
            self._add_span(record, parent, parent.attributes)

    def add_users(self, request: ExportTraceServiceRequest) -> None:
        """Add spans that the user's SDK has made."""
        # Two serialized requests in a row are one request.
        self._users += request.SerializeToString()
        self._count += count_spans(request)

    def _note_shape(self, iteration: Iteration, shape: tuple[int, ...]) -> None:
        shapes = self._shapes[schema.TRAIN if iteration.validation is None else schema.VALIDATION]
        if iteration.failure is None:
            shapes.add(shape)
        elif iteration.failure.exception_type:
            for key, value in shapes.oddity(shape).items():
                iteration.set(key, value)

    def _add_span(self, record: Record, parent: _Parent, first: bytes, last: bytes = b"") -> None:
        """`first` and `last` are serialized fields, which go around the record's own."""
        if not parent.span_id:
            last += self._links_to_callers(record)
        if record.attributes or record.host_ns is not None or record.failure is not None:
            first += self._details(record, first)
        self._spans += wire.span(
            parent.trace_id,
            record.id.to_bytes(8, "big") if parent.span_id else self.ids.span_id(record),
            parent.span_id,
            record.name,
            record.start_ns + self._offset_ns,
            record.end_ns + self._offset_ns,
            first + last,
        )
        self._count += 1

    def _details(self, record: Record, first: bytes) -> bytes:
        fields, given = b"", record.attributes or {}
        if schema.STEP in given or schema.RANK in given:
            texts = Span()
            for key in filter(given.get, _LONG_TEXTS):
                _add_text(texts.attributes, key, given[key])
            fields = texts.SerializeToString()
            present = {*_LONG_TEXTS, *(each.key for each in Span.FromString(first).attributes)}
            given = {key: value for key, value in given.items() if key not in present}
        fields += wire.span_attributes(given)
        if record.host_ns is not None:
            fields += wire.span_attributes({schema.HOST_DURATION: record.host_ns / 1e9})
        if record.failure is not None:
            self.eventful = True
            fields += _failure(record.failure, record.end_ns + self._offset_ns)
        return fields

    def _add_frame(self, record: Record, parent: _Parent, own: _Parent | None) -> None:
        """Add a span that may be an iteration or a validation loop. Its children have `own`."""
        first, last = parent.attributes, b""
        if isinstance(record, Iteration):
            first = (
                own.attributes if own and own.iteration is record else self._attributes_in(record)
            )
            mode = schema.TRAIN if record.validation is None else schema.VALIDATION
            last = wire.repeated_attribute(schema.MODE, mode)
            last += wire.repeated_attribute(schema.EPOCH, record.epoch)
            if record.validation is not None and schema.BATCH not in (record.attributes or ()):
                last += wire.repeated_attribute(schema.BATCH, record.batch)
        elif isinstance(record, Validation):
            step = record.step if parent.iteration is None else None
            last = wire.span_attributes({schema.STEP: step, schema.ITERATIONS: record.iterations})
        self._add_span(record, parent, first, last)

    def _add_root(self, record: Record) -> None:
        ids, is_loop = self.ids, isinstance(record, TraceWindow)
        self.eventful |= record.name == schema.HANG or (type(record) is TraceWindow and record.last)
        if is_loop and not ids.writes_roots:
            if record.failure is not None:
                self._add_failure(record)
        elif ids.sampled(record) or record.failure is not None:
            trace = self._trace_of(record)
            if is_loop:
                self._add_span(record, trace, self._rank, self._take_events(record))
            elif isinstance(record, ValidationPart):
                self._add_span(record, trace, self._rank, self._link_to(record.validation))
            else:
                self._add_frame(record, trace, None)

    def _links_to_callers(self, root: Record) -> bytes:
        """A link and not a parent, which would make all traces of a long run one."""
        span, callers = Span(), (*self._launcher, *root_of(root).callers)
        for trace_id, span_id in dict.fromkeys((e.trace_id, e.span_id) for e in callers):
            span.links.add(
                trace_id=trace_id.to_bytes(16, "big"), span_id=span_id.to_bytes(8, "big")
            )
        return span.SerializeToString()

    def _link_to(self, validation: Validation) -> bytes:
        span, ids = Span(), self.ids
        span.links.add(trace_id=ids.trace_id(root_of(validation)), span_id=ids.span_id(validation))
        attributes.fill(span.attributes, {schema.STEP: validation.step, schema.CONTINUED: True})
        return span.SerializeToString()

    def _take_events(self, window: Record) -> bytes:
        span = Span()
        while self._events:
            time_ns, row = self._events.popleft()
            event = span.events.add(name=schema.WINDOW_EVENT)
            event.time_unix_nano = min(time_ns, window.end_ns) + self._offset_ns
            attributes.fill(event.attributes, row)
        return span.SerializeToString()

    def _add_failure(self, window: Record) -> None:
        """Keep the failure of a rank that does not write the `training_loop` span."""
        record = Record()
        record.name, record.id, record.parent = schema.FAILURE, window.id, window
        record.start_ns = record.end_ns = window.end_ns
        record.failure = window.failure
        self.add(record)

    def _gather(self, collective: Record, outer: Record) -> bool:
        while outer.suppressed and outer.parent is not None:
            outer = outer.parent
        parent = self._parents.get(outer.id) or self._open(outer)
        if parent.iteration is None or collective.failure is not None:
            return False
        if len(parent.collectives) <= MAX_COLLECTIVES:
            parent.collectives.append(collective)
        parent.collective_ns += collective.end_ns - collective.start_ns
        return True

    def _add_collectives(self, record: Record, own: _Parent) -> None:
        if len(own.collectives) > MAX_COLLECTIVES:
            record.set(schema.WAIT, own.collective_ns / 1e9)
        else:
            for collective in own.collectives:
                self._add_span(collective, own, own.attributes)

    def _trace_of(self, root: Record) -> _Parent:
        """Return what stands in for the parent of a root."""
        return _Parent(
            self.ids.trace_id(root), b"", self._rank, self.ids.sampled(root), None, {}, []
        )

    def _open(self, record: Record) -> _Parent:
        if (outer := record.parent) is None:
            own = self._trace_of(record)
        else:
            of = self._parents.get(outer.id) or self._open(outer)
            own = _Parent(
                of.trace_id, of.span_id, of.attributes, of.sampled, of.iteration, of.counts, []
            )
        if not record.suppressed and (self._whole or self.ids.exported(record)):
            own.span_id = self.ids.span_id(record)
            if isinstance(record, Iteration):
                own.iteration, own.counts, own.attributes = record, {}, self._attributes_in(record)
        if len(self._parents) >= _MOST_OPEN:
            # A record that gives no span, or has a late child, is never taken out.
            del self._parents[next(iter(self._parents))]
        self._parents[record.id] = own
        return own

    def _attributes_in(self, iteration: Iteration) -> bytes:
        self._step.int_value = iteration.step
        return self._rank + self._step_holder.SerializeToString()


def _failure(failure: Failure, time_ns: int) -> bytes:
    span = Span()
    if failure.interrupted:
        attributes.fill(span.attributes, {schema.INTERRUPTED: True})
    if failure.is_error:
        kind = f"{failure.exception_type}: " if failure.exception_type else ""
        span.status.code = Status.STATUS_CODE_ERROR
        span.status.message = storable(kind + failure.message, 512)
    if failure.exception_type:
        event = span.events.add(name="exception", time_unix_nano=time_ns)
        details = {"exception.type": failure.exception_type, "exception.message": failure.message}
        attributes.fill(event.attributes, details)
        _add_text(event.attributes, "exception.stacktrace", failure.stacktrace)
    elif failure.stacktrace:
        _add_text(span.attributes, schema.FAILURE_STACK, failure.stacktrace)
    return span.SerializeToString()


def _add_text(target: Any, key: str, text: str) -> None:
    target.add(key=key).value.string_value = storable(text, MAX_STACK_TEXT)
