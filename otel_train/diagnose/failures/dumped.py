"""Fits a hang to what torch's dumps can tell: they have no hosts, times, steps or stacks."""

from dataclasses import replace

from otel_train.diagnose import wording
from otel_train.diagnose.failures import waits
from otel_train.diagnose.failures.blame import SILENT, Blame, Hang


def from_dumps(hang: Hang, blame: Blame, world_size: int) -> Hang:
    """Take the hang that the usual rule has found."""
    if hang.culprits and hang.culprits[0].kind == SILENT:
        hang = _without_dump([each.rank for each in hang.culprits], hang, blame, world_size)
    return replace(hang, culprits=[replace(c, host=None, seconds=None) for c in hang.culprits])


def _without_dump(ranks: list[int], hang: Hang, blame: Blame, world_size: int) -> Hang:
    """A missing dump says less than a missing alarm. A damaged one, whose rank has `progress`,
    shows that the rank lived."""
    roots = waits.find_roots(blame.alarms, skip_silent=True)
    for sides in roots.circles:
        if all(side[0].waits_in and side[0].waits_in.number for side in sides):
            return blame.mismatch(sides)
    waiting = [each.rank for each in blame.alarms if each.waits_in]
    wait = f"{wording.ranks(waiting)} {'wait' if waiting[1:] else 'waits'}"
    missing = world_size - len(blame.progress)
    # Many missing dumps may be on another disk, and may be those of ranks that have gone ahead.
    few = missing == 1 or (2 * missing < world_size and not roots.overtaken)
    if few and blame.progress.keys().isdisjoint(ranks):
        summary = f"{wording.ranks(ranks)} left no dump, while {wait}."
        advice = "Unless its dump is elsewhere, that rank was dead or frozen: look at its log."
    else:
        hang = replace(hang, culprits=[])
        summary = f"{wait}, and we have no readable dump of {wording.ranks(ranks)}."
        advice = "Give the report the dumps of all ranks, to learn which holds the others up."
    return replace(hang, summary=wording.sentence(summary), evidence="", advice=advice)
