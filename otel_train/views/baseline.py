"""Compares a run with an earlier one: whether it got slower, where, and what else differs."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import PurePath

import numpy as np

from otel_train.base.phases import STEP_PHASES
from otel_train.diagnose import robust, wording
from otel_train.diagnose.findings import REGRESSION, Finding
from otel_train.diagnose.stragglers import episodes
from otel_train.diagnose.table import sparse
from otel_train.diagnose.table.code import MOST_PLACES, CodePlace
from otel_train.views import setups
from otel_train.views.summary import RunReport

STANDARD_ERRORS = 4.0
LIKELY_ERRORS, LARGE_SHARE = 1.5, 1 / 3
"""Once a regression is sure, a phase that has much of it needs less proof. One stall has 1."""
TOLERANCE = 5.0
"""Percent more time for the same work."""


@dataclass(frozen=True, slots=True)
class Change:
    """One phase's mean seconds per iteration, on the rank where it decides the step's length."""

    before: float
    after: float
    rank: int | None
    significant: bool

    @property
    def seconds(self) -> float:
        return self.after - self.before


@dataclass(frozen=True, slots=True)
class Speed:
    """The rate by which two runs are compared."""

    unit: str
    """`tokens` or `samples` if both runs know that throughput, and otherwise `steps`."""
    before: float
    after: float
    """Each in a second."""
    slower_percent: float
    """How much more time the same work takes. It is negative for a faster run."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Comparison:
    base: RunReport
    run_id: str
    step_before: float
    step_after: float
    phases: dict[str, Change]
    slower: list[str]
    """The phases that take longer for the same work, worst first."""
    verdict: str
    speed: Speed | None
    regression: Finding | None
    doubt: str | None
    """Why it is not known whether there is a regression."""
    code: list[CodePlace]
    """Where the time has grown, each with what it has added to a step."""
    differences: dict[str, tuple[str, str]]


def compare(run: RunReport, base: RunReport, tolerance: float = TOLERANCE) -> Comparison:
    table, earlier = run.table, base.table
    enough = min(table.timed_steps, earlier.timed_steps) >= episodes.MIN_STEPS
    speed = _speed(run, base) if enough and table.step_s > 0 < earlier.step_s else None
    work = _work(run, base, speed) if speed else 1.0
    noise = 100 * STANDARD_ERRORS * math.hypot(_error(run), _error(base)) if speed else 0.0
    regressed = speed is not None and speed.slower_percent > max(tolerance, noise)
    large_s = LARGE_SHARE * (table.step_s - earlier.step_s * work) if regressed else math.inf
    smallest_s, phases = episodes.smallest_excess(earlier.step_s * work), {}
    for phase in (p for p in STEP_PHASES if p in table.means or p in earlier.means):
        (before, base_error, _), (after, error, rank) = earlier.level(phase), table.level(phase)
        errors = LIKELY_ERRORS if after - before * work >= large_s else STANDARD_ERRORS
        least = max(smallest_s, errors * math.hypot(base_error * work, error))
        phases[phase] = Change(before, after, rank, enough and abs(after - before * work) >= least)
    added_s = {p: each.after - each.before * work for p, each in phases.items() if each.significant}
    slower = sorted((p for p in added_s if added_s[p] > 0), key=lambda p: -added_s[p])
    code = _grown(run, base, slower, work, smallest_s)

    verdict, regression, doubt = "One of the runs has too few steps to compare.", None, None
    if speed is None:
        doubt = f"Too few steps to compare with run {base.run.id}."
    else:
        verdict = _verdict(run, base, speed, work, added_s)
        if regressed:
            regression = _regression(run, base, speed, verdict, slower, code)
        elif speed.slower_percent > tolerance:
            doubt = f"{_headline(base, speed)} But the steps vary too much to be sure; run more."
    return Comparison(
        base=base,
        run_id=base.run.id,
        step_before=earlier.step_s,
        step_after=table.step_s,
        phases=phases,
        slower=slower,
        verdict=verdict,
        speed=speed,
        regression=regression,
        doubt=doubt,
        code=code,
        differences=setups.differences(base.run.launches[-1], run.run.launches[-1]),
    )


