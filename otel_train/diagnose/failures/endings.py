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
    STARTUP,
    VANISHED,
    RankFailure,
    trained_on,
)
from otel_train.diagnose.failures.order import LONG_WAIT_S
from otel_train.diagnose.failures.progress import ByRank, Progress
from otel_train.diagnose.table.table import StepTable

UNWRITTEN_S = 2.0
"""A rank that makes steps writes them within this time."""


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
    message = failure.message
    if failure.kind in (VANISHED, CRASH) and phase != EXITING:
        message = _how(failure, known)
        message += (
            "" if phase == STARTUP or known.pid is None else f" {_last_recorded(known, table)}"
        )
    elif failure.kind == EXCEPTION:
        message = f"Its process ended with exit status {failure.exit_status}."
    code = failure.code or (known.starting_at if phase == STARTUP else None) or []
    return replace(failure, step=step, phase=phase, message=message, code=code)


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


def _how(failure: RankFailure, known: Progress) -> str:
    if failure.signal is not None:
        return f"It died of {failure.signal}."
    if known.pid is None:
        return "The others have lost it. It has no journal here: that may be on another disk."
    return {
        True: "Its process is there, but has stopped writing: it is frozen, native code holds "
        "the GIL, its disk is full, or this input is a copy.",
        False: "Its process is gone, and did not shut down.",
        None: "It stopped writing, and did not shut down.",
    }[known.exists]


def _last_recorded(known: Progress, table: StepTable) -> str:
    last = "no step" if known.last_step is None else f"step {known.last_step:,} last"
    if (lost := table.last_step - (-1 if known.last_step is None else known.last_step)) > 0:
        last += f", and so lacks its last {wording.count(lost, 'step')}"
    return f"It recorded {last}."
