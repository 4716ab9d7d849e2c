"""The modules of a run as tables and as JSON, and how they differ from a baseline's."""

from dataclasses import asdict
from typing import Any

from otel_train.diagnose import wording
from otel_train.diagnose.table.modules import Role
from otel_train.views import tables
from otel_train.views.baseline import Comparison
from otel_train.views.costs import StepCosts
from otel_train.views.summary import RunReport
from otel_train.views.tables import Grid

LEAST_SHARE = 0.005


def modules(costs: StepCosts, most_rows: int) -> Grid | None:
    found = costs.modules
    if not found.modules:
        return None
    hooks = [Role(f"hook {e.name}", "", 1, *e[3:], 0.0) for e in found.hooks]
    parts = sorted([*costs.roles, *hooks], key=lambda each: -each.seconds)
    shown = [each for each in parts[:most_rows] if each.seconds >= LEAST_SHARE * costs.step_s]
    smaller = parts[len(shown) :]
    recomputes = any(each.recomputed_s for each in parts)

    def row(
        label: str, calls: str, forward_s: float, backward_s: float, again_s: float
    ) -> list[str]:
        times = [_time(forward_s, found.forward_s), _time(backward_s, found.backward_s)]
        times += [wording.duration(again_s)] if recomputes else []
        return [label, calls, *times, f"{(forward_s + backward_s) / costs.step_s:.0%}"]

    rows = [row(str(e) if e.kind else e.name, f"{e.calls:,}", *e[4:7]) for e in shown]
    if smaller:
        sums = (sum(each[at] for each in smaller) for at in (4, 5, 6))  # type: ignore[misc]
        rows.append(row(wording.count(sum(e.members for e in smaller), "smaller one"), "", *sums))
    rows.append(row("outside the modules", "", *found.rest(), 0.0))
    if sum(found.unseen_s) >= LEAST_SHARE * costs.step_s:
        rows.append(row("only in steps that were not inspected", "", *found.unseen_s, 0.0))
    steps = wording.count(len(found.steps), "inspected step")
    caption = f"Each module's own time in a step, from {steps}."
    if any("*" in str(each) for each in shown):
        caption += " A * stands for any number."
    if recomputes:
        caption += " Recomputation is a part of backward."
    headers = ["module", "calls", "forward", "backward", *["recomputed"] * recomputes, "share"]
    marked = {(at, 0) for at, each in enumerate(shown) if each.times_its_siblings}
    return Grid(headers, rows, marked=marked, caption=caption, folded=(0,))


def changes(summary: RunReport, comparison: Comparison) -> list[Grid]:
    """Return the tables of what has changed, with that of the modules after the phases'."""
    phases, *others = tables.changes(summary, comparison)
    rows = [
        [e.name, *map(wording.duration, (e.before, e.after)), tables.signed(e.after - e.before)]
        for e in comparison.modules
    ]
    own = [Grid(["module", "baseline", "this run", "change"], rows, folded=(0,))] if rows else []
    return [phases, *own, *others]


def fields(costs: StepCosts) -> dict[str, Any]:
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


def _times(part: Any) -> dict[str, float]:
    seconds = {"forward_seconds": part.forward_s, "backward_seconds": part.backward_s}
    return {"calls": part.calls, **seconds}


def _time(seconds: float, phase_s: float) -> str:
    return wording.duration(seconds) if phase_s else "-"
