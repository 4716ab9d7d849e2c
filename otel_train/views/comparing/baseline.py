"""Compares a run with earlier ones: whether its speed changed, where, and what else differs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from otel_train.base.phases import COMPUTING_PHASES, STEP_PHASES
from otel_train.diagnose import slower_module, wording
from otel_train.diagnose.findings import HEALTHY, REGRESSION, Finding, Statement, located
from otel_train.diagnose.stragglers import episodes
from otel_train.diagnose.table.code import MOST_PLACES, CodePlace, sentence
from otel_train.diagnose.table.timings import Timings
from otel_train.views.comparing import module_changes, noise, setups
from otel_train.views.comparing.module_changes import ModuleChange
from otel_train.views.summary import RunReport

STANDARD_ERRORS = 4.0
LIKELY_ERRORS, LARGE_SHARE = 1.5, 1 / 3
"""Once a regression is sure, a phase that has much of it needs less proof. One stall has 1."""
TOLERANCE = 5.0
"""Percent more time for the same work."""
LEAST_NEW = 0.05
"""Fewer calls of new modules may be chance, as with experts that the data chooses."""
LARGE, BLUNT = 20.0, 40.0
"""A slowdown within the noise passes, unless it has the first percent, or the noise the second."""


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
    own_percent: float
    """The same without the time that other programs had the cores. This is what is judged."""
    noise_percent: float
    """How much of that change a rerun of the same code could show."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Comparison:
    base: RunReport
    """Of several baselines, the one in the middle by speed."""
    run_id: str
    run_ids: list[str]
    """All baselines that had enough steps."""
    step_before: float
    step_after: float
    phases: dict[str, Change]
    slower: list[str]
    """The phases that take longer for the same work, worst first."""
    verdict: str
    speed: Speed | None
    regression: Finding | None
    faster: bool
    doubt: str | None
    """Why it is not known whether there is a regression."""
    statement: Statement | None
    """What the verdict says, unless there is a doubt."""
    code: list[CodePlace]
    """Where the time has grown, with what it adds to a step. In a faster run, where it fell."""
    modules: list[ModuleChange]
    setup: setups.Setups


def compare(run: RunReport, *bases: RunReport, tolerance: float = TOLERANCE) -> Comparison:
    """The baselines are runs of the same code, so their spread is noise."""
    usable = [each for each in bases if _has_steps(each)]
    base, speed = _speed(run, usable) if usable and _has_steps(run) else (bases[0], None)
    work = load = 1.0
    sure = 0
    if speed is not None:
        work, load = _work(run, base, speed.after / speed.before), _load(speed)
        if _percent(speed) > max(tolerance, speed.noise_percent):
            sure = 1 if speed.own_percent > 0 else -1
    phases = _phases(run, base, speed, work * load, sure)
    # Changes are told as on the less busy machine, so that none exceeds the time that it had.
    calm = 1 / max(load, 1)
    significant = {phase: change for phase, change in phases.items() if change.significant}
    added_s = {p: calm * (c.after - c.before * work * load) for p, c in significant.items()}
    slower = sorted((p for p in added_s if added_s[p] > 0), key=lambda p: -added_s[p])
    sign = -1 if sure < 0 else 1
    changed = [p for p in added_s if sign * added_s[p] > 0]
    code = _changed_code(run, base, changed, work * load, sign)
    code = [replace(each, seconds_per_step=calm * each.seconds_per_step) for each in code]
    setup = setups.compare(base.run.launches[-1], run.run.launches[-1])

    regression = doubt = said = None
    if speed is None:
        verdict = "One of the runs has too few steps to compare."
        doubt = f"Too few steps to compare with run {base.run.id}."
    else:
        verdict = _verdict(run, base, speed, work, added_s)
        if len(usable) > 1:
            verdict += f" Run {base.run.id} is the middle one of {len(usable)} baselines."
        headline, noise_text = _headline(base, speed), f"the noise of {speed.noise_percent:.0f}%"
        more = "To see smaller changes, run more steps, or repeat --baseline with reruns of it."
        sizes = [replace(each, seconds_per_step=abs(each.seconds_per_step)) for each in code]
        if sure > 0:
            regression = _regression(run, speed, f"{headline}.", verdict, slower, code, setup)
            regression = replace(regression, module=_slower_module(run, base, added_s, work))
            lines = located(regression.module, sentence(sizes, "a step more than before"))
            said = replace(regression.statement(), status=REGRESSION, code=lines)
        elif sure < 0:
            module = _slower_module(base, run, {p: -s for p, s in added_s.items()}, work)
            lines = located(module, sentence(sizes, "a step less than before"))
            said = Statement(HEALTHY, f"{headline}.", verdict, code=lines)
        elif speed.own_percent > tolerance and (
            speed.own_percent >= LARGE or speed.noise_percent >= BLUNT
        ):
            doubt = f"{headline}, but {noise_text} is too high to be sure. {more}"
        elif speed.noise_percent > tolerance:
            said = Statement(HEALTHY, f"{headline}, which is within {noise_text}.", verdict, more)
        else:
            within = f"{headline}, which is within the tolerance of {tolerance:g}%."
            said = Statement(HEALTHY, within, verdict)
    return Comparison(
        base=base,
        run_id=base.run.id,
        run_ids=[each.run.id for each in usable],
        step_before=base.table.step_s,
        step_after=run.table.step_s,
        phases=phases,
        slower=slower,
        verdict=verdict,
        speed=speed,
        regression=regression,
        faster=sure < 0,
        doubt=doubt,
        statement=said,
        code=code,
        modules=module_changes.changed(run.costs, base.costs),
        setup=setup,
    )


