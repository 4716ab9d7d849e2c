"""Checks for steps that took far longer than usual: single ones, and patterns of them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import HOST_PHASES, WAIT_PHASES, WORK_PHASES
from otel_train.diagnose import robust, wording
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.findings import Finding, Stall
from otel_train.diagnose.patterns import Pattern
from otel_train.diagnose.robust import Floats
from otel_train.diagnose.table.losses import least_stall_s, length

MOST_STALLS = 5
UNLIKE = 3
"""A stall this many times as long as those of its pattern is also listed alone."""


def stalls(evidence: Evidence) -> Iterator[Stall]:
    """Find the longest steps in which some rank worked, or every rank waited, for much longer."""
    timings = evidence.single_steps
    views = [
        (phases, _beyond_usual(evidence, phases))
        for phases in (timings.trusted_phases(), timings.visible(WORK_PHASES))
    ]
    # Only a wait that every rank sits through is nobody's work: the network's, for example.
    waiting = WAIT_PHASES + timings.hidden_phases()
    waits = timings.total(waiting)
    shared = waits.min(axis=0) - robust.median(waits.min(axis=0))
    views.append((waiting, np.broadcast_to(shared, waits.shape)))
    longest = np.fmax(robust.column_maxima(views[1][1]), shared)
    for pattern in evidence.patterns:
        alike = np.isin(timings.first_steps, pattern.steps) & (longest < UNLIKE * pattern.seconds)
        longest[alike] = 0
    compiling = robust.column_maxima(timings[schema.COMPILE])
    if np.count_nonzero(compiling > 0) > 1:
        longest -= compiling
    # By the steps around it, or a job that has slowed down would stall in each one.
    usual = robust.local_medians(length(timings))
    longest -= np.fmax(0, usual - evidence.step_s) * (not evidence.suspects)
    columns = np.flatnonzero(longest >= least_stall_s(evidence.step_s))
    for column in columns[np.argsort(-longest[columns])][:MOST_STALLS]:
        enough = longest[column] / 2
        phases, extra = next(view for view in views if (view[1][:, column] >= enough).any())
        row = np.nanargmax(extra[:, column])
        unusual = {p: timings[p][row, column] - robust.median(timings[p][row]) for p in phases}
        ranks = timings.ranks.numbers[extra[:, column] >= enough].tolist()
        phase, step = max(unusual, key=unusual.__getitem__), int(timings.first_steps[column])
        seconds, when = float(extra[row, column]), frozenset({step})
        during = (phase, schema.COMPILE)
        code = evidence.places(during, seconds, steps=when, ranks=ranks, beyond_usual=True)
        yield Stall(ranks=ranks, phase=phase, step=step, seconds=seconds, code=code)


def periodic_stall(evidence: Evidence) -> Iterator[Finding]:
    for pattern in evidence.patterns:
        if pattern.each_epoch:
            yield _finding(evidence, pattern, "periodic_stall", "at the start of each epoch")
        elif pattern.period:
            yield _finding(evidence, pattern, "periodic_stall", f"every {pattern.period:,} steps")


def frequent_stalls(evidence: Evidence) -> Iterator[Finding]:
    for pattern in evidence.patterns:
        if not (pattern.each_epoch or pattern.period):
            yield _finding(evidence, pattern, "frequent_stalls", "again and again")


def _finding(evidence: Evidence, pattern: Pattern, kind: str, when: str) -> Finding:
    where = f" on {wording.ranks(pattern.ranks)}" if pattern.ranks else ""
    steps = frozenset(pattern.steps.tolist())
    each_s = pattern.seconds * pattern.stalls / len(steps)
    # Workers start in `iter(loader)`, which no phase covers, and the first fetch waits for them.
    phases = (pattern.phase, *(HOST_PHASES if pattern.each_epoch else ()))
    places = evidence.places(phases, each_s, steps=steps, ranks=pattern.ranks, beyond_usual=True)
    scale = pattern.seconds_per_step / each_s
    return Finding(
        kind=kind,
        summary=f"Training stalls {when}, in {pattern.phase}.",
        evidence=f"{wording.count(pattern.stalls, 'stall')}{where} took "
        f"{wording.duration(pattern.seconds * pattern.stalls)}, {pattern.phase_share:.0%} of it in "
        f"{pattern.phase}. That is {wording.duration(pattern.seconds)} each, and "
        f"{wording.duration(pattern.seconds_per_step)} in the average step.",
        advice=_advice(pattern),
        seconds_per_step=pattern.seconds_per_step,
        ranks=pattern.ranks,
        phase=pattern.phase,
        first_step=int(pattern.steps[0]),
        last_step=int(pattern.steps[-1]),
        code=[replace(each, seconds_per_step=each.seconds_per_step * scale) for each in places],
    )


def _advice(pattern: Pattern) -> str:
    if pattern.each_epoch and pattern.phase in HOST_PHASES:
        return (
            "Give the DataLoader persistent_workers=True, so that its workers start and open their "
            "data only once. If it has that, or no workers, move the code that runs once an epoch."
        )
    if pattern.phase == schema.DATALOADING:
        return (
            "Some batches take far longer to load. Read ahead with more num_workers or a larger "
            "prefetch_factor, or copy the data to a local disk."
        )
    if pattern.phase in WAIT_PHASES:
        return "Every rank waits in these steps. Look at the network, and at their collectives."
    if pattern.period or pattern.each_epoch:
        return "Do that work less often, or in a background thread or process."
    return "Take what blocks there, such as a write to a disk or a server, out of the step."


def _beyond_usual(evidence: Evidence, phases: tuple[str, ...]) -> Floats:
    """Return each step's work beyond its rank's usual, which for a straggler is to be slow."""
    whole, steps = evidence.timings, evidence.single_steps.first_steps
    work = evidence.single_steps.total(phases)
    extra: Floats = work - robust.row_medians(work)[:, None]
    for suspect in evidence.suspects:
        row, episode = suspect.row, suspect.episode
        slow = (steps >= whole.first_steps[episode.first]) & (
            steps <= whole.last_steps[episode.last]
        )
        usual = np.nan if episode.intermittent else robust.median(work[row, slow])
        extra[row, slow] = work[row, slow] - usual
    return extra
