"""The ranks that are worth a line: those that the verdict names, then those that work longest."""

import functools
import heapq
from typing import NamedTuple

import numpy as np

from otel_train.diagnose import robust, wording
from otel_train.diagnose.failures import progress
from otel_train.diagnose.failures.blame import MISMATCH, SILENT, Hang
from otel_train.diagnose.failures.deaths import EXCEPTION, SIGNAL
from otel_train.diagnose.table import code
from otel_train.store.reader.launch import Launch
from otel_train.views.follow.recent import RecentSteps
from otel_train.views.summary import RunReport

MOST_LINES = 8
LEAST_EXCESS = 0.05
"""Of a step. Less than this beyond its peers is not what a rank should be known for."""
CODE_STEPS = 250
"""Samples of the stack come in batches of up to this many steps, so later than the steps."""


class RankLine(NamedTuple):
    rank: int
    host: str
    work: str
    """Its own work in a step, without waits for others."""
    doing: str
    blamed: bool
    """Only the verdict blames: some rank is always the slowest."""


def rank_lines(summary: RunReport, steps: RecentSteps, hangs: list[Hang]) -> list[RankLine]:
    launch = summary.run.launches[-1]
    places = {rank: place for place, rank in enumerate(steps.ranks.numbers.tolist())}
    work = sum((steps.phases[name] for name in steps.work), np.zeros(len(places)))
    work_s = dict(zip(places, work.tolist(), strict=True))
    troubles, culprits = _troubles(summary, hangs)
    # A straggler of an earlier launch may be another machine now, and one that has recovered is
    # no longer of interest here.
    first_step = launch.table.last_step - CODE_STEPS
    slow = {(s.rank, s.host) for s in summary.diagnosis.stragglers if s.last_step >= first_step}
    hosts = {rank: each.host for rank, each in launch.progress.items()}
    blamed = culprits or {rank for rank, host in slow if hosts.get(rank) == host}

    def order(rank: int) -> tuple[bool, float, int]:
        return rank not in blamed, -work_s.get(rank, 0.0), rank

    lines = []
    for rank in heapq.nsmallest(MOST_LINES, hosts.keys() | troubles.keys(), key=order):
        doing = troubles.get(rank) or _activity(launch, steps, rank, places.get(rank))
        own = wording.duration(work_s[rank]) if work_s.get(rank) else "-"
        lines.append(RankLine(rank, hosts.get(rank, "unknown"), own, doing, rank in blamed))
    return lines


def _troubles(summary: RunReport, hangs: list[Hang]) -> tuple[dict[int, str], set[int]]:
    """Return what has become of the ranks that do not train, and which of them are the cause."""
    launch, troubles, culprits = summary.run.launches[-1], dict[int, str](), set[int]()
    alarms = {each.rank: each for each in sorted(launch.alarms, key=lambda each: each.since_s)}
    for hang in hangs:
        for alarm in (alarms[rank] for rank in hang.waiting if rank in alarms):
            troubles[alarm.rank] = f"waits in {alarm.phase}"
        for each in hang.culprits:
            where = f": {each.code[0]}" if each.code else ""
            troubles[each.rank] = {
                SILENT: "raises no alarm, while the others wait",
                MISMATCH: f"in {each.operation or each.phase}, unlike its peers{where}",
            }.get(each.kind, f"stuck in {each.phase}{where}")
            culprits.add(each.rank)
    for rank, known in launch.progress.items():
        if known.silent and summary.state == progress.SILENT:
            gone = "gone" if known.exists is False else "silent"
            troubles[rank] = f"{gone}; before: {troubles[rank]}" if rank in troubles else gone
    failures = summary.endings[0].failures
    for failure in failures:
        if failure.lost_peer:
            troubles[failure.rank] = "failed in a collective"
        elif failure.kind in (EXCEPTION, SIGNAL):
            verb = "failed:" if failure.kind == EXCEPTION else "stopped by"
            troubles[failure.rank] = f"{verb} {failure.message[:200]}"
    if not culprits and failures and not failures[0].lost_peer:
        first = failures[0]
        alike = [f.rank for f in failures if (f.kind, f.lost_peer) == (first.kind, False)]
        # What befalls the whole job is no rank's fault.
        culprits = {first.rank} if len(alike) < launch.world_size else set()
    return troubles, culprits


def _activity(launch: Launch, steps: RecentSteps, rank: int, place: int | None) -> str:
    """Name the phase in which it lags its peers or else its longest, and the code of that."""
    if place is None or not steps.work:
        return "no recent step" if steps.steps else "starting"
    peers = steps.ranks.stages == steps.ranks.stages[place]
    peers[place] = False
    own = {name: float(steps.phases[name][place]) for name in steps.work}
    excess = {n: own[n] - robust.median(steps.phases[n][peers]) for n in own if peers.any()}
    step_s = sum(float(means[place]) for means in steps.phases.values())
    lags = max(excess.values(), default=0.0) >= LEAST_EXCESS * step_s > 0
    phase = max(own, key=(excess if lags else own).__getitem__)
    text = f"{phase} {'+' * lags}{wording.duration((excess if lags else own)[phase])}"
    return text + _where(launch.table.code, launch.table.last_step, rank, phase)


@functools.lru_cache(4 * MOST_LINES)
def _where(samples: code.Code, last_step: int, rank: int, phase: str) -> str:
    """It parses all of a rank's notes, so it is done once for each verdict."""
    costs = samples.costs([rank], range(last_step - CODE_STEPS, last_step + 1), [phase])
    places = code.costliest(costs, sum(costs.values()))
    return f": {places[0]}" if places else ""
