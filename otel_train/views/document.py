"""The report as JSON. Programs depend on these fields: add, never rename."""

from dataclasses import asdict
from typing import Any

from otel_train.diagnose.failures.failure import PUBLIC_FIELDS
from otel_train.diagnose.findings import REGRESSION
from otel_train.diagnose.table.inspections import HookTime, ModuleTime
from otel_train.views.comparing.baseline import Comparison
from otel_train.views.figures import restarts
from otel_train.views.figures.costs import StepCosts
from otel_train.views.profiles import fields as profile_fields
from otel_train.views.summary import RunReport
from otel_train.views.verdict import statements, status


def document(summary: RunReport, comparison: Comparison | None = None) -> dict[str, Any]:
    said = statements(summary, comparison)
    regressions = [comparison.regression] if comparison and comparison.regression else []
    doubts = [comparison.doubt] if comparison and comparison.doubt else []
    judged = comparison is not None and not doubts
    table, overview = summary.table, summary.overview
    fields = {
        "run_id": summary.run.id,
        "run_name": summary.run.name,
        "world_size": summary.world_size,
        "launches": len(summary.run.launches),
        "iterations": summary.iterations,
        "status": status(said),
        "state": summary.state,
        "verdict": [statement.headline for statement in said],
        "checked": [*summary.diagnosis.checked, *([REGRESSION] if judged else [])],
        "throughput": asdict(overview.throughput),
        "loss": asdict(overview.loss) if overview.loss else None,
        "memory": asdict(overview.memory),
        "setup": overview.setup,
        "code": {phase: list(map(asdict, places)) for phase, places in overview.code.items()},
        "spans": {
            name: {"mean": s, "share": s / table.step_s} for name, s in overview.spans.items()
        },
        "phases": {p: {"mean": s, "share": s / table.step_s} for p, s in table.means.items()},
        "pauses": {name: {"count": n, "mean": s / n} for name, (n, s) in table.pauses.items()},
        "stragglers": [asdict(straggler) for straggler in summary.diagnosis.stragglers],
        "findings": [asdict(finding) for finding in (*regressions, *summary.diagnosis.findings)],
        "stalls": [asdict(stall) for stall in summary.diagnosis.stalls],
        "hangs": [
            asdict(culprit) | {"ended": hang.ended, "evidence": hang.evidence}
            for hang in summary.hangs
            for culprit in hang.culprits
        ],
        "failures": [{k: each[k] for k in PUBLIC_FIELDS} for each in map(asdict, summary.failures)],
        "restarts": [{k: getattr(r, k) for k in restarts.PUBLIC_FIELDS} for r in summary.restarts],
        "goodput": asdict(summary.goodput) if summary.goodput else None,
        "missing_ranks": summary.missing_ranks,
        "doubts": [*summary.diagnosis.doubts, *doubts],
        "notes": summary.run.notes,
        "ranks": [asdict(row) for row in table.rows],
    }
    fields |= _modules(summary.costs)
    fields |= profile_fields.profiles(summary.profiles)
    baseline = profile_fields.baseline(summary.profiles)
    baseline |= _baseline(comparison) if comparison else {}
    return fields | ({"baseline": baseline} if baseline else {})


def _modules(costs: StepCosts) -> dict[str, Any]:
    found = costs.modules
    return {
        "costs": [asdict(each) for each in costs.largest],
        "inspected_steps": found.steps,
        "not_inspected": sorted(found.skipped),
        "modules": [
            {"name": each.name, "class": each.kind, **_times(each)}
            | {"recomputed_seconds": each.recomputed_s}
            for each in found.modules
        ],
        "hooks": [{"name": each.name, "kind": each.kind, **_times(each)} for each in found.hooks],
    }


def _times(part: ModuleTime | HookTime) -> dict[str, float]:
    seconds = {"forward_seconds": part.forward_s, "backward_seconds": part.backward_s}
    return {"calls": part.calls, **seconds}


def _baseline(comparison: Comparison) -> dict[str, Any]:
    differences = comparison.setup.differences.items()
    return {
        "run_id": comparison.run_id,
        "run_ids": comparison.run_ids,
        "step_before": comparison.step_before,
        "step_after": comparison.step_after,
        "phases": {phase: asdict(change) for phase, change in comparison.phases.items()},
        "slower": comparison.slower,
        "verdict": comparison.verdict,
        "speed": asdict(comparison.speed) if comparison.speed else None,
        "code": list(map(asdict, comparison.code)),
        "modules": list(map(asdict, comparison.modules)),
        "differences": {label: {"before": a, "after": b} for label, (a, b) in differences},
    }
