"""Say which phase got slower between two runs."""

import math
from dataclasses import dataclass

from otel_train import schema
from otel_train.diagnose import episodes, wording
from otel_train.report.phases import PhaseTable
from otel_train.report.run import Run

STANDARD_ERRORS = 4.0


@dataclass(frozen=True, kw_only=True, slots=True)
class Change:
    """One phase's mean seconds per iteration, on the rank where it decides the step's length."""

    before: float
    after: float
    rank: int | None
    significant: bool

    @property
    def seconds(self) -> float:
        return self.after - self.before


@dataclass(frozen=True, kw_only=True, slots=True)
class Comparison:
    run_id: str
    step_before: float
    step_after: float
    phases: dict[str, Change]
    slower: list[str]
    """Worst first."""
    verdict: str


@dataclass(frozen=True, slots=True)
class _Level:
    mean: float = 0.0
    error: float = 0.0
    rank: int | None = None


def compare(run: Run, table: PhaseTable, base: Run, base_table: PhaseTable) -> Comparison:
    step_before, step_after = base_table.step_s(), table.step_s()
    enough = min(_timed_steps(run), _timed_steps(base)) >= episodes.MIN_STEPS
    phases = {}
    for phase in schema.STEP_PHASES:
        if phase in table.means or phase in base_table.means:
            before, after = _level(base, base_table, phase), _level(run, table, phase)
            least = max(
                episodes.smallest_excess(step_before),
                STANDARD_ERRORS * math.hypot(before.error, after.error),
            )
            phases[phase] = Change(
                before=before.mean,
                after=after.mean,
                rank=after.rank,
                significant=enough and abs(after.mean - before.mean) >= least,
            )
    changed = sorted((p for p in phases if phases[p].significant), key=lambda p: -phases[p].seconds)
    slower = [phase for phase in changed if phases[phase].seconds > 0]

    verdict = (
        f"A step went from {wording.duration(step_before)} to {wording.duration(step_after)}. "
    )
    if not enough:
        verdict = "One of the runs has too few steps to compare."
    elif slower:
        verdict += f"Slower: {', '.join(_describe(p, phases[p]) for p in slower)}."
    else:
        verdict += "No phase got slower."
    if faster := [phase for phase in reversed(changed) if phase not in slower]:
        verdict += f" Faster: {', '.join(_describe(p, phases[p]) for p in faster)}."
    return Comparison(
        run_id=base.id,
        step_before=step_before,
        step_after=step_after,
        phases=phases,
        slower=slower,
        verdict=verdict,
    )


def _describe(phase: str, change: Change) -> str:
    return f"{phase} by {wording.duration(abs(change.seconds))}"


def _timed_steps(run: Run) -> int:
    return sum(launch.table.steps - launch.table.warm_up.columns for launch in run.launches)


def _level(run: Run, table: PhaseTable, phase: str) -> _Level:
    """Work counts where it is longest. A wait counts where it is shortest: that much is the
    communication itself, and the rest only mirrors some other rank's work."""
    rows = [row for row in table.rows if phase in row.phases]
    if not rows:
        return _Level()
    row = (min if phase in schema.WAIT_PHASES else max)(rows, key=lambda row: row.phases[phase])
    mean, squares, count = row.phases[phase], 0.0, 0
    for launch in run.launches:
        its = launch.table.ranks.numbers == row.rank
        squares += launch.table.squares[phase][its].sum()
        count += launch.table.timed_by_rank[its].sum()
    return _Level(mean, math.sqrt(max(0.0, squares / count - mean**2) / count), row.rank)
