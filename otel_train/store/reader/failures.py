"""Turns one rank's failed spans into what the verdict needs of its failure."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_train.base import schema
from otel_train.base.phases import PHASES, WAIT_PHASES
from otel_train.diagnose.failures import tracebacks
from otel_train.diagnose.failures.failure import CRASH, EXCEPTION, SIGNAL, VANISHED, RankFailure
from otel_train.diagnose.failures.progress import SILENT_S
from otel_train.sensors import processes
from otel_train.store.journal.last_words import CRASH_SIGNALS
from otel_train.store.otlp.attributes import as_dict
from otel_train.store.reader.spans import whole_number

MOST_EXCEPTIONS = 8

_SIGTERM_STATUS = -15
_OF_TORCH_DISTRIBUTED = "torch.distributed.Dist"


class FailedSpans:
    """An exception fails each span that it leaves, the innermost first. It counts
    once it has left an iteration or the loop."""

    def __init__(self) -> None:
        self.raised: tuple[RankFailure, ...] = ()
        """The last few exceptions, as the program may catch some."""
        self.exit: RankFailure | None = None
        """How its process ended, if that was seen. The status may be 0."""
        self.left_loop = False
        """The last loop that was cut short ended without an error, as by `sys.exit(0)`."""
        self._unwinding: RankFailure | None = None

    def add(self, rank: int, span: Span) -> None:
        """Take a span that has failed, or that may end a loop."""
        values, name = as_dict(span.attributes), span.name
        cut_short = bool(values.get(schema.INTERRUPTED))
        # Our `failure` marks a moment, and has no length. A span of the user's may have its name.
        is_mark = name == schema.FAILURE and span.start_time_unix_nano == span.end_time_unix_nano
        ends_loop = is_mark or name == schema.TRAINING_LOOP
        status = whole_number(values.get(schema.EXIT_STATUS)) if is_mark else None
        if ends_loop and cut_short and span.status.message == schema.SIGTERM:
            status = _SIGTERM_STATUS  # Earlier versions wrote only the name.
        if status is not None:
            seen = _exit(rank, span, values, status)
            # Its parent and its last words may both tell of it.
            if self.exit is None or len(seen.stack) > len(self.exit.stack):
                self.exit = seen
        elif span.status.code == span.status.STATUS_CODE_ERROR:
            failure = self._unwinding = self._unwound(rank, span, values, is_mark)
            if ends_loop or (name == schema.ITERATION and not cut_short):
                others = [each for each in self.raised if each.time_s != failure.time_s]
                self.raised = (*others, _with_stack(failure))[-MOST_EXCEPTIONS:]
                self.left_loop = False
        elif ends_loop and cut_short:
            self.left_loop = True

    def untold(self, rank: int, time_s: float) -> RankFailure:
        """Return the failure of a rank that has failed, where the input lacks the span for that."""
        if self._unwinding is not None and time_s - (self._unwinding.time_s or 0) < SILENT_S:
            return _with_stack(self._unwinding)
        return RankFailure(rank, None, "The input lacks the span that says why.", time_s=time_s)

    def _unwound(
        self, rank: int, span: Span, values: Mapping[str, Any], is_mark: bool
    ) -> RankFailure:
        """Return the failure of this span, with what the spans inside it have told."""
        inner, failure = self._unwinding, _raised(rank, span, values)
        start_s, name = span.start_time_unix_nano / 1e9, span.name
        if (
            inner
            and inner.message == failure.message
            and (is_mark or start_s <= (inner.time_s or 0))
        ):
            # The outer span's stack is the longer one.
            failure = replace(inner, stack=failure.stack or inner.stack)
        if name in PHASES and (failure.phase is None or name == schema.VALIDATION_LOOP):
            phase_s = (failure.time_s or 0) - start_s if failure.phase is None else failure.phase_s
            waits = failure.in_collective or name in WAIT_PHASES
            failure = replace(failure, phase=name, phase_s=phase_s, in_collective=waits)
        if name == schema.ITERATION and failure.step is None:
            failure = replace(failure, step=whole_number(values.get(schema.STEP)))
            # A fetch that fails has brought no batch.
            if schema.BATCH_SHAPE in values and failure.phase != schema.DATALOADING:
                batch, usual = str(values[schema.BATCH_SHAPE]), str(values.get(schema.BATCH_USUAL))
                failure = replace(failure, batch=batch, usual_batch=usual)
        return failure


def _raised(rank: int, span: Span, values: Mapping[str, Any]) -> RankFailure:
    event = next((as_dict(e.attributes) for e in span.events if e.name == "exception"), {})
    message = span.status.message
    by_key = bool(values.get(schema.INTERRUPTED)) and message == schema.CTRL_C
    return RankFailure(
        *(rank, None, message, SIGNAL if by_key else EXCEPTION),
        signal="SIGINT" if by_key else None,
        exception_type=str(event.get("exception.type", "")) or None,
        whole_message=str(event.get("exception.message", "")),
        stack=str(event.get("exception.stacktrace") or values.get(schema.FAILURE_STACK, "")),
        time_s=span.end_time_unix_nano / 1e9,
    )


def _with_stack(failure: RankFailure) -> RankFailure:
    """Add what the stack of an exception tells."""
    stack, type_name = failure.stack, failure.exception_type or ""
    # torch reports a lost peer with these types. An OutOfMemoryError is always the rank's own.
    of_torch = type_name.startswith(_OF_TORCH_DISTRIBUTED)
    own = failure.kind == SIGNAL or "OutOfMemory" in type_name
    waits = not own and (failure.in_collective or of_torch or tracebacks.ends_in_collective(stack))
    in_step = None if failure.step is None else schema.OTHER
    return replace(
        failure,
        phase=failure.phase or tracebacks.phase(stack) or in_step,
        code=tracebacks.users_line(stack),
        in_collective=waits,
        may_have_waited=waits or (not own and tracebacks.ends_in_backward(stack)),
    )


def _exit(rank: int, span: Span, values: Mapping[str, Any], status: int) -> RankFailure:
    name, stack = span.status.message, str(values.get(schema.FAILURE_STACK, ""))
    kind = CRASH if name in CRASH_SIGNALS else VANISHED if name == "SIGKILL" else SIGNAL
    return RankFailure(
        *(rank, None, name, kind if status < 0 else EXCEPTION),
        phase=tracebacks.phase(stack),
        code=tracebacks.users_line(stack),
        signal=name if status < 0 else None,
        stack=processes.formatted(tracebacks.frames_in(stack)),
        time_s=span.end_time_unix_nano / 1e9,
        exit_status=status,
        by_launcher=values.get(schema.EXIT_BY_LAUNCHER) is True,
        # That is how NCCL's watchdog ends a rank that has waited too long.
        may_have_waited=name == "SIGABRT" and values.get(schema.EXIT_NATIVE_THREAD) is True,
    )
