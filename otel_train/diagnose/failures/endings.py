"""Works out how each rank of a launch ended, from what it wrote and what was seen from outside."""

from collections.abc import Iterator
from dataclasses import replace

from otel_train.base.phases import STEP_PHASES, WAIT_PHASES
from otel_train.diagnose import robust, wording
from otel_train.diagnose.failures import progress as states
from otel_train.diagnose.failures.alarms import OUTSIDE, UNKNOWN
from otel_train.diagnose.failures.failure import (
    CRASH,
    EXCEPTION,
    EXITING,
    SIGNAL,
    STARTUP,
    VANISHED,
    RankFailure,
    trained_on,
)
from otel_train.diagnose.failures.order import CLEAN_UP_S, LONG_WAIT_S
from otel_train.diagnose.failures.progress import ByRank, Progress
from otel_train.diagnose.table.table import StepTable

UNWRITTEN_S = 2.0
"""A rank that makes steps writes them within this time."""

_UNSEEN = {
    True: "Its process is there, but has stopped writing: it is frozen, native code holds the GIL, "
    "its disk is full, or this input is a copy.",
    False: "Its process is gone, and did not shut down.",
    None: "It stopped writing, and did not shut down.",
}
"""By whether the process still exists."""


def fatal_one(
    raised: list[RankFailure], seen: RankFailure | None, known: Progress
) -> RankFailure | None:
    """Return what a rank has died of, or else the last exception that it has survived. It has
    `raised` these in turn, and the end of its process may have been `seen`."""
    if not raised or trained_on(raised[-1], known):
        return seen if seen and seen.exit_status else next(reversed(raised), None)
    # Cleaning up after one exception often raises another.
    since_s = max(known.last_step_s, (raised[-1].time_s or 0) - CLEAN_UP_S)
    return next((each for each in raised if (each.time_s or 0) >= since_s), raised[-1])


def cut_short(written: list[RankFailure], progress: ByRank, table: StepTable) -> list[int]:
    """Return the silent ranks that must have lived on, as peers that wait for them did."""
    silent = [rank for rank, each in progress.items() if each.silent]
    if not silent or table.steps <= table.warm_up.columns:
        return []
    if not table.recent().recorded(WAIT_PHASES):
        return []
    steps = max(2, states.SILENT_S * table.steps / max(table.steps_s(), 1e-9))
    outlived = [r for r in silent if table.last_step - (progress[r].last_step or 0) > steps]
    # But a host that loses power also loses what its disk had not stored yet.
    unexplained = written and all(each.may_have_waited or each.signal for each in written)
    return [] if unexplained and outlived == silent else outlived


def lost_unrecorded(written: list[RankFailure], progress: ByRank, world_size: int) -> ByRank:
    """Return the only rank without a journal, if the others have lost it. Without `otel-train
    run`, a rank that is killed in its first second leaves none."""
    lost = written and all(each.in_collective and each.phase_s < LONG_WAIT_S for each in written)
    if not lost or len(progress) != world_size - 1:
        return {}
    absent = set(range(world_size)) - progress.keys()
    return {rank: Progress(f"an {UNKNOWN} host", None, silent=True) for rank in absent}


def of_ranks(
    written: list[RankFailure], silent: list[int], progress: ByRank, table: StepTable
) -> Iterator[RankFailure]:
    """Yield each failure with its host, step and phase. The `silent` ranks have vanished."""
    # A rank loses its last second, so those that waited for it know its step better.
    waited_at = [e.step for e in written if e.may_have_waited and e.step is not None]
    # One that is killed as it cleans up after an exception has died of that exception.
    explained = {each.rank for each in written if not trained_on(each, progress[each.rank])}
    vanished = (RankFailure(rank, None, "", VANISHED) for rank in silent if rank not in explained)
    for failure in [*written, *vanished]:
        known = progress[failure.rank]
        failure = replace(failure, host=known.host)
        if failure.exit_status is not None or failure.kind == VANISHED:
            failure = _from_outside(failure, known, table, min(waited_at, default=None))
        elif failure.step is None and failure.phase is None:
            failure = replace(failure, phase=STARTUP if known.last_step is None else OUTSIDE)
        yield failure


def _from_outside(
    failure: RankFailure, known: Progress, table: StepTable, waited_at: int | None
) -> RankFailure:
    """Place the end of a process that had no time to say where it was."""
    phase, step = failure.phase, None
    if known.starting_at is not None and waited_at is None:
        phase = STARTUP
    elif known.own_state == states.FINISHED:
        # It has shut down, so an exit status only tells how its program had ended.
        phase = None if failure.kind == EXCEPTION else EXITING
    elif known.own_state == states.IDLE and known.last_step is not None:
        phase = phase or OUTSIDE
    elif known.last_step is not None or waited_at is not None:
        step = _likely_step(failure, known, table, waited_at)
    return replace(
        failure,
        step=step,
        phase=phase,
        message=_message(failure, phase, known, table),
        code=failure.code or (phase == STARTUP and known.starting_at) or [],
        may_have_waited=failure.may_have_waited and phase != EXITING,
    )


def _likely_step(
    failure: RankFailure, known: Progress, table: StepTable, waited_at: int | None
) -> int:
    step = 0 if known.last_step is None else known.last_step + 1
    if waited_at is not None:
        return max(step, waited_at)
    if failure.kind != CRASH or failure.time_s is None or table.steps <= table.warm_up.columns:
        return step
    # Until it crashed, it has most likely gone on at its usual speed.
    step_s = robust.median(table.recent().total(STEP_PHASES))
    unwritten_s = failure.time_s - known.last_step_s
    return step + (round(unwritten_s / step_s) - 1 if 0 < step_s < unwritten_s < UNWRITTEN_S else 0)


def _message(failure: RankFailure, phase: str | None, known: Progress, table: StepTable) -> str:
    if failure.kind == EXCEPTION:
        return f"Its process ended with exit status {failure.exit_status}."
    if failure.kind == SIGNAL:
        return failure.message
    if known.pid is None:
        return "The others have lost it. It has no journal here: that may be on another disk."
    how = f"It died of {failure.signal}." if failure.signal else _UNSEEN[known.exists]
    return how if phase in (STARTUP, EXITING) else f"{how} {_last_recorded(known, table)}"


def _last_recorded(known: Progress, table: StepTable) -> str:
    last = "no step" if known.last_step is None else f"step {known.last_step:,} last"
    if (lost := table.last_step - (-1 if known.last_step is None else known.last_step)) > 0:
        last += f", and so lacks its last {wording.count(lost, 'step')}"
    return f"It recorded {last}."
