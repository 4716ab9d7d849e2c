"""The end of a rank's process as OTLP: a `failure` span that the rank could not write itself."""

import contextlib
import hashlib
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, Span, Status

from otel_train.base import schema
from otel_train.base.text import storable
from otel_train.diagnose.failures.progress import FAILED, SILENT_S
from otel_train.store.journal import segments
from otel_train.store.journal.frames import Frame
from otel_train.store.journal.last_words import LastWords
from otel_train.store.otlp import attributes, steps

_LONGEST_STACK = 32 << 10


@dataclass(frozen=True, slots=True)
class JournalEnd:
    """The last frame of a journal, and the last part of its table of steps."""

    frame: Frame
    table: ResourceSpans

    @classmethod
    def of(cls, journal: Path) -> "JournalEnd | None":
        """Return None if there is no journal, or the rank's parent has already ended it."""
        frame, table = None, None
        for frame in segments.read(journal, lambda note: None, sys.maxsize, heads=True):
            with contextlib.suppress(DecodeError, IndexError):
                first = frame.request().resource_spans[0]
                scope = first.scope_spans[0]
                table = first if scope.scope.name == schema.STEPS_SCOPE and scope.spans else table
        return cls(frame, table) if frame and table else None

    @property
    def heartbeat(self) -> steps.Heartbeat:
        return steps.heartbeat_of(self.table.scope_spans[0].spans[-1])[0]

    def explains(self, status: int) -> bool:
        """Say whether the rank has itself recorded the failure that gave it this exit status."""
        return status > 0 and self.heartbeat.state == FAILED

    def time_of(self, words: LastWords) -> int:
        """Return when they were written. A copy, or a disk with a wrong clock, does not tell."""
        later_s = words.changed_s - self.heartbeat.now_ns / 1e9
        return self.heartbeat.now_ns + (int(later_s * 1e9) if 0 < later_s < SILENT_S else 0)

    def exit_span(
        self, status: int, time_ns: int, words: LastWords | None, *, by_launcher: bool = False
    ) -> ExportTraceServiceRequest:
        """A negative `status` is a signal."""
        resource = attributes.as_dict(self.table.resource.attributes)
        service = str(resource.get(schema.SERVICE_NAME, "")).removesuffix(schema.STEPS_SERVICE)
        request = ExportTraceServiceRequest()
        group = request.resource_spans.add()
        attributes.fill(group.resource.attributes, resource | {schema.SERVICE_NAME: service})
        scope = group.scope_spans.add()
        scope.scope.name = schema.SCOPE
        ids = hashlib.blake2b(self.table.SerializeToString(), digest_size=16).digest()
        span = scope.spans.add(name=schema.FAILURE, kind=Span.SPAN_KIND_INTERNAL)
        span.trace_id, span.span_id = ids, ids[:8]
        span.start_time_unix_nano = span.end_time_unix_nano = max(time_ns, 1)
        if status:
            span.status.code, span.status.message = Status.STATUS_CODE_ERROR, _name(status)
        values = {
            schema.RANK: resource.get(schema.RANK),
            schema.INTERRUPTED: True,
            schema.EXIT_STATUS: status,
            schema.EXIT_BY_LAUNCHER: by_launcher or None,
            schema.EXIT_NATIVE_THREAD: (words and words.native_thread) or None,
        }
        attributes.fill(span.attributes, values)
        if words is not None and words.stack:
            stack = span.attributes.add(key=schema.FAILURE_STACK).value
            stack.string_value = storable(words.stack, _LONGEST_STACK)
        return request


def _name(status: int) -> str:
    if status > 0:
        return f"exit status {status}"
    return next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
