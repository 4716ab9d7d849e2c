"""Makes the open phase the parent of the spans that the user's own tracer starts."""

from collections.abc import Callable

from opentelemetry import context, trace


class Bridge(trace.NonRecordingSpan):
    """The current span for as long as any phase is open, which spares a switch for each phase."""

    def __init__(self, open_phase: Callable[[], trace.SpanContext | None]) -> None:
        self._open_phase: Callable[[], trace.SpanContext | None] | None = open_phase
        self._outer = trace.get_current_span()
        super().__init__(self._outer.get_span_context())
        self._token = context.attach(trace.set_span_in_context(self))

    def get_span_context(self) -> trace.SpanContext:
        ours = self._open_phase() if self._open_phase else None
        return ours or self._outer.get_span_context()

    def close(self) -> None:
        self._open_phase = None
        # Under a span of the user's, or in another thread, detaching would undo their context.
        if trace.get_current_span() is self:
            context.detach(self._token)
