"""Name the ranks that the others wait for, by comparing each rank's own work with its peers'."""

from dataclasses import dataclass

import numpy as np

from otel_train.diagnose import causes, episodes, robust, wording
from otel_train.diagnose.episodes import Episode
from otel_train.diagnose.timings import OWN_PHASES, Floats, Ints, Timings

MIN_STALL_S = 0.25
STALL_STEPS = 2.0
"""A stall adds at least this many steps' time."""
MOST_STALLS = 5
ENOUGH_COLUMNS = 200
DWARFED_SHARE = 0.1


@dataclass(frozen=True, kw_only=True, slots=True)
class Straggler:
    rank: int
    host: str
    phase: str
    first_step: int
    last_step: int
    excess_seconds_per_step: float
    """Its own work beyond its typical peer's, from the first step to the last."""
    intermittent: bool
    cause: str
    evidence: str
    advice: str

    def headline(self) -> str:
        slow = "stalls again and again" if self.intermittent else "is slow"
        return (
            f"Rank {self.rank} on {self.host} {slow} in {self.phase}: it adds "
            f"{wording.duration(self.excess_seconds_per_step)} to "
            f"{'the average' if self.intermittent else 'each'} step, "
            f"from step {self.first_step} to {self.last_step}."
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class Stall:
    """One slow step, which is no reason to blame a rank."""

    ranks: list[int]
    phase: str
    step: int
    seconds: float

    def headline(self) -> str:
        return (
            f"A single stall of {wording.duration(self.seconds)} at step {self.step}: "
            f"{wording.ranks(self.ranks)}, in {self.phase}."
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class Suspect:
    """A straggler whose phase and cause have not been looked into yet."""

    row: int
    episode: Episode
    group: Ints
    phases: tuple[str, ...]
    """Those whose sum showed the excess."""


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
    worst = sorted(found.values(), key=lambda suspect: -suspect.episode.cost_s)
    return [suspect for suspect in worst if not _dwarfed(suspect.episode, worst[0].episode)]


def describe(timings: Timings, suspect: Suspect) -> Straggler:
    """Return the suspect with its phase, cause and evidence."""
    row, episode, group = suspect.row, suspect.episode, suspect.group
    comparison = causes.PeerComparison.of(row, group, episode.slow)
    typical = {phase: comparison.medians(timings.seconds[phase]) for phase in suspect.phases}
    phase = max(typical, key=lambda name: typical[name][0] - typical[name][1])
    own_s, peers_s = typical[phase]
    slow_columns = int(np.count_nonzero(episode.slow))
    cause = causes.likely_cause(timings, comparison, phase, episode.cost_s / slow_columns)

    evidence = (
        f"its {phase} takes {wording.duration(own_s)}, against {wording.duration(peers_s)} "
        f"on its {'peer' if len(group) == 2 else 'peers'}."
    )
    if episode.intermittent:
        evidence = f"{slow_columns} times, {evidence}"
    return Straggler(
        rank=int(timings.ranks.numbers[row]),
        host=timings.ranks.hosts[row],
        phase=phase,
        first_step=int(timings.first_steps[episode.first]),
        last_step=int(timings.last_steps[episode.last]),
        excess_seconds_per_step=episode.excess_s,
        intermittent=episode.intermittent,
        cause=cause.name,
        evidence=f"{wording.sentence(evidence)} {cause.evidence}".strip(),
        advice=cause.advice,
    )


def find_stalls(timings: Timings, stragglers: list[Straggler], step_s: float) -> list[Stall]:
    """Return the longest steps in which some rank worked far longer than it usually does."""
    views = [
        (phases, _beyond_usual(timings, phases, stragglers))
        for phases in (timings.trusted_phases(), OWN_PHASES)
    ]
    longest = robust.column_maxima(views[-1][1])
    columns = np.flatnonzero(longest >= max(STALL_STEPS * step_s, MIN_STALL_S))
    stalls = []
    for column in columns[np.argsort(-longest[columns])][:MOST_STALLS]:
        enough = longest[column] / 2
        phases, extra = next(view for view in views if (view[1][:, column] >= enough).any())
        row = np.nanargmax(extra[:, column])
        stalls.append(
            Stall(
                ranks=timings.ranks.numbers[extra[:, column] >= enough].tolist(),
                phase=_most_unusual({p: timings.seconds[p][row] for p in phases}, column),
                step=int(timings.first_steps[column]),
                seconds=float(extra[row, column]),
            )
        )
    return stalls


def _episodes(work: Floats, step_s: float, steps_per_column: float) -> list[Episode]:
    """Return at most one episode for each row."""
    excess = robust.excess_over_peers(work)
    over = np.count_nonzero(excess >= episodes.smallest_excess(step_s), axis=1)
    if 2 * over.max() * steps_per_column < episodes.MIN_STEPS:
        return []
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


def _beyond_usual(timings: Timings, phases: tuple[str, ...], stragglers: list[Straggler]) -> Floats:
    """Return each step's work beyond its rank's usual, which for a straggler is to be slow."""
    work = timings.total(phases)
    extra: Floats = work - robust.row_medians(work)[:, None]
    steps = timings.first_steps
    for straggler in stragglers:
        row = np.searchsorted(timings.ranks.numbers, straggler.rank)
        known = (steps >= straggler.first_step) & (steps <= straggler.last_step)
        if straggler.intermittent:
            extra[row, known] = np.nan
        else:
            extra[row, known] = work[row, known] - robust.median(work[row, known])
    return extra


def _most_unusual(phases: dict[str, Floats], column: int) -> str:
    return max(phases, key=lambda phase: phases[phase][column] - robust.median(phases[phase]))
