"""Say which phase got slower between two runs."""

import math
from dataclasses import dataclass

from otel_train import schema
from otel_train.diagnose import episodes, wording
from otel_train.report.phases import PhaseTable

STANDARD_ERRORS = 4.0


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
class Comparison:
    run_id: str
    step_before: float
    step_after: float
    phases: dict[str, Change]
    slower: list[str]
    """Worst first."""
    verdict: str


def compare(table: PhaseTable, base: PhaseTable, base_id: str) -> Comparison:
    enough = min(table.timed_steps, base.timed_steps) >= episodes.MIN_STEPS
    smallest_s, phases = episodes.smallest_excess(base.step_s), {}
    for phase in (p for p in schema.STEP_PHASES if p in table.means or p in base.means):
        (before, base_error, _), (after, error, rank) = base.level(phase), table.level(phase)
        least = max(smallest_s, STANDARD_ERRORS * math.hypot(base_error, error))
        phases[phase] = Change(before, after, rank, enough and abs(after - before) >= least)
    changed = sorted((p for p in phases if phases[p].significant), key=lambda p: -phases[p].seconds)
    slower = [phase for phase in changed if phases[phase].seconds > 0]

    steps = f"from {wording.duration(base.step_s)} to {wording.duration(table.step_s)}"
    verdict = f"A step went {steps}. "
    if not enough:
        verdict = "One of the runs has too few steps to compare."
    elif slower:
        verdict += f"Slower: {', '.join(_describe(p, phases[p]) for p in slower)}."
    else:
        verdict += "No phase got slower."
    if faster := [phase for phase in reversed(changed) if phase not in slower]:
        verdict += f" Faster: {', '.join(_describe(p, phases[p]) for p in faster)}."
    return Comparison(base_id, base.step_s, table.step_s, phases, slower, verdict)


def _describe(phase: str, change: Change) -> str:
    return f"{phase} by {wording.duration(abs(change.seconds))}"
