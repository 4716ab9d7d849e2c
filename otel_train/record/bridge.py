"""The bridge makes the open phase the parent of the spans that the user's own tracer starts."""

from collections.abc import Callable

from opentelemetry import context, trace

from otel_train.record.records import Record

_MOST_CALLERS = 8
_WRITERS = (
    "is_recording",
    "set_attribute",
    "set_attributes",
    "add_event",
    "add_link",
    "record_exception",
    "set_status",
    "update_name",
)


class Bridge(trace.NonRecordingSpan):
    """The bridge is the current span while any phase is open, which spares a switch for each."""

    def __init__(self, open_phase: Callable[[], trace.SpanContext | None]) -> None:
        self._open_phase: Callable[[], trace.SpanContext | None] | None = open_phase
        self.outer: trace.Span = users_span()
        super().__init__(self.outer.get_span_context())
        # What the user writes to "the current span" is meant for their own.
        for method in _WRITERS:
            if hasattr(self.outer, method):
                setattr(self, method, getattr(self.outer, method))
        self.context: context.Context | None = trace.set_span_in_context(self)
        self._token = context.attach(self.context)

    @property
    def is_open(self) -> bool:
        return self._open_phase is not None

    def get_span_context(self) -> trace.SpanContext:
        ours = self._open_phase() if self._open_phase else None
        return ours or self.outer.get_span_context()

    def close(self) -> None:
        self._open_phase = None
        # Under a span of the user's, or in another thread, detaching would undo their context.
        if trace.get_current_span() is self:
            context.detach(self._token)
        # The context holds the bridge, and a cycle would bring on collections in training.
        self.context = None


def users_span() -> trace.Span:
    """Return the current span, as it would be without us."""
    span = trace.get_current_span()
    return span.outer if isinstance(span, Bridge) else span


class Bridges:
    """Keeps one thread's bridges, and finds the user's span that has called the training.

    One bridge lasts from the first open record to the last. A span that the user starts later,
    such as an epoch's, covers it. Each phase under that span then gets a bridge of its own, so that
    between the phases the user's span stays the current one.
    """

    def __init__(self, open_phase: Callable[[], trace.SpanContext | None]) -> None:
        self.callers: tuple[trace.SpanContext, ...] = ()
        """The user's span that the next trace is linked to, if there is one."""
        self.inner: dict[Record, Bridge] = {}
        self.context: context.Context | None = None
        """The current context, unless the user has changed it since the first record began."""
        self._open_phase = open_phase
        self._first: Bridge | None = None
        self._caller: trace.Span = trace.INVALID_SPAN

    def begin(self) -> None:
        self._first = Bridge(self._open_phase)
        self.context = self._first.context
        self._take_caller(self._first.outer)

    def cover(self, record: Record) -> None:
        """Take in a record that opens in a context of the user's."""
        if type(record) is Record:
            span = trace.get_current_span()
            if not (isinstance(span, Bridge) and span.is_open):
                self.inner[record] = Bridge(self._open_phase)
        elif not self._caller.is_recording() and (span := users_span()) is not self._caller:
            # Under `otel-train run` the loop is open before the script has begun its span.
            self._take_caller(span)
            root = record
            while root.parent is not None:
                root = root.parent
            root.callers = (*root.callers, *self.callers)[:_MOST_CALLERS]

    def end(self) -> None:
        while self.inner:
            self.inner.popitem()[1].close()
        if self._first is not None:
            self._first.close()
        self._first = self.context = None

    def _take_caller(self, span: trace.Span) -> None:
        self._caller, ids = span, span.get_span_context()
        self.callers = (ids,) if ids.is_valid else ()
