"""Groups a launch's alarms by the stall that they are about."""

from collections import Counter

from otel_train.diagnose.failures.alarms import JOINING, Alarm
from otel_train.diagnose.failures.progress import FINISHED, ByRank, Progress


def step_of(alarm: Alarm) -> int:
    """Return the alarm's step, or a negative number if it came before the first."""
    return -2 if alarm.phase == JOINING else -1 if alarm.step is None else alarm.step


def by_stall(alarms: list[Alarm], progress: ByRank) -> list[list[Alarm]]:
    """Group the alarms by their steps and not by their times, as the hosts' clocks differ."""
    by_step: dict[tuple[int, int], dict[int, Alarm]] = {}
    repeats: Counter[tuple[int, int]] = Counter()
    # A rank that ends the job repeats its alarm.
    latest = {(a.rank, a.since_s): a for a in sorted(alarms, key=lambda alarm: alarm.noticed_s)}
    # From the last, so that the alarms of a stall that never ended come together.
    for alarm in sorted(latest.values(), key=lambda alarm: -alarm.since_s):
        step = step_of(alarm)
        by_step.setdefault((step, -repeats[alarm.rank, step]), {})[alarm.rank] = alarm
        repeats[alarm.rank, step] += 1

    stalls: list[list[Alarm]] = []
    for (step, _), by_rank in sorted(by_step.items()):
        previous = stalls[-1] if stalls else []
        # Waiting ranks may be a step ahead of the stuck one; on GPUs, several.
        near = previous and (step - step_of(previous[0]) <= 1 or not has_ended(previous, progress))
        if near and not any(alarm.rank in by_rank for alarm in previous):
            previous.extend(by_rank.values())
        else:
            stalls.append(list(by_rank.values()))
    return [sorted(stall, key=lambda alarm: alarm.rank) for stall in stalls]


def has_ended(alarms: list[Alarm], progress: ByRank) -> bool:
    step, theirs = max(map(step_of, alarms)), [progress[alarm.rank] for alarm in alarms]
    # After a stall in the last validation or checkpoint there is no next step to finish.
    return (
        all(has_done(each, step) for each in theirs)
        or all(each.state == FINISHED for each in theirs)
        or any(progress[alarm.rank].loop_end_s > alarm.noticed_s for alarm in alarms)
    )


def has_done(progress: Progress | None, step: int) -> bool:
    return progress is not None and progress.last_step is not None and progress.last_step >= step
