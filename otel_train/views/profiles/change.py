"""Compares a profile with an earlier one, by its steps and by operator."""

from dataclasses import dataclass, replace

from otel_train.diagnose import wording
from otel_train.diagnose.findings import HEALTHY, REGRESSION, Finding, Statement
from otel_train.diagnose.profiles.profile import Cost, Profile

LEAST_STEPS = 3
LARGE = 20.0
"""With fewer steps the noise is unknown, and only a change of this many percent is sure."""
LEAST_SHARE = 0.01


@dataclass(frozen=True, slots=True)
class OperatorChange:
    """Each figure is for one step, or for the whole profile if that marks no steps."""

    name: str
    before: float
    after: float
    calls_before: float
    calls_after: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Change:
    baseline: str
    step_before: float
    step_after: float
    operators: list[OperatorChange]
    """The largest change first."""
    verdict: str
    statement: Statement | None = None
    doubt: str | None = None
    regression: Finding | None = None
    faster: bool = False


def compare(after: Profile, before: Profile, baseline: str, tolerance: float) -> Change:
    operators = _operators(after, before)
    unit = "A step" if after.steps and before.steps else "The profile"
    lengths = map(wording.duration, (before.step_s, after.step_s))
    verdict = "{} went from {} to {}.".format(unit, *lengths)
    added_s = {each.name[:60]: each.after - each.before for each in operators[:3]}
    for name, (old_s, new_s) in {
        "the DataLoader": (before.loader_s, after.loader_s),
        "collectives": (before.waiting_s, after.waiting_s),
    }.items():
        added_s[name] = after.per_step(new_s) - before.per_step(old_s)
    large_s = {name: s for name, s in added_s.items() if abs(s) > LEAST_SHARE * before.step_s}
    verdict = " ".join([verdict, *wording.slower_and_faster(large_s)])
    change = Change(
        baseline=baseline,
        step_before=before.step_s,
        step_after=after.step_s,
        operators=operators,
        verdict=verdict,
    )
    if why := _unlike(after, before, operators):
        return replace(change, doubt=f"The speed cannot be compared with {baseline}, as {why}.")
    quick, slow = sorted((before, after), key=lambda each: each.step_s)
    percent = 100 * (slow.step_s / quick.step_s - 1)
    headline = f"This profile is {wording.speed_change(percent, slower=slow is after)} {baseline}"
    if percent <= tolerance:
        within = f"{headline}, which is within the tolerance of {tolerance:g}%."
        return replace(change, statement=Statement(HEALTHY, within, verdict))
    if not _is_sure(quick, slow, percent):
        return replace(change, doubt=f"{headline}, but that may be noise. Profile more steps.")
    if slow is before:
        return replace(change, statement=Statement(HEALTHY, f"{headline}.", verdict), faster=True)
    regression = Finding(
        kind=REGRESSION,
        summary=f"{headline}.",
        evidence=verdict,
        advice="Check that both had the same batch size and the same options of the profiler.",
        seconds_per_step=after.step_s - before.step_s if after.steps else None,
        cost_seconds=(after.step_s - before.step_s) * max(after.steps, 1),
    )
    said = replace(regression.statement(), status=REGRESSION)
    return replace(change, statement=said, regression=regression)


def _operators(after: Profile, before: Profile) -> list[OperatorChange]:
    """Take the kernels instead, if a profile has no operators."""

    def by_name(profile: Profile) -> dict[str, tuple[float, float]]:
        costs: list[Cost] = (
            profile.operators if after.operators and before.operators else profile.kernels
        )
        return {e.name: (profile.per_step(e.seconds), profile.per_step(e.calls)) for e in costs}

    old, new, absent = by_name(before), by_name(after), (0.0, 0.0)
    pairs = ((name, old.get(name, absent), new.get(name, absent)) for name in old | new)
    changes = (OperatorChange(name, a[0], b[0], a[1], b[1]) for name, a, b in pairs)
    return sorted(changes, key=lambda each: -abs(each.after - each.before))


def _unlike(after: Profile, before: Profile, operators: list[OperatorChange]) -> str | None:
    if not (after.step_s and before.step_s):
        return "one of them is empty"
    if (after.gpu is None) != (before.gpu is None):
        return "only one of them has a GPU's events"
    same_calls = sum(each.calls_before == each.calls_after for each in operators)
    if not (after.steps and before.steps) and 2 * same_calls <= len(operators):
        return "their work differs and is not marked as steps. Call the profiler's step()"
    return None


def _is_sure(quick: Profile, slow: Profile, percent: float) -> bool:
    """With enough steps, each of one must be longer than each of the other."""
    if min(quick.steps, slow.steps) < LEAST_STEPS:
        return percent >= LARGE
    # The first step pays for the profiler's start, and the host may run ahead of the GPU.
    short, long = (
        [length * p.seconds / max(sum(p.step_lengths_s), 1e-9) for length in p.step_lengths_s[1:]]
        for p in (quick, slow)
    )
    return min(long) > max(short)
