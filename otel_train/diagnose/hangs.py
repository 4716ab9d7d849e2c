"""Tell the rank that is stuck from the ranks that wait for it."""

from collections import Counter
from dataclasses import dataclass

from otel_train import schema
from otel_train.diagnose import wording

JOINING = "init_process_group"
UNKNOWN = "unknown"
WAITING = (*schema.WAIT_PHASES, JOINING)
MAY_HIDE_A_WAIT = (schema.FORWARD, schema.BACKWARD, schema.OPTIMIZER_STEP, schema.ITERATION)


@dataclass(frozen=True, slots=True)
class Alarm:
    """What one rank's watchdog wrote about one stall."""

    rank: int
    since_s: float
    noticed_s: float
    step: int | None
    phase: str
    collectives: int | None
    stack: str


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a rank got."""

    host: str
    last_step: int | None
    """Of its last finished iteration."""
    on_gpu: bool = False
    loop_end_s: float = 0.0
    """By its own clock, the last end of a `training_loop` span that neither failed nor was cut."""


ByRank = dict[int, Progress]


@dataclass(frozen=True, slots=True)
class Culprit:
    rank: int
    host: str | None
    phase: str
    step: int | None
    stack: str


@dataclass(frozen=True, slots=True)
class Hang:
    """One stall of the job."""

    culprits: list[Culprit]
    """Empty if every rank was waiting."""
    waiting: list[int]
    ended: bool
    """Whether training went on afterwards."""
    summary: str
    evidence: str
    advice: str


def find_hangs(alarms: list[Alarm], progress: ByRank, world_size: int) -> list[Hang]:
    """Return one launch's stalls, first those that never ended.

    `progress` has the ranks of which anything at all was recorded.
    """
    hangs = [_explain(stall, progress, world_size) for stall in _stalls(alarms, progress)]
    return sorted(hangs, key=lambda hang: hang.ended)


def _position(alarm: Alarm) -> int:
    return -2 if alarm.phase == JOINING else -1 if alarm.step is None else alarm.step


def _stalls(alarms: list[Alarm], progress: ByRank) -> list[list[Alarm]]:
    """Group alarms by step, as clocks differ between hosts."""
    by_step: dict[tuple[int, int], dict[int, Alarm]] = {}
    repeats: Counter[tuple[int, int]] = Counter()
    # From the last, so that the alarms of a stall that never ended come together.
    for alarm in sorted(alarms, key=lambda alarm: -alarm.since_s):
        step = _position(alarm)
        by_step.setdefault((step, -repeats[alarm.rank, step]), {})[alarm.rank] = alarm
        repeats[alarm.rank, step] += 1

    stalls: list[list[Alarm]] = []
    for (step, _), by_rank in sorted(by_step.items()):
        previous = stalls[-1] if stalls else []
        # Waiting ranks may be a step ahead of the stuck one; on GPUs, several.
        near = previous and (step - _position(previous[0]) <= 1 or not _ended(previous, progress))
        if near and not any(alarm.rank in by_rank for alarm in previous):
            previous.extend(by_rank.values())
        else:
            stalls.append(list(by_rank.values()))
    return [sorted(stall, key=lambda alarm: alarm.rank) for stall in stalls]


def _ended(alarms: list[Alarm], progress: ByRank) -> bool:
    step = max(map(_position, alarms))
    # After a stall in the last validation or checkpoint there is no next step to finish.
    return all(_finished(progress.get(alarm.rank), step) for alarm in alarms) or any(
        progress[alarm.rank].loop_end_s > alarm.noticed_s for alarm in alarms
    )


def _finished(progress: Progress | None, step: int) -> bool:
    return progress is not None and progress.last_step is not None and progress.last_step >= step


def _explain(alarms: list[Alarm], progress: ByRank, world_size: int) -> Hang:
    step = max(map(_position, alarms))
    ended = _ended(alarms, progress)
    suspects, evidence = _furthest_behind(alarms)
    silent = sorted(set(range(world_size)) - {alarm.rank for alarm in alarms})
    stopped = [rank for rank in silent if not _finished(progress.get(rank), step)]
    on_gpu = any(known.on_gpu for known in progress.values())

    if all(alarm.phase in WAITING for alarm in suspects):
        # Under NCCL the rank that is behind can be anywhere on the host, even in a wait.
        absent = [] if evidence and not stopped else stopped or silent
    elif on_gpu:
        absent = stopped if len({alarm.collectives for alarm in alarms}) == 1 else []
    else:
        inconclusive = not evidence and all(alarm.phase in MAY_HIDE_A_WAIT for alarm in suspects)
        absent = stopped if inconclusive else []
    if absent:
        return _blame_the_silent(absent, alarms, progress, ended)
    if not evidence and all(alarm.phase in WAITING for alarm in suspects):
        return _blame_nobody(alarms, ended)
    return _blame(suspects, evidence, alarms, progress, ended)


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


def _blame(
    suspects: list[Alarm], evidence: str, alarms: list[Alarm], progress: ByRank, ended: bool
) -> Hang:
    blamed = {alarm.rank for alarm in suspects}
    others = [alarm for alarm in alarms if alarm.rank not in blamed]
    first = suspects[0]
    last_step = progress[first.rank].last_step
    advice = "The stack ends at the line that does not return."
    if first.phase == schema.TRAINING_LOOP and last_step is not None and not ended:
        what = f"stopped after {wording.count(last_step + 1, 'iteration')}"
        advice += " If ranks have different numbers of batches, even them out or use DDP's join()."
    else:
        what = f"got stuck in {first.phase}{_at(first)}"
    waited_s = first.noticed_s - first.since_s
    culprits = [Culprit(a.rank, progress[a.rank].host, a.phase, a.step, a.stack) for a in suspects]
    evidence = f"No progress for at least {wording.duration(waited_s)}. {evidence}".strip()
    summary = _summary(f"{wording.ranks(blamed)} {what}", others, ended)
    return Hang(culprits, [alarm.rank for alarm in others], ended, summary, evidence, advice)


def _blame_the_silent(
    absent: list[int], alarms: list[Alarm], progress: ByRank, ended: bool
) -> Hang:
    last_steps = {rank: progress[rank].last_step if rank in progress else None for rank in absent}
    # A rank that is killed loses its last spans; so do not blame those that got further.
    least = min(-1 if step is None else step for step in last_steps.values())
    if not ended and least >= 0:
        absent = [rank for rank in absent if last_steps[rank] == least]
    joining = alarms[0].phase == JOINING
    advice = "Look at that rank's own log: it may have crashed, or never started."
    if joining:
        what = "joined late" if ended else "never joined"
        advice += (
            " Before they meet, ranks cannot agree on a run id: unless run_id is set, one that is "
            "only waiting may be missing here too."
        )
    elif ended or least >= max(map(_position, alarms)):
        what = "held the job up"
        advice = "Look at what that rank was doing at that step; it raised no alarm of its own."
    elif least < 0:
        what = "recorded no iteration"
    else:
        what = f"stopped after {wording.count(least + 1, 'iteration')}"
        advice = (
            "If ranks have different numbers of batches, even them out or use DDP's join(). "
            "Otherwise look in that rank's log for a crash."
        )
    phase = JOINING if joining else UNKNOWN
    step = alarms[0].step if ended or least < 0 else least + 1
    hosts = {rank: known.host for rank, known in progress.items()}
    culprits = [Culprit(rank, hosts.get(rank), phase, step, "") for rank in absent]
    summary = _summary(f"{wording.ranks(absent)} {what}", alarms, ended)
    evidence = "Every rank that raised an alarm is waiting for others."
    return Hang(culprits, [alarm.rank for alarm in alarms], ended, summary, evidence, advice)


def _blame_nobody(alarms: list[Alarm], ended: bool) -> Hang:
    summary = _summary(f"every rank got stuck in {alarms[0].phase}{_at(alarms[0])}", [], ended)
    advice = "Suspect the network, or collectives that the ranks call in different orders."
    waiting = [alarm.rank for alarm in alarms]
    return Hang([], waiting, ended, summary, "No rank is behind the others.", advice)


def _at(alarm: Alarm) -> str:
    return "" if _position(alarm) < 0 else f" at step {alarm.step}"


def _summary(subject: str, waiting: list[Alarm], ended: bool) -> str:
    text = wording.sentence(subject)
    if waiting:
        first, several = waiting[0], len(waiting) > 1
        verb = "waited" if ended else "wait" if several else "waits"
        text += f", while {wording.ranks(alarm.rank for alarm in waiting)} {verb} in {first.phase}"
        if not ended and _position(first) >= 0:
            iteration = wording.ordinal(_position(first) + 1)
            text += f" of {'their' if several else 'its'} {iteration} iteration"
    return text + (". Training went on afterwards." if ended else ".")
