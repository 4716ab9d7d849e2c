"""Gets one frame to an endpoint, in smaller parts if it must."""

import random

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_train.base.background import Deadline
from otel_train.export.otlp.transport import Outcome, Transport, Verdict
from otel_train.store.journal.frames import Frame

_FIRST_DELAY_S = 0.25
_MAX_DELAY_S = 10.0
_MAX_RETRY_AFTER_S = 300.0
_PATIENCE_S = 60.0


class Delivery:
    """Sends one frame. After a failed `attempt`, the next goes on with the same part."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.refused = 0
        """Spans in parts that were refused whole. A later `push` offers the frame again."""
        self.rejected = 0
        """Spans that a partial success left out, which the specification says not to resend."""
        self.reason = ""
        self._parts = [frame]

    def attempt(self, transport: Transport) -> Outcome | None:
        """Send what is left. Returns the outcome that calls for a retry, or None when done."""
        while self._parts:
            part = self._parts[-1]
            outcome = transport.send(part.payload)
            if outcome.verdict is Verdict.RETRY:
                return outcome
            self._parts.pop()
            if outcome.verdict is Verdict.TOO_LARGE and part.count > 1:
                self._parts += reversed(halves(part))
            elif outcome.verdict is not Verdict.ACCEPTED:
                self.refused += part.count
                self.reason = outcome.reason
            elif outcome.rejected:
                self.rejected += min(outcome.rejected, part.count)
                self.reason = outcome.reason
        return None


class Backoff:
    """Tracks a run of failed requests, and gives growing delays with jitter between them."""

    def __init__(self) -> None:
        # The global generator is the user's, who may have seeded it.
        self._random = random.Random()
        self.failure: Outcome | None = None
        self._delay_s = _FIRST_DELAY_S
        self._forbidden = self._patience = Deadline(0)

    @property
    def forbidden_for_s(self) -> float:
        """How much longer the server has asked us to stay away."""
        return self._forbidden.left_s

    @property
    def lasts_long(self) -> bool:
        """Whether requests have failed for so long that the user should hear of it."""
        return self.failure is not None and not self._patience.left_s

    def next_s(self, failure: Outcome) -> float:
        """Note a failure, and return the delay before the next attempt."""
        delay_s = self._delay_s * self._random.uniform(0.8, 1.2)
        delay_s = max(delay_s, min(failure.retry_after_s or 0, _MAX_RETRY_AFTER_S))
        self._delay_s = min(2 * self._delay_s, _MAX_DELAY_S)
        self._forbidden = Deadline(delay_s if failure.retry_after_s else 0)
        if self.failure is None:
            self._patience = Deadline(_PATIENCE_S)
        self.failure = failure
        return delay_s

    def reset(self) -> None:
        self.failure, self._delay_s, self._forbidden = None, _FIRST_DELAY_S, Deadline(0)


def halves(frame: Frame) -> tuple[Frame, Frame]:
    middle = frame.count // 2
    return (
        Frame.of(_slice(frame.request(), 0, middle), frame.first),
        Frame.of(_slice(frame.request(), middle, frame.count), frame.first + middle),
    )


def _slice(request: ExportTraceServiceRequest, start: int, stop: int) -> ExportTraceServiceRequest:
    result = ExportTraceServiceRequest()
    for resource in request.resource_spans:
        for scope in resource.scope_spans:
            count = len(scope.spans)
            del scope.spans[max(stop, 0) :]
            del scope.spans[: max(start, 0)]
            start, stop = start - count, stop - count
        if any(scope.spans for scope in resource.scope_spans):
            result.resource_spans.append(resource)
    return result
