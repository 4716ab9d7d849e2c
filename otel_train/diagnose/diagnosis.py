"""Run every check on one launch's timings."""

from dataclasses import dataclass, field

import numpy as np

from otel_train import schema
from otel_train.diagnose import episodes, findings, robust, wording
from otel_train.diagnose.findings import Finding
from otel_train.diagnose.groups import peer_groups
from otel_train.diagnose.stragglers import Stall, Straggler, describe, find_stalls, find_suspects
from otel_train.diagnose.timings import ITERATION_PHASES, Ints, Timings

MARKED_PHASES = (schema.DATALOADING, schema.FORWARD, schema.BACKWARD, schema.OPTIMIZER_STEP)


@dataclass(frozen=True, kw_only=True, slots=True)
class Diagnosis:
    stragglers: list[Straggler] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    stalls: list[Stall] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """What could not be judged. With any of these, finding nothing is not an all-clear."""


def typical_step_s(timings: Timings) -> float:
    return robust.median(timings.total(ITERATION_PHASES))


def diagnose(timings: Timings) -> Diagnosis:
    """Return the stragglers and findings, worst first."""
    steps = round(timings.columns * timings.steps_per_column)
    step_s = typical_step_s(timings)
    if steps < episodes.MIN_STEPS or not step_s > 0:
        recorded = wording.count(steps, "timed step")
        return Diagnosis(doubts=[f"Too few steps to judge: {recorded} after warm-up."])
    if not timings.recorded(MARKED_PHASES):
        return Diagnosis(
            doubts=[
                "The iterations have no phases, so work cannot be told from waiting. "
                'Trace with detail="phases".'
            ]
        )

    groups, slow_groups = peer_groups(timings, step_s)
    suspects = find_suspects(timings, groups, step_s)
    stragglers = [describe(timings, suspect) for suspect in suspects]
    healthy = [np.setdiff1d(rows, [suspect.row for suspect in suspects]) for rows in groups]
    found = [
        findings.input_bound(timings, step_s),
        findings.workload_imbalance(timings, healthy, step_s),
        findings.stage_imbalance(timings, np.concatenate(healthy)),
        findings.gc_pause(timings, step_s),
        findings.gpu_throttled(timings),
        *(findings.slow_group(timings, group) for group in slow_groups),
    ]
    return Diagnosis(
        stragglers=stragglers,
        findings=worst_first([finding for finding in found if finding]),
        stalls=find_stalls(timings, stragglers, step_s),
        doubts=_doubts(timings),
    )


def worst_first(found: list[Finding]) -> list[Finding]:
    return sorted(found, key=lambda finding: -(finding.seconds_per_step or 0.0))


def _doubts(timings: Timings) -> list[str]:
    if len(timings.ranks.numbers) < 2:
        return []
    doubts = []
    steps = np.count_nonzero(~np.isnan(timings.seconds[schema.OTHER]), axis=1)
    brief = steps * timings.steps_per_column < episodes.MIN_STEPS
    if brief.any():
        doubts.append(f"Too few steps to judge {wording.ranks(timings.ranks.numbers[brief])}.")
    alone = _without_peers(timings, np.flatnonzero(~brief))
    if alone:
        doubts.append(f"No peer in the same pipeline stage to compare {wording.ranks(alone)} with.")
    if not timings.recorded(schema.WAIT_PHASES):
        doubts.append(
            "No waits were recorded, so backward includes waiting for other ranks, and a rank "
            "that is slow there cannot be seen."
        )
    return doubts


def _without_peers(timings: Timings, judged: Ints) -> list[int]:
    stages = [np.intersect1d(rows, judged) for rows in timings.ranks.by_stage()]
    return [int(timings.ranks.numbers[rows[0]]) for rows in stages if len(rows) == 1]
