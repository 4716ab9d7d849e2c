"""The list of checks, and what they say together about one launch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import MARKED_PHASES, STEP_PHASES, WAIT_PHASES
from otel_train.diagnose import findings, ranking, weight, wording
from otel_train.diagnose.checks import (
    balance,
    cpu,
    idle,
    inside,
    loss,
    memory,
    pauses,
    resources,
    setup,
    shares,
    stalls,
    stragglers,
    trends,
    wasted,
)
from otel_train.diagnose.checks.hidden_waits import unexplained_work
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.findings import Finding, Found, Stall, Statement, Straggler
from otel_train.diagnose.stragglers import cores, episodes
from otel_train.diagnose.table.rows import CAUGHT_UP
from otel_train.diagnose.table.table import RECENT_STEPS, StepTable
from otel_train.diagnose.table.timings import GPU_MEMORY, NONFINITE, Timings


class Check(NamedTuple):
    find: Callable[[Evidence], Iterable[Found]]
    topic: str
    """The check's name in the report's list of what was checked."""
    has_data: Callable[[Evidence], bool] = lambda evidence: True
    concerns: Callable[[Evidence], bool] = lambda evidence: True
    """False if this kind of job cannot have the problem, so that an all-clear need not name it."""


def _any(*columns: str) -> Callable[[Evidence], bool]:
    return lambda evidence: any(evidence.timings.known(column) for column in columns)


def _always(evidence: Evidence) -> bool:
    return True


def _has_peers(evidence: Evidence) -> bool:
    return not evidence.alone


def _core_waits(evidence: Evidence) -> bool:
    return not np.isnan(cores.waiting(evidence.timings)).all()


_on_gpu = _any(*CAUGHT_UP.values(), GPU_MEMORY, schema.GPU_TEMPERATURE)

CHECKS = {
    "straggler": Check(stragglers.stragglers, "slow ranks", _always, _has_peers),
    "workload_imbalance": Check(balance.workload_imbalance, "uneven work", _always, _has_peers),
    "stage_imbalance": Check(balance.stage_imbalance, "uneven work", _always, _has_peers),
    "communication_bound": Check(
        shares.communication_bound, "communication", shares.can_see_communication, _has_peers
    ),
    "nonfinite_loss": Check(
        lambda evidence: loss.nonfinite_loss(evidence.table), "a finite loss", _any(NONFINITE)
    ),
    "not_learning": Check(wasted.not_learning, "learning", wasted.has_updates),
    "duplicate_data": Check(
        wasted.duplicate_data, "each replica's data", wasted.has_batches, _has_peers
    ),
    "unsynchronized_gradients": Check(
        wasted.unsynchronized_gradients, "the exchange of gradients", wasted.has_updates, _has_peers
    ),
    "slowdown": Check(trends.slowdown, "steady speed", trends.long_enough),
    "stall": Check(stalls.stalls, "stalls"),
    "periodic_stall": Check(stalls.periodic_stall, "stalls"),
    "frequent_stalls": Check(stalls.frequent_stalls, "stalls"),
    "input_bound": Check(resources.input_bound, "dataloading", _any(schema.DATALOADING)),
    "outside_phases": Check(
        shares.outside_phases, "time outside the phases", shares.can_see_outside
    ),
    "rollout_bound": Check(shares.rollout_bound, "rollouts", _always, _any(schema.ROLLOUT)),
    "many_small_calls": Check(inside.many_small_calls, "small calls", inside.has_modules),
    "slow_hook": Check(inside.slow_hook, "hooks", inside.has_modules),
    "optimizer_heavy": Check(setup.optimizer_heavy, "the set-up", setup.is_known),
    "padding": Check(setup.padding, "the set-up", setup.is_known),
    "debug_mode": Check(setup.debug_mode, "the set-up", setup.is_known),
    "full_precision": Check(setup.full_precision, "the set-up", setup.is_known, _on_gpu),
    "memory_pressure": Check(
        setup.memory_pressure, "the GPU's allocator", _any(GPU_MEMORY), _on_gpu
    ),
    "recompiles": Check(shares.recompiles, "recompiles"),
    "gc_pause": Check(resources.gc_pause, "garbage collection"),
    "cpu_oversubscribed": Check(cpu.cpu_oversubscribed, "waits for a core", _core_waits),
    "memory_growth": Check(memory.memory_growth, "memory", memory.has_memory_readings),
    "gpu_idle": Check(idle.gpu_idle, "an idle GPU", _any(*CAUGHT_UP.values()), _on_gpu),
    "gpu_throttled": Check(resources.gpu_throttled, "throttling", resources.has_sensors, _on_gpu),
    "slow_start": Check(pauses.slow_start, "start-up"),
    "checkpoint_stall": Check(pauses.checkpoint_stall, "checkpoints"),
    "validation_heavy": Check(pauses.validation_heavy, "validation"),
}
"""Maps each kind of finding to its check. Rank 0 and the report both run these checks."""

MOST_OF_A_KIND = 5
_WITHOUT_TIMES = ("nonfinite_loss", "memory_growth", *findings.WASTED_TRAINING)
"""The checks that hold even if the device was not timed."""
_UNTIMED = (
    "The device was not timed, as we can time only CUDA and ROCm devices. The mean step is right, "
    "but each phase shows when the host launched work or waited for it, so nothing is blamed. "
    "The loss and other tensors on that device were not read."
)


@dataclass(frozen=True, slots=True)
class Diagnosis:
    found: list[Found] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """What could not be judged. With any of these, finding nothing is not an all-clear."""
    checked: list[str] = field(default_factory=list)
    """The kinds that had the data to be judged."""
    unchecked: list[str] = field(default_factory=list)
    """The kinds that this job could have, but that had too little data."""
    trifles: list[Straggler] = field(default_factory=list)
    """Slow ranks that have cost too little to count as stragglers."""

    @property
    def stragglers(self) -> list[Straggler]:
        """The stragglers, with the costliest first."""
        found = (each for each in self.found if isinstance(each, Straggler))
        return sorted(found, key=lambda each: -each.cost_seconds)

    @property
    def findings(self) -> list[Finding]:
        found = (each for each in self.found if isinstance(each, Finding))
        return sorted(found, key=_gravest_first)

    @property
    def stalls(self) -> list[Stall]:
        found = (each for each in self.found if isinstance(each, Stall))
        return sorted(found, key=lambda each: -each.seconds)[: stalls.MOST_STALLS]

    def statements(self, hosts: list[str], graver: Iterable[Statement] = ()) -> list[Statement]:
        """Return at least one, the gravest first, for a job whose ranks are on `hosts`."""
        said, slow, alone = list(graver), self.stragglers, len(hosts) == 1
        costly: list[Finding | Straggler] = [*slow[:MOST_OF_A_KIND], *self.findings]
        for each in sorted(costly, key=_gravest_first):
            if slow and each is slow[0]:
                said += _one_host(slow, hosts)
            said.append(each.statement())
        if rest := [each.rank for each in slow[MOST_OF_A_KIND:]]:
            said.append(
                Statement(findings.STRAGGLER, f"Also slow: {wording.ranks(rest)}; see --json.")
            )
        said += [Statement(findings.INCONCLUSIVE, doubt) for doubt in self.doubts]
        clear = "No fault found." if alone else "No fault found: no rank holds the others back."
        said = said or [Statement(findings.HEALTHY, clear)]
        said += [each.remark() for each in self.trifles[:MOST_OF_A_KIND]]
        return said + [each.statement(alone=alone) for each in self.stalls]

    def coverage(self) -> str:
        """Return what was checked, and what could not be."""
        lists = {"Checked": self.checked, "Too little data to check": self.unchecked}
        topics = {
            # A baseline's `regression` has no check here.
            label: list(dict.fromkeys(CHECKS[kind].topic for kind in kinds if kind in CHECKS))
            for label, kinds in lists.items()
        }
        return " ".join(f"{label}: {', '.join(words)}." for label, words in topics.items() if words)


def _gravest_first(found: Finding | Straggler) -> tuple[bool, bool, bool, float]:
    """A run that is lost, or soon will be, comes before one that is slow."""
    kind, cost_s = found.kind, found.cost_seconds or 0.0
    learns = kind not in findings.WASTED_TRAINING
    return kind != findings.NONFINITE_LOSS, learns, kind != "memory_growth", -cost_s


def _one_host(slow: list[Straggler], hosts: list[str]) -> list[Statement]:
    ranks, slow_hosts = {each.rank for each in slow}, {each.host for each in slow}
    if not len(ranks) > 1 == len(slow_hosts) < len(set(hosts)):
        return []
    headline = f"All {len(ranks)} slow ranks are on {min(slow_hosts)}: check that host."
    return [Statement(findings.STRAGGLER, headline)]


def diagnose(table: StepTable) -> Diagnosis:
    """Run the checks on the whole launch and, if it is long, also on its latest steps."""
    whole = table.whole()
    if whole.columns < episodes.MIN_STEPS or not whole.recorded(STEP_PHASES):
        recorded = wording.count(whole.columns, "timed step")
        doubt = f"Too few steps to judge: {recorded} after warm-up."
        return Diagnosis(list(loss.nonfinite_loss(table)), [*version_doubts(table), doubt])
    pooled = whole.steps_per_column > 1
    single_steps = table.latest_and_longest() if pooled else whole
    evidence = Evidence(table, whole, single_steps, is_whole=True)
    possible = [kind for kind, check in CHECKS.items() if check.concerns(evidence)]
    checked = [kind for kind in possible if CHECKS[kind].has_data(evidence)]
    if whole.recorded((schema.UNTIMED_DEVICE,)):
        checked = [kind for kind in checked if kind in _WITHOUT_TIMES]
        return Diagnosis(_check(evidence, checked), [*version_doubts(table), _UNTIMED], checked)
    seen = _check(evidence, checked)
    found = weight.without_trifles(seen, whole)
    if pooled or whole.columns > 2 * RECENT_STEPS:
        recent = table.recent()
        lately = _check(Evidence(table, recent, recent, is_whole=False), checked)
        found = _with_recent(found, weight.without_trifles(lately, recent), recent)
    unchecked = [kind for kind in possible if kind not in checked]
    doubts = version_doubts(table)
    # Ranks that exchange nothing wait for nobody, so there are no waits to be in doubt about.
    if all(each.kind != findings.UNSYNCHRONIZED for each in found):
        doubts += _doubts(table, whole) or unexplained_work(evidence)
    else:
        seen = []
    if table.ranks.several_models:
        doubts.append(
            "This run may hold several models, as other weights were trained from step "
            f"{min(table.ranks.model_changes, default=0):,} on. The figures mix them, and the "
            "steadiness of the speed is not judged. For a run each, train each model in a call of "
            "its own of a function with @ot.instrument."
        )
    named = {each.rank for each in found if isinstance(each, Straggler)}
    trifles = [each for each in seen if isinstance(each, Straggler) and each.rank not in named]
    return Diagnosis(ranking.without_symptoms(found), doubts, checked, unchecked, trifles)


def version_doubts(table: StepTable) -> list[str]:
    doubts = []
    if names := table.ranks.missing_hooks:
        doubts.append(
            f"Some hooks were off, as the installed versions lack {names}. Time may be counted in "
            "the wrong phase. Upgrade otel-train, or place the phases by hand."
        )
    if table.ranks.from_later_version:
        doubts.append(
            "A later version recorded this run, with measurements that this version leaves out. "
            "Times may be too short. Upgrade otel-train."
        )
    return doubts


def _check(evidence: Evidence, kinds: list[str]) -> list[Found]:
    found = [each for kind in kinds for each in CHECKS[kind].find(evidence)]
    return [
        replace(each, cost_seconds=each.seconds_per_step * evidence.timings.steps)
        if isinstance(each, Finding)
        and each.seconds_per_step is not None
        and each.cost_seconds is None
        else each
        for each in found
    ]


def _with_recent(found: list[Found], lately: list[Found], recent: Timings) -> list[Found]:
    """Add what the many steps before would water down, or a pooled column would blur."""
    kinds, first, last = {each.kind for each in found}, recent.first_steps[0], recent.last_steps[-1]
    for each in lately:
        if isinstance(each, Finding) and each.kind not in kinds:
            since = f"This holds for the last {recent.columns} steps, not for the whole launch."
            found.append(replace(each, evidence=f"{each.evidence} {since}"))
        elif isinstance(each, Straggler):
            same = (old for old in found if isinstance(old, Straggler) and old.rank == each.rank)
            if (old := next((old for old in same if old.last_step >= first), None)) is not None:
                found[found.index(old)] = _sharpened(old, each, int(first))
            elif last - each.last_step < recent.columns / 5:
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
    timed = ~np.isnan(timings[schema.OTHER])
    apart = ~brief & ~(timed & (timed.sum(axis=0) > 1)).any(axis=1)
    if apart.any() and np.count_nonzero(~brief) > 1:
        doubts.append(
            f"No other rank has the step numbers of {wording.ranks(numbers[apart])}, so they "
            "cannot be compared. Call ot.set_step with the same number on every rank."
        )
    stages = [rows[~brief[rows]] for rows in timings.ranks.by_stage()]
    if alone := [int(numbers[rows[0]]) for rows in stages if len(rows) == 1]:
        doubts.append(f"No peer in the same pipeline stage to compare {wording.ranks(alone)} with.")
    if hidden := [name for name in timings.hidden_phases() if timings.recorded((name,))]:
        doubts.append(
            f"Waits for other ranks cannot be told from work in {wording.listed(hidden)}, as "
            "happens inside a compiled graph or a CUDA graph. No rank is judged on that time."
        )
    elif not timings.recorded(WAIT_PHASES):
        doubts.append(
            "No waits were recorded, so backward includes waiting for other ranks, and a rank "
            "that is slow there cannot be seen."
        )
    return doubts
