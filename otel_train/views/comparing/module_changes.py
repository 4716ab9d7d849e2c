"""Compares the modules of two runs."""

from collections import defaultdict
from dataclasses import dataclass

from otel_train.diagnose.table.modules import ModuleCosts, roles_of
from otel_train.views.figures.costs import StepCosts

MOST = 5
LEAST_SHARE = 0.01
"""A smaller part of the step is not listed."""
ONE_OF_THEM = 0.7
"""A module with this much of its role's change is named in place of the role."""
LEAST_COMMON = 0.5
"""Two models that share less of their time, by the modules' names, are different ones."""


@dataclass(frozen=True, slots=True)
class ModuleChange:
    name: str
    before: float
    after: float
    """Seconds in a step, forward and backward."""


def changed(run: StepCosts, base: StepCosts) -> list[ModuleChange]:
    """Return the roles whose time has changed most."""
    if not _are_alike(run.modules, base.modules):
        return []
    before, after = _seconds(base.modules), _seconds(run.modules)
    roles, names = defaultdict(list), roles_of([*base.modules.modules, *run.modules.modules])
    for name in {**after, **before}:
        change = ModuleChange(name, before.get(name, 0.0), after.get(name, 0.0))
        roles[names.get(name, name)].append(change)
    found = []
    for role, members in roles.items():
        whole = ModuleChange(role, sum(e.before for e in members), sum(e.after for e in members))
        most = max(members, key=_size)
        found.append(most if _size(most) >= ONE_OF_THEM * _size(whole) else whole)
    found = [each for each in found if _size(each) >= LEAST_SHARE * base.step_s]
    return sorted(found, key=_size, reverse=True)[:MOST]


def new_share(run: StepCosts, base: StepCosts) -> float:
    """Return the share of the run's step in calls of modules that the baseline does not make.

    A slow machine adds no calls, so that much of a change is surely the code's doing.
    """
    if not _are_alike(run.modules, base.modules):
        return 0.0
    calls = {each.name: each.calls for each in base.modules.modules}
    new_s = sum(
        each.seconds * max(0.0, 1 - calls.get(each.name, 0) / each.calls)
        for each in run.modules.modules
    )
    return new_s / run.step_s


def _are_alike(run: ModuleCosts, base: ModuleCosts) -> bool:
    if not (run.modules and base.modules) or bool(run.backward_s) != bool(base.backward_s):
        return False
    before, after = _seconds(base), _seconds(run)
    common = before.keys() & after.keys()
    shares = (
        sum(map(each.__getitem__, common)) / sum(each.values(), 1e-9) for each in (before, after)
    )
    return max(shares) >= LEAST_COMMON


def _seconds(costs: ModuleCosts) -> dict[str, float]:
    return {each.name or each.kind: each.seconds for each in costs.modules}


def _size(change: ModuleChange) -> float:
    return abs(change.after - change.before)
