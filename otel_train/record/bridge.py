"""The bridge makes the open phase the parent of the spans that the user's own tracer starts."""

from collections.abc import Callable

from opentelemetry import context, trace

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
        self._outer = trace.get_current_span()
        super().__init__(self._outer.get_span_context())
        # What the user writes to "the current span" is meant for their own.
        for method in _WRITERS:
            if hasattr(self._outer, method):
                setattr(self, method, getattr(self._outer, method))
        self._token = context.attach(trace.set_span_in_context(self))

    def get_span_context(self) -> trace.SpanContext:
        ours = self._open_phase() if self._open_phase else None
        return ours or self._outer.get_span_context()

    def close(self) -> None:
        self._open_phase = None
        # Under a span of the user's, or in another thread, detaching would undo their context.
        if trace.get_current_span() is self:
            context.detach(self._token)
