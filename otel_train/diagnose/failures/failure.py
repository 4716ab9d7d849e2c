"""What is known of how one rank failed."""

from dataclasses import dataclass, field

from otel_train.diagnose.failures.progress import FAILED, FINISHED, Progress
from otel_train.diagnose.table.code import CodePlace

EXCEPTION, SIGNAL, CRASH, VANISHED = "exception", "signal", "crash", "vanished"
"""The kinds of failure."""
STARTUP, EXITING = "startup", "exit"
"""These stand in for a phase before the first step, and once Python has begun to exit."""
PUBLIC_FIELDS = ("rank", "step", "message", "kind", "host", "phase", "code", "signal", "cause")


@dataclass(frozen=True, slots=True)
class RankFailure:
    rank: int
    step: int | None
    message: str
    kind: str = EXCEPTION
    host: str | None = None
    phase: str | None = None
    code: list[CodePlace] = field(default_factory=list)
    """The user's line, if there is a stack."""
    signal: str | None = None
    cause: str | None = None

    exception_type: str | None = None
    whole_message: str = ""
    """The exception's own text. `message` begins with the type, and is cut short."""
    stack: str = ""
    batch: str = ""
    usual_batch: str = ""
    """The shape of its batch and of those before, if they differ."""
    time_s: float | None = None
    """When it failed, by the clock of `Progress.written_s`; None if nobody saw it."""
    exit_status: int | None = None
    """Set if the end of its process is all that was seen. For a signal it is negative."""
    by_launcher: bool = False
    """Its launcher stopped it, because another rank had failed."""
    in_collective: bool = False
    """It failed in a call that waits for other ranks."""
    may_have_waited: bool = False
    """It failed in native code that may hold such a wait, as a backward pass does."""
    phase_s: float = 0.0
    """For how long it had been in its phase."""
    lost_peer: bool = False
    """It failed only because another rank had. `order.py` decides that."""


def trained_on(failure: RankFailure, known: Progress) -> bool:
    """Say whether the program has caught this exception, and has made steps or shut down since."""
    if failure.exit_status is not None or failure.time_s is None or known.own_state == FAILED:
        return False
    return known.last_step_s > failure.time_s or known.own_state == FINISHED
