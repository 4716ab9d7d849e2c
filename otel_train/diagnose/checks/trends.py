"""The check for steps that have got slower, for good or for a while."""

from collections.abc import Iterator

from otel_train.base.phases import WAIT_PHASES
from otel_train.diagnose import slower_module, wording
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.findings import Finding
from otel_train.diagnose.table.inspections import Inspection
from otel_train.diagnose.table.spells import Spell, comparable_stretches
from otel_train.diagnose.table.timings import Timings

_CHANGED = "Look at what changed at that step: the data, a schedule, or the machine's load."
_GROWS = (
    "Look for what grows with each step: a list, a cache, a graph that is kept, or hooks that are "
    "added again."
)


def long_enough(evidence: Evidence) -> bool:
    return bool(comparable_stretches(evidence.timings)) and not evidence.table.ranks.several_models


def slowdown(evidence: Evidence) -> Iterator[Finding]:
    """Describe the costliest slow spell. The cost is that of them all."""
    timings = evidence.timings
    spells = evidence.spells()
    if evidence.suspects:
        # In another phase, the ranks may only be waiting for a straggler.
        own = (*timings.trusted_phases(), *WAIT_PHASES)
        spells = [each for each in spells if _phase(each) in own]
    if not spells:
        return
    worst = max(spells, key=lambda each: each.extra_s.sum())
    phase, steps = _phase(worst), _steps(timings, worst.columns)
    over = worst.columns.stop < timings.columns
    before, peak = wording.duration(worst.before_s), wording.duration(worst.peak_s)
    now = "then" if over or worst.peak.stop < timings.columns else "take"
    text = (
        f"They took {before} at first, and {now} {peak}{' now' * (now == 'take')}, of which "
        f"{phase} added {wording.duration(worst.grown_s[phase])}. "
    )
    how = "came at once, at" if worst.sudden else "crept in from about"
    text += f"It {how} step {steps[0]:,}."
    if others := [_steps(timings, each.columns) for each in spells if each is not worst]:
        stretches = wording.listed([f"{each[0]:,} to {each[-1]:,}" for each in others])
        text += f" Steps {stretches} were slow too."
    grown_s = worst.grown_s[phase]
    slow_steps, earlier_steps = _steps(timings, worst.peak), _steps(timings, worst.before)
    yield Finding(
        kind="slowdown",
        summary=f"The steps were slower from step {steps[0]:,} to {steps[-1]:,}, in {phase}."
        if over
        else f"The steps have got slower, in {phase}.",
        evidence=text,
        advice=_CHANGED if worst.sudden else _GROWS,
        seconds_per_step=sum(float(each.extra_s.sum()) for each in spells) / timings.columns,
        phase=phase,
        first_step=steps[0],
        last_step=steps[-1],
        code=evidence.places((phase,), grown_s, steps=slow_steps, less=earlier_steps),
        module=slower_module.between(
            _nearest(evidence.inspections(range(slow_steps.start)), earlier_steps),
            _nearest(evidence.inspections(steps), slow_steps),
            phase,
            grown_s,
        ),
    )


def _nearest(found: list[Inspection], steps: range) -> list[Inspection]:
    """Return the inspections of these steps. They are rare, so else return the nearest step's."""
    away = [max(steps.start - each.step, each.step - steps[-1], 0) for each in found]
    least = min(away, default=0)
    return [each for each, distance in zip(found, away, strict=True) if distance == least]


def _phase(spell: Spell) -> str:
    return max(spell.grown_s, key=spell.grown_s.__getitem__)


def _steps(timings: Timings, columns: slice) -> range:
    return range(timings.first_steps[columns].min(), timings.last_steps[columns].max() + 1)
