"""The list of checks, and what they say together about one launch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from otel_train import schema
from otel_train.diagnose import episodes, findings, wording
from otel_train.diagnose.checks import balance, idle, pauses, resources, stalls, stragglers
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.findings import Finding, Found, Stall, Statement, Straggler
from otel_train.diagnose.table import RECENT_STEPS, StepTable
from otel_train.diagnose.timings import MARKED_PHASES, Timings

CHECKS: dict[str, Callable[[Evidence], Iterable[Found]]] = {
    "straggler": stragglers.stragglers,
    "stall": stalls.stalls,
    "input_bound": resources.input_bound,
    "gpu_idle": idle.gpu_idle,
    "gc_pause": resources.gc_pause,
    "gpu_throttled": resources.gpu_throttled,
    "workload_imbalance": balance.workload_imbalance,
    "stage_imbalance": balance.stage_imbalance,
    "checkpoint_stall": pauses.checkpoint_stall,
    "validation_heavy": pauses.validation_heavy,
}
"""By the kind that each finds. Rank 0 and the report both run them."""

MOST_OF_A_KIND = 5
TRIFLING_S = 0.25
"""What has cost less than this in all is not worth a warning."""


@dataclass(frozen=True, slots=True)
class Diagnosis:
    found: list[Found] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """What could not be judged. With any of these, finding nothing is not an all-clear."""

    @property
    def stragglers(self) -> list[Straggler]:
        """Worst first, as are the next two."""
        found = (each for each in self.found if isinstance(each, Straggler))
        return sorted(found, key=lambda each: -each.cost_seconds)

    @property
    def findings(self) -> list[Finding]:
        found = (each for each in self.found if isinstance(each, Finding))
        return sorted(found, key=lambda each: -(each.seconds_per_step or 0.0))

    @property
    def stalls(self) -> list[Stall]:
        found = (each for each in self.found if isinstance(each, Stall))
        return sorted(found, key=lambda each: -each.seconds)[: stalls.MOST_STALLS]

    def statements(self, hosts: list[str], graver: Iterable[Statement] = ()) -> list[Statement]:
        """Return at least one, the gravest first, for a job whose ranks are on `hosts`."""
        said, slow = list(graver), self.stragglers
        ranks, slow_hosts = {each.rank for each in slow}, {each.host for each in slow}
        if len(ranks) > 1 == len(slow_hosts) < len(set(hosts)):
            headline = f"All {len(ranks)} slow ranks are on {min(slow_hosts)}: check that host."
            said.append(Statement(findings.STRAGGLER, headline))
        said += [each.statement() for each in slow[:MOST_OF_A_KIND]]
        if rest := [each.rank for each in slow[MOST_OF_A_KIND:]]:
            said.append(
                Statement(findings.STRAGGLER, f"Also slow: {wording.ranks(rest)}; see --json.")
            )
        said += [each.statement() for each in self.findings]
        said += [Statement(findings.INCONCLUSIVE, doubt) for doubt in self.doubts]
        alone = len(hosts) == 1
        clear = "Nothing holds this job up." if alone else "No rank is holding the others back."
        said = said or [Statement(findings.HEALTHY, clear)]
        return said + [each.statement() for each in self.stalls]


def diagnose(table: StepTable) -> Diagnosis:
    """Run the checks on the whole launch and, if it is long, also on its latest steps."""
    whole = table.whole()
    if whole.columns < episodes.MIN_STEPS or not whole.recorded(schema.STEP_PHASES):
        recorded = wording.count(whole.columns, "timed step")
        return Diagnosis(doubts=[f"Too few steps to judge: {recorded} after warm-up."])
    pooled = whole.steps_per_column > 1
    found = _check(Evidence(table, whole, table.latest_and_longest() if pooled else whole))
    if pooled or whole.columns > 2 * RECENT_STEPS:
        recent = table.recent()
        found = _with_recent(found, _check(Evidence(table, recent, recent)), recent)
    return Diagnosis(found, _doubts(table, whole))


def _check(evidence: Evidence) -> list[Found]:
    return [each for check in CHECKS.values() for each in check(evidence)]


def _with_recent(found: list[Found], lately: list[Found], recent: Timings) -> list[Found]:
    """Add what the many steps before would water down, or a pooled column would blur."""
    kinds, first, last = {each.kind for each in found}, recent.first_steps[0], recent.last_steps[-1]
    for each in lately:
        if isinstance(each, Finding) and each.kind not in kinds:
            if (each.seconds_per_step or np.inf) * recent.columns >= TRIFLING_S:
                since = f"This holds for the last {recent.columns} steps, not for the whole launch."
                found.append(replace(each, evidence=f"{each.evidence} {since}"))
        elif isinstance(each, Straggler):
            same = (old for old in found if isinstance(old, Straggler) and old.rank == each.rank)
            if (old := next((old for old in same if old.last_step >= first), None)) is not None:
                found[found.index(old)] = _sharpened(old, each, int(first))
            elif each.cost_seconds >= TRIFLING_S and last - each.last_step < recent.columns / 5:
                found.append(each)
    return found


def _sharpened(whole: Straggler, recent: Straggler, first_recent_step: int) -> Straggler:
    """Single steps show a straggler's pattern and cost best, if they are like its earlier ones."""
    if whole.first_step >= first_recent_step:
        return recent
    if abs(recent.excess_seconds_per_step / whole.excess_seconds_per_step - 1) > 0.25:
        return whole
    cost_s = recent.seconds_per_step * (abs(recent.last_step - whole.first_step) + 1)
    return replace(recent, first_step=whole.first_step, cost_seconds=cost_s)


def _doubts(table: StepTable, timings: Timings) -> list[str]:
    if not timings.recorded(MARKED_PHASES):
        return [
            "The iterations have no phases, so work cannot be told from waiting. "
            "Use @ot.instrument with its hooks, or place the phases by hand."
        ]
    numbers, doubts = timings.ranks.numbers, []
    if idle.cannot_tell(timings):
        doubts.append(
            "The GPU keeps up with the host for most of each step, and may be waiting for it. "
            "There are too few readings of its utilisation to tell."
        )
    if len(numbers) < 2:
        return doubts
    brief = table.timed_by_rank[table.recorded] < episodes.MIN_STEPS
    if brief.any():
        doubts.append(f"Too few steps to judge {wording.ranks(numbers[brief])}.")
    stages = [rows[~brief[rows]] for rows in timings.ranks.by_stage()]
    if alone := [int(numbers[rows[0]]) for rows in stages if len(rows) == 1]:
        doubts.append(f"No peer in the same pipeline stage to compare {wording.ranks(alone)} with.")
    if hidden := [name for name in timings.hidden_phases() if timings.recorded((name,))]:
        doubts.append(
            f"Waits for other ranks cannot be told from work in {wording.listed(hidden)}, as "
            "happens inside a compiled graph or a CUDA graph. No rank is judged on that time."
        )
    elif not timings.recorded(schema.WAIT_PHASES):
        doubts.append(
            "No waits were recorded, so backward includes waiting for other ranks, and a rank "
            "that is slow there cannot be seen."
        )
    return doubts
