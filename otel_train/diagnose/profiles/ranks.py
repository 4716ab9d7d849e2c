"""Says which rank the others wait for, from the time that each spends in collectives."""

from collections.abc import Iterator, Sequence
from statistics import median

import numpy as np

from otel_train.base import schema
from otel_train.diagnose import wording
from otel_train.diagnose.failures.alarms import UNKNOWN
from otel_train.diagnose.findings import INCONCLUSIVE, Statement, Straggler
from otel_train.diagnose.profiles.profile import Profile
from otel_train.diagnose.table.code import MOST_PLACES

LEAST_STEPS = 3
LEAST_SHARE = 0.1
"""Of a step. Every other rank must wait this much longer, in every step but the first."""


def can_compare(profiles: Sequence[Profile]) -> bool:
    """Say whether these are all ranks of a job, in the same steps with as many collectives."""
    first, *others = shapes = [
        (p.world_size, p.first_step, p.steps, p.collectives) for p in profiles
    ]
    alike = bool(others) and all(each == first for each in others) and first[0] == len(shapes)
    return alike and profiles[0].collectives > 0 and profiles[0].steps >= LEAST_STEPS


def stragglers(profiles: Sequence[Profile]) -> Iterator[Straggler]:
    """The rank that comes to the collectives last spends the least time in them."""
    if not can_compare(profiles):
        return
    # The first step also shows which rank's profiler was the last to start.
    waits = np.array([each.collective_s_by_step[1:] for each in profiles])
    slow = profiles[at := int(waits.sum(axis=1).argmin())]
    leads = np.delete(waits, at, axis=0) - waits[at]
    if leads.min() < LEAST_SHARE * slow.step_s:
        return
    peers = [each for each in profiles if each is not slow]
    excess_s, saving_s = float(np.median(leads, axis=0).mean()), float(leads.min(axis=0).mean())
    loading_s = (slow.loader_s - median(each.loader_s for each in peers)) / slow.steps
    computing_s = (slow.compute_s - median(each.compute_s for each in peers)) / slow.steps
    phase, advice = "host code", "Look at what its Python code does that the others' does not."
    if loading_s >= excess_s / 2:
        phase, advice = (
            schema.DATALOADING,
            "Look at its disk, its workers and its part of the data.",
        )
    elif computing_s >= excess_s / 2:
        phase, advice = "compute", "Compare its batches' sizes and its device with the others'."
    more = {
        frame: (seconds - median(each.functions.get(frame, 0.0) for each in peers)) / slow.steps
        for frame, seconds in slow.functions.items()
    }
    frames = sorted((f for f in more if more[f] >= excess_s / 4), key=lambda frame: -more[frame])
    own, others = (
        wording.duration(float(s)) for s in (waits[at].mean(), waits[at].mean() + excess_s)
    )
    yield Straggler(
        rank=slow.rank,
        host=slow.host or f"an {UNKNOWN} host",
        phase=phase,
        first_step=slow.first_step + 1,
        last_step=slow.first_step + slow.steps - 1,
        excess_seconds_per_step=excess_s,
        seconds_per_step=saving_s,
        cost_seconds=saving_s * (slow.steps - 1),
        intermittent=False,
        cause=UNKNOWN,
        evidence=f"The others wait for it in each of these steps: they spend {others} of a step "
        f"in collectives, and it spends {own}.",
        advice=advice,
        code=[frame.costing(more[frame]) for frame in frames[:MOST_PLACES]],
    )


def uneven_waits(profiles: Sequence[Profile]) -> Statement | None:
    """Say who waits least and most, where the difference is large and no rank can be blamed."""
    waiting = sorted((each for each in profiles if each.collectives), key=lambda p: p.waiting_s)
    if (
        not waiting
        or waiting[-1].waiting_s - waiting[0].waiting_s < LEAST_SHARE * waiting[0].total_s
    ):
        return None
    least, most = waiting[0], waiting[-1]
    headline = (
        f"Rank {least.rank} waits least in collectives ({wording.duration(least.waiting_s)}), and "
        f"rank {most.rank} most ({wording.duration(most.waiting_s)})."
    )
    evidence = f"So the others waited mostly for rank {least.rank}, "
    if can_compare(profiles):
        return Statement(INCONCLUSIVE, headline, f"{evidence}but not all of them in every step.")
    return Statement(
        INCONCLUSIVE,
        headline,
        f"{evidence}but that may be by chance, or because its profiler started last.",
        f"To name a slow rank, we need the same {LEAST_STEPS} or more steps of all ranks, with the "
        "same collectives on each.",
    )
