"""The ranks that are worth a line: those that the verdict names, then those that work longest."""

import functools
import heapq
from typing import NamedTuple

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import WAIT_PHASES, WORK_PHASES
from otel_train.diagnose import robust, wording
from otel_train.diagnose.failures import progress
from otel_train.diagnose.failures.blame import BUSY, MISMATCH, SILENT
from otel_train.diagnose.failures.failure import EXCEPTION
from otel_train.diagnose.robust import Floats
from otel_train.diagnose.table import code
from otel_train.diagnose.table.table import StepTable
from otel_train.diagnose.table.timings import Timings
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


def rank_lines(summary: RunReport, latest: Timings) -> list[RankLine]:
    """Return the lines of the last launch, whose last few steps are `latest`."""
    latest = _shared_steps(latest)
    launch, work = summary.run.launches[-1], _work_by_phase(latest)
    totals = zip(latest.ranks.numbers.tolist(), np.sum([*work.values()], axis=0).flat, strict=False)
    work_s = {rank: float(seconds) for rank, seconds in totals if seconds > 0}
    troubles, blamed = _troubles(summary), summary.blamed_ranks(launch.table.last_step - CODE_STEPS)
    hosts = {rank: each.host for rank, each in launch.progress.items()}

    def order(rank: int) -> tuple[bool, float, int]:
        return rank not in blamed, -work_s.get(rank, 0.0), rank

    lines = []
    for rank in heapq.nsmallest(MOST_LINES, hosts.keys() | troubles.keys(), key=order):
        own, doing = "-", "no recent step" if latest.columns else "starting"
        if rank in work_s:
            own, doing = wording.duration(work_s[rank]), _activity(launch.table, latest, work, rank)
        host = hosts.get(rank, "unknown")
        lines.append(RankLine(rank, host, own, troubles.get(rank, doing), rank in blamed))
    return lines


def _shared_steps(latest: Timings) -> Timings:
    """Keep the ranks that have most of these steps, and the steps that all of those have.

    Means of different steps would make a rank look slow when the whole job has slowed down.
    """
    present = ~np.isnan(latest[schema.OTHER])
    counts = present.sum(axis=1)
    rows = np.flatnonzero(2 * counts > counts.max(initial=0))
    shared = np.flatnonzero(present[rows].all(axis=0))
    return latest.of_rows(rows).select(shared) if shared.size else latest


def _work_by_phase(latest: Timings) -> dict[str, Floats]:
    """Return each rank's mean time in the phases that hold no waits for other ranks."""
    waits_known = latest.recorded(WAIT_PHASES) or len(latest.ranks.numbers) == 1
    phases = latest.visible(WORK_PHASES) if waits_known else latest.trusted_phases()
    return {name: robust.row_means(latest[name]) for name in phases if latest.recorded((name,))}


def _troubles(summary: RunReport) -> dict[int, str]:
    """Return what has become of the ranks that do not train."""
    launch, troubles = summary.run.launches[-1], dict[int, str]()
    alarms = {each.rank: each for each in sorted(launch.alarms, key=lambda each: each.since_s)}
    for hang in summary.hangs[: summary.open_hangs]:
        for alarm in (alarms[rank] for rank in hang.waiting if rank in alarms):
            troubles[alarm.rank] = f"waits in {alarm.phase}"
        for each in hang.culprits:
            where = f": {each.code[0]}" if each.code else ""
            troubles[each.rank] = {
                SILENT: "raises no alarm, while the others wait",
                BUSY: f"takes long in {each.phase}{where}",
                MISMATCH: f"in {each.operation or each.phase}, unlike its peers{where}",
            }.get(each.kind, f"stuck in {each.phase}{where}")
    for rank, known in launch.progress.items():
        if known.silent and summary.state == progress.SILENT:
            gone = "gone" if known.exists is False else "silent"
            troubles[rank] = f"{gone}; before: {troubles[rank]}" if rank in troubles else gone
    for failure in summary.endings[0].failures:
        if failure.lost_peer:
            troubles[failure.rank] = "failed in a collective"
        elif failure.kind == EXCEPTION:
            troubles[failure.rank] = f"failed: {failure.message[:200]}"
        elif failure.signal is not None:
            troubles[failure.rank] = f"stopped by {failure.signal}"
    return troubles


def _activity(table: StepTable, latest: Timings, work: dict[str, Floats], rank: int) -> str:
    """Name the phase in which a rank lags its peers, or else its longest, and that phase's code."""
    place = int(np.searchsorted(latest.ranks.numbers, rank))
    peers = latest.ranks.stages == latest.ranks.stages[place]
    peers[place] = False
    own = {name: float(means[place]) for name, means in work.items()}
    excess = {name: own[name] - robust.median(work[name][peers]) for name in own if peers.any()}
    lags = max(excess.values(), default=0.0) >= LEAST_EXCESS * latest.mean_step_s() > 0
    phase = max(own, key=(excess if lags else own).__getitem__)
    text = f"{phase} {'+' * lags}{wording.duration((excess if lags else own)[phase])}"
    return text + _where(table.code, table.last_step, rank, phase)


@functools.lru_cache(4 * MOST_LINES)
def _where(samples: code.Code, last_step: int, rank: int, phase: str) -> str:
    """Name the costliest place. This parses all of a rank's notes, so the answer is cached."""
    costs = samples.costs([rank], range(last_step - CODE_STEPS, last_step + 1), [phase])
    places = code.costliest(costs, sum(costs.values()))
    return f": {places[0]}" if places else ""