def _has_steps(run: RunReport) -> bool:
    return run.table.timed_steps >= episodes.MIN_STEPS and run.table.step_s > 0


def _timings(run: RunReport) -> Timings:
    tables = (each.table for each in run.run.launches[::-1])
    return next(each for each in tables if each.steps > each.warm_up.columns).whole()


def _speed(run: RunReport, bases: Sequence[RunReport]) -> tuple[RunReport, Speed]:
    """Return the middle baseline, and the run's speed against it."""
    runs = [run, *bases]
    by_unit = {
        "tokens": [each.overview.throughput.tokens_per_second or 0.0 for each in runs],
        "samples": [each.overview.throughput.samples_per_second or 0.0 for each in runs],
        "steps": [1 / each.table.step_s for each in runs],
    }
    unit, rates = next(each for each in by_unit.items() if all(each[1]))
    paces = [noise.Pace(_timings(each)) for each in runs]

    def against(base: int) -> list[noise.Run]:
        return [
            noise.Run(pace, math.log(rates[base] / rate / pace.load(paces[base])))
            for pace, rate in zip(paces, rates, strict=True)
        ]

    order = sorted(range(1, len(runs)), key=[each.slower for each in against(1)].__getitem__)
    judged = against(middle := order.pop(len(order) // 2))
    alike = _work(run, runs[middle], rates[0] / rates[middle]) == 1
    limit = noise.limit(judged[0], [judged[at] for at in (middle, *order)], same_work=alike)
    if alike and (by_code := _by_modules(run, runs[middle], judged[0].slower)) > LEAST_NEW:
        limit = min(limit, max(0.0, abs(judged[0].slower) - by_code))
    percents = (100 * math.expm1(each) for each in (judged[0].slower, min(limit, 10.0)))
    before, after = rates[middle], rates[0]
    return runs[middle], Speed(unit, before, after, 100 * (before / after - 1), *percents)


def _by_modules(run: RunReport, base: RunReport, slower: float) -> float:
    """Return how much of that logarithm is due to modules that only one of the runs calls."""
    gone, new = (module_changes.new_share(a.costs, b.costs) for a, b in ((base, run), (run, base)))
    return math.copysign(1, slower) * math.log(max(1 - gone, 1e-9) / max(1 - new, 1e-9))


def _slower_module(
    run: RunReport, base: RunReport, added_s: dict[str, float], work: float
) -> str | None:
    """With other work in a step, every module has another time."""
    grown_s = sum(seconds for seconds in added_s.values() if seconds > 0)
    phases = [phase for phase in COMPUTING_PHASES if added_s.get(phase, 0) > 0]
    if work != 1 or not phases:
        return None
    return slower_module.slower(base.costs.modules, run.costs.modules, phases, grown_s)


def _work(run: RunReport, base: RunReport, faster: float) -> float:
    """Return how many times as much a step of this run does, given the ratio of their rates."""
    work = faster * run.table.step_s / base.table.step_s
    return work if abs(work - 1) > 0.01 else 1.0


def _percent(speed: Speed) -> float:
    """Return how much more time a slower run takes, or how much more work a faster one does."""
    ratio = 1 + speed.own_percent / 100
    return 100 * (max(ratio, 1 / ratio) - 1)


def _phases(
    run: RunReport, base: RunReport, speed: Speed | None, scale: float, sure: int
) -> dict[str, Change]:
    """Take the baseline's times `scale` times as expected. `sure` is the sign of a sure change."""
    table, earlier, phases = run.table, base.table, {}
    judged = speed is not None and not any(each.overview.untimed for each in (run, base))
    large_s = LARGE_SHARE * abs(table.step_s - earlier.step_s * scale) if sure else math.inf
    drift = speed.noise_percent / 100 if speed and not sure else 0.0
    for phase in (p for p in STEP_PHASES if p in table.means or p in earlier.means):
        (before, base_error, _), (after, error, rank) = earlier.level(phase), table.level(phase)
        added_s = after - before * scale
        errors = LIKELY_ERRORS if sure * added_s >= large_s else STANDARD_ERRORS
        least_s = max(
            episodes.smallest_excess(earlier.step_s * scale),
            errors * math.hypot(base_error * scale, error),
            drift * before * scale,
        )
        phases[phase] = Change(before, after, rank, judged and abs(added_s) >= least_s)
    return phases


def _verdict(
    run: RunReport, base: RunReport, speed: Speed, work: float, added_s: dict[str, float]
) -> str:
    before, after = map(wording.duration, (base.table.step_s, run.table.step_s))
    text = f"A step went from {before} to {after}"
    text += "." if work == 1 else f", and has {work:.2f} times the {speed.unit}."
    basis = "" if work == 1 else " for that work"
    if load := _load(speed) - 1:
        longer = f"{'this run' if load > 0 else 'the baseline'} {max(load, -load / (1 + load)):.0%}"
        text += f" Waits for a core made {longer} slower."
        basis += " beyond that"
    largest_first = dict(sorted(added_s.items(), key=lambda each: -abs(each[1])))
    text = " ".join([text, *wording.slower_and_faster(largest_first, basis)])
    if speed.unit != "steps":
        rates = map(wording.number, (speed.before, speed.after))
        text += " Throughput went from {} to {} {}/s.".format(*rates, speed.unit)
    return text


def _load(speed: Speed) -> float:
    """Return how many times longer other programs made this run's steps than the baseline's."""
    return round((100 + speed.slower_percent) / (100 + speed.own_percent), 6)


def _headline(base: RunReport, speed: Speed) -> str:
    change = wording.speed_change(_percent(speed), slower=speed.own_percent > 0)
    opening = "This run" if _load(speed) == 1 else "Without waits for a core, this run"
    return f"{opening} is {change} run {base.run.id}"


def _regression(
    run: RunReport,
    speed: Speed,
    headline: str,
    evidence: str,
    slower: list[str],
    code: list[CodePlace],
    setup: setups.Setups,
) -> Finding:
    cost_s = run.table.step_s * speed.own_percent / (100 + speed.own_percent)
    advice = f"Look at what differs between the two runs: {', '.join(setup.differences)}."
    nothing = (
        "Nothing that we record differs. Look at the data, the environment variables and code "
        "outside git. If those are the same too, give both runs as --baseline from now on."
    )
    return Finding(
        kind=REGRESSION,
        summary=headline,
        evidence=evidence,
        advice=advice if setup.differences else nothing,
        seconds_per_step=cost_s,
        phase=next(iter(slower), None),
        code=code,
        cost_seconds=cost_s * run.table.timed_steps,
    )


def _changed_code(
    run: RunReport, base: RunReport, phases: list[str], scale: float, sign: int
) -> list[CodePlace]:
    """Return the functions whose time has grown or, with a `sign` of -1, fallen. Each phase counts
    on the rank that its change is of. Lines and folders may differ between the runs."""
    added_s: dict[tuple[str, str], float] = defaultdict(float)
    costliest: dict[tuple[str, str], CodePlace] = {}
    sides = [(run, 1.0), (base, -scale)][::sign]
    for phase in phases if base.overview.code and run.overview.code else ():
        for side, factor in sides:
            for each in side.overview.code_on(side.table.level(phase)[2]).get(phase, ()):
                costliest.setdefault(key := (PurePath(each.file).name, each.function), each)
                added_s[key] += factor * each.seconds_per_step
    least_s = episodes.smallest_excess(base.table.step_s * scale)
    found = sorted(
        (k for k in added_s if sign * added_s[k] >= least_s), key=lambda k: -abs(added_s[k])
    )
    return [replace(costliest[key], seconds_per_step=added_s[key]) for key in found[:MOST_PLACES]]
