"""Tells the ranks that hold a job up from the ranks that wait for them."""

from dataclasses import replace

from otel_train.base import schema
from otel_train.base.phases import MAY_HIDE_WAITS
from otel_train.diagnose import wording
from otel_train.diagnose.failures import dumped, waits
from otel_train.diagnose.failures.alarms import Alarm
from otel_train.diagnose.failures.blame import WAITING, Blame, Hang
from otel_train.diagnose.failures.progress import ByRank
from otel_train.diagnose.failures.stalled import by_stall, has_done, has_ended, step_of

MAY_HIDE_A_WAIT = (*MAY_HIDE_WAITS, schema.ITERATION)


def find_hangs(alarms: list[Alarm], progress: ByRank, world_size: int) -> list[Hang]:
    """Return one launch's stalls, first those that never ended.

    `progress` has the ranks of which anything at all was recorded.
    """
    hangs = [explain(stall, progress, world_size) for stall in by_stall(alarms, progress)]
    return sorted(hangs, key=lambda hang: hang.ended)


def explain(alarms: list[Alarm], progress: ByRank, world_size: int) -> Hang:
    """Take the alarms of one stall, in the order of their ranks."""
    blame = Blame(alarms, progress, has_ended(alarms, progress))
    recorded = world_size > 1 and any(alarm.waits_in for alarm in alarms)
    if recorded and blame.is_dumped:
        return dumped.from_dumps(_by_collectives(blame), blame, world_size)
    hang = _by_collectives(blame) if recorded else _by_phases(blame, world_size)
    age = f"No progress for at least {wording.duration(max(map(blame.age_s, alarms)))}."
    exit_ = "As exit_on_hang is set, otel_train ended the job." * any(a.exits for a in alarms)
    evidence = " ".join(filter(None, (age, hang.evidence, exit_)))
    return replace(hang, step=alarms[0].step, evidence=evidence)


def _by_collectives(blame: Blame) -> Hang:
    roots = waits.find_roots(blame.alarms)
    # A rank can also wait where the recorder does not see it, as while NCCL connects a new group.
    busy = [alarm for alarm in roots.absent if alarm.phase not in WAITING]
    # In a stall that has passed, the ranks may have been seen at moments that do not go together.
    overtaken = [] if blame.ended else roots.overtaken
    if on_gpu := [*overtaken, *roots.unstarted, *filter(waits.gpu_works, roots.absent)]:
        on_gpu.sort(key=lambda alarm: alarm.rank)
        return blame.on_gpu(on_gpu, overtaken, [each for each in busy if each not in on_gpu])
    if roots.silent and all(alarm.phase in MAY_HIDE_A_WAIT for alarm in busy):
        return blame.silent(roots.silent)
    if busy:
        also = f" Nor has {wording.ranks(roots.silent)}, which is silent." if roots.silent else ""
        subject = "They have" if busy[1:] else "It has"
        evidence = f"{subject} not come to the collective that the others are in.{also}"
        return blame.stuck(busy, evidence)
    if roots.circles:
        return blame.mismatch(roots.circles[0])
    return blame.nobody(roots.complete[0] if roots.complete else roots.absent or roots.overtaken)


def _by_phases(blame: Blame, world_size: int) -> Hang:
    """Explain a hang without the flight recorder, from the open phases and collectives' counts."""
    alarms, progress = blame.alarms, blame.progress
    step = max(map(step_of, alarms))
    suspects, evidence = _furthest_behind(alarms)
    silent = sorted(set(range(world_size)) - {alarm.rank for alarm in alarms})
    stopped = [rank for rank in silent if not has_done(progress.get(rank), step)]

    # Without the recorder, only a peer that is seen to wait shows that a busy GPU does not.
    peers_wait = any((alarm.gpu_phase or alarm.phase) in WAITING for alarm in alarms)
    on_gpu = list(filter(waits.gpu_works, alarms))
    if on_gpu and (world_size == 1 or (peers_wait and not stopped)):
        return blame.on_gpu(on_gpu, [], [])
    if all(alarm.phase in WAITING for alarm in suspects):
        # Under NCCL the rank that is behind can be anywhere on the host, even in a wait.
        absent = [] if evidence and not stopped else stopped or silent
    elif any(known.on_gpu for known in progress.values()):
        absent = stopped if len({alarm.collectives for alarm in alarms}) == 1 else []
    else:
        inconclusive = not evidence and all(alarm.phase in MAY_HIDE_A_WAIT for alarm in suspects)
        absent = stopped if inconclusive else []
    if absent:
        return blame.silent(absent)
    if not evidence and all(alarm.phase in WAITING for alarm in suspects):
        return blame.nobody(alarms)
    return blame.stuck(suspects, evidence)


def _furthest_behind(alarms: list[Alarm]) -> tuple[list[Alarm], str]:
    """Narrow the ranks down, and say how; no evidence means that they are all alike."""
    suspects, evidence = alarms, ""
    counts = [alarm.collectives for alarm in alarms if alarm.collectives is not None]
    if counts and min(counts) < max(counts):
        suspects = [alarm for alarm in alarms if alarm.collectives in (min(counts), None)]
        evidence = f"It has started {min(counts):,} collectives, the others up to {max(counts):,}."
    for excused in (WAITING, WAITING + MAY_HIDE_A_WAIT):
        busy = [alarm for alarm in suspects if alarm.phase not in excused]
        if 0 < len(busy) < len(suspects):
            suspects = busy
            evidence = evidence or "The others are where a rank waits for its peers."
    return suspects, evidence
