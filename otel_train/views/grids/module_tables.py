"""The modules of a run as a table, shared by the terminal and the page."""

from otel_train.diagnose import wording
from otel_train.diagnose.table.inspections import costliest_first
from otel_train.diagnose.table.modules import Role
from otel_train.views.figures.costs import StepCosts
from otel_train.views.grids.tables import Grid

LEAST_SHARE = 0.005


def modules(costs: StepCosts, most_rows: int) -> Grid | None:
    found = costs.modules
    if not found.modules:
        return None
    hooks = [
        Role(f"hook {e.name}", "", 1, e.calls, e.forward_s, e.backward_s, 0.0) for e in found.hooks
    ]
    parts = costliest_first([*costs.roles, *hooks])
    shown = [each for each in parts[:most_rows] if each.seconds >= LEAST_SHARE * costs.step_s]
    smaller = parts[len(shown) :]
    recomputes = any(each.recomputed_s for each in parts)

    def row(
        label: str, calls: str, forward_s: float, backward_s: float, again_s: float
    ) -> list[str]:
        times = [_time(forward_s, found.forward_s), _time(backward_s, found.backward_s)]
        times += [wording.duration(again_s)] if recomputes else []
        return [label, calls, *times, f"{(forward_s + backward_s) / costs.step_s:.0%}"]

    def summed(label: str, calls: str, roles: list[Role]) -> list[str]:
        times = ((each.forward_s, each.backward_s, each.recomputed_s) for each in roles)
        return row(label, calls, *map(sum, zip(*times, strict=True)))

    rows = [summed(str(e) if e.kind else e.name, f"{e.calls:,}", [e]) for e in shown]
    if smaller:
        label = wording.count(sum(each.members for each in smaller), "smaller one")
        rows.append(summed(label, "", smaller))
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


def _time(seconds: float, phase_s: float) -> str:
    return wording.duration(seconds) if phase_s else "-"