def _speed(run: RunReport, base: RunReport) -> Speed:
    now, then = run.overview.throughput, base.overview.throughput
    rates = (
        ("tokens", then.tokens_per_second, now.tokens_per_second),
        ("samples", then.samples_per_second, now.samples_per_second),
        ("steps", 1 / base.table.step_s, 1 / run.table.step_s),
    )
    return next(Speed(unit, a, b, 100 * (a / b - 1)) for unit, a, b in rates if a and b)


def _work(run: RunReport, base: RunReport, speed: Speed) -> float:
    """Return how many times as much a step of this run does."""
    work = speed.after * run.table.step_s / (speed.before * base.table.step_s)
    return work if abs(work - 1) > 0.01 else 1.0


def _error(run: RunReport) -> float:
    """Return the standard error of the mean step, as a share of it."""
    table = next(x.table for x in run.run.launches[::-1] if x.table.steps > x.table.warm_up.columns)
    steps = robust.row_means(sparse.levelled(table.whole()).total(STEP_PHASES).T)
    return float(np.nanstd(steps) / math.sqrt(len(steps)) / run.table.step_s)


def _verdict(
    run: RunReport, base: RunReport, speed: Speed, work: float, added_s: dict[str, float]
) -> str:
    before, after = map(wording.duration, (base.table.step_s, run.table.step_s))
    text = f"A step went from {before} to {after}"
    text += "." if work == 1 else f", and has {work:.2f} times the {speed.unit}."
    for label, sign in (("Slower", 1), ("Faster", -1)):
        changed = sorted(
            (p for p in added_s if sign * added_s[p] > 0), key=lambda p: -abs(added_s[p])
        )
        parts = [f"{phase} by {wording.duration(abs(added_s[phase]))}" for phase in changed]
        if parts:
            text += f" {label}{'' if work == 1 else ' for that work'}: {', '.join(parts)}."
        elif sign > 0:
            text += " No phase got slower."
    if speed.unit != "steps":
        rates = map(wording.number, (speed.before, speed.after))
        text += " Throughput went from {} to {} {}/s.".format(*rates, speed.unit)
    return text


def _headline(base: RunReport, speed: Speed) -> str:
    return f"This run is {speed.slower_percent:.0f}% slower than run {base.run.id}."


def _regression(
    run: RunReport,
    base: RunReport,
    speed: Speed,
    evidence: str,
    slower: list[str],
    code: list[CodePlace],
) -> Finding:
    cost_s = run.table.step_s * (1 - speed.after / speed.before)
    return Finding(
        kind=REGRESSION,
        summary=_headline(base, speed),
        evidence=evidence,
        advice="Look at what differs between the two runs, which is listed below.",
        seconds_per_step=cost_s,
        phase=next(iter(slower), None),
        code=code,
        cost_seconds=cost_s * run.table.timed_steps,
    )


def _grown(
    run: RunReport, base: RunReport, phases: list[str], work: float, least_s: float
) -> list[CodePlace]:
    """Return the functions whose time has grown. Lines and folders may differ between the runs."""
    added_s: dict[tuple[str, str], float] = defaultdict(float)
    costliest: dict[tuple[str, str], CodePlace] = {}
    for phase in phases if base.overview.code else ():
        for each in run.overview.code.get(phase, ()):
            costliest.setdefault(key := (PurePath(each.file).name, each.function), each)
            added_s[key] += each.seconds_per_step
        for each in base.overview.code.get(phase, ()):
            added_s[PurePath(each.file).name, each.function] -= each.seconds_per_step * work
    grown = sorted((key for key in added_s if added_s[key] >= least_s), key=lambda k: -added_s[k])
    return [replace(costliest[key], seconds_per_step=added_s[key]) for key in grown[:MOST_PLACES]]
