"""Find the ranks that the others wait for, by comparing each rank's own work with its peers'."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from otel_train.diagnose import robust
from otel_train.diagnose.robust import Floats, Ints
from otel_train.diagnose.stragglers import episodes
from otel_train.diagnose.stragglers.episodes import Episode
from otel_train.diagnose.table import sparse
from otel_train.diagnose.table.timings import Timings

ENOUGH_COLUMNS = 200
DWARFED_SHARE = 0.1


@dataclass(frozen=True, kw_only=True, slots=True)
class Suspect:
    """A straggler whose phase and cause have not been looked into yet."""

    row: int
    episode: Episode
    group: Ints
    phases: tuple[str, ...]
    """The phases whose sum showed the excess."""
    proven_s: dict[str, float] | None = None
    """The excess in a slow step by phase, where the GPU's times overstate it."""


def find_suspects(timings: Timings, groups: list[Ints], step_s: float) -> list[Suspect]:
    """Return the slow rows, worst first, comparing each only with the rest of its group."""
    trusted = timings.trusted_phases()
    trusted_work = timings.total(trusted)
    found: dict[int, Suspect] = {}
    for group in groups:
        for episode in _episodes(trusted_work[group], step_s, timings.steps_per_column):
            row = int(group[episode.row])
            found[row] = Suspect(row=row, episode=episode, group=group, phases=trusted)
    for phases in timings.doubtful_phases():
        work = timings.total(phases)
        for group in groups:
            slow = _episodes(work[group], step_s, timings.steps_per_column)
            if 2 * len(slow) > len(group):
                continue  # Most ranks together are waiting, not slow.
            for episode in slow:
                row = int(group[episode.row])
                if row in found and episode.cost_s < 2 * found[row].episode.cost_s:
                    continue
                if not _may_be_waiting(trusted_work, work, episode, group, len(groups) > 1):
                    found[row] = Suspect(row=row, episode=episode, group=group, phases=phases)
    for phase, group in itertools.product(sparse.sparse_phases(timings), groups):
        for episode in _slow_when_sparse(timings, phase, group, step_s):
            row, phases = int(group[episode.row]), (phase,)
            if row not in found or 2 * episode.cost_s > found[row].episode.cost_s:
                found[row] = Suspect(row=row, episode=episode, group=group, phases=phases)
    worst = sorted(found.values(), key=lambda suspect: -suspect.episode.cost_s)
    return [suspect for suspect in worst if not _dwarfed(suspect.episode, worst[0].episode)]


def _slow_when_sparse(timings: Timings, phase: str, group: Ints, step_s: float) -> list[Episode]:
    """Find the rows that are slower than their peers in a sparse phase, in the steps with it."""
    at = np.flatnonzero(sparse.columns_with(timings, (phase,)))
    if len(at) < episodes.MIN_STEPS or phase not in timings.trusted_phases():
        return []
    period = timings.columns / len(at)
    excess = robust.excess_over_peers(timings[phase][group][:, at])
    found = []
    for each in episodes.lasting(excess, step_s * period, 1):
        slow, typical = np.zeros((2, timings.columns), dtype=bool)
        slow[at], typical[at] = each.slow, each.typical
        episode = Episode(each.row, slow, typical, 0.0, intermittent=True, tail=round(period) - 1)
        found.append(replace(episode, excess_s=each.excess_s * slow.sum() / episode.length))
    return found


def _episodes(work: Floats, step_s: float, steps_per_column: int) -> list[Episode]:
    """Return at most one episode for each row."""
    excess = robust.excess_over_peers(work)
    found = {episode.row: episode for episode in episodes.lasting(excess, step_s, steps_per_column)}
    for episode in episodes.recurring(excess, step_s):
        if episode.row not in found or episode.cost_s > 2 * found[episode.row].cost_s:
            found[episode.row] = episode
    return list(found.values())


def _dwarfed(episode: Episode, worst: Episode) -> bool:
    """Say whether a rank is so much less slow than another, at the same time, that it is free."""
    hidden = np.count_nonzero(episode.slow & worst.slow) > 0.9 * np.count_nonzero(episode.slow)
    return bool(hidden and episode.excess_s < DWARFED_SHARE * worst.excess_s)


def _may_be_waiting(
    trusted_work: Floats, all_work: Floats, episode: Episode, group: Ints, pipelined: bool
) -> bool:
    """Say whether another rank's trusted work is long enough to explain this one's excess."""
    row, slow = group[episode.row], np.flatnonzero(episode.slow)
    slow = slow[:: len(slow) // ENOUGH_COLUMNS + 1]
    work = trusted_work[:, slow]
    untrusted_s = robust.row_medians(all_work[:, slow] - work)
    others = np.delete(work, row, axis=0)
    if pipelined:
        # A stage waits for whichever rank of another stage is slowest in that step.
        rival_s = robust.median(robust.column_maxima(others))
    else:
        rival_s = float(np.fmax.reduce(robust.row_medians(others)))
    extra_s = untrusted_s[row] - robust.median(untrusted_s[group[group != row]])
    return bool(rival_s - robust.median(work[row]) >= extra_s / 2)
