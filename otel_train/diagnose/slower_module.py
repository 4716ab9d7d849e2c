"""Names the module that makes a rank, a stretch of steps or a run slower than another."""

from collections import defaultdict
from collections.abc import Collection

from otel_train.base import schema
from otel_train.diagnose.table import modules
from otel_train.diagnose.table.inspections import Inspection
from otel_train.diagnose.table.modules import ModuleCosts

LEAST_EXPLAINED, MOST_EXPLAINED = 0.5, 2.0
"""The module must have grown by about the time that is to be explained."""
STANDS_OUT = 1.25
"""A slow machine slows all modules. So the module must have grown this much more than the rest."""


def between(
    before: list[Inspection], after: list[Inspection], phase: str, explained_s: float
) -> str | None:
    """Return the module or the role that accounts for `explained_s` of a phase."""
    if phase not in (schema.FORWARD, schema.BACKWARD):
        return None
    return slower(modules.measured(before), modules.measured(after), (phase,), explained_s)


def slower(
    before: ModuleCosts, after: ModuleCosts, phases: Collection[str], explained_s: float
) -> str | None:
    (old, old_s), (new, new_s) = _seconds(before, phases), _seconds(after, phases)
    if not (old and new):
        return None
    roles = modules.roles_of([*before.modules, *after.modules])
    for names in ({}, roles):
        was, now = _summed(old, names), _summed(new, names)
        name = max(now, key=lambda name: now[name] - was[name])
        share = (now[name] - was[name]) / max(explained_s, 1e-9)
        stands_out = now[name] * (old_s - was[name]) >= STANDS_OUT * was[name] * (new_s - now[name])
        if stands_out and LEAST_EXPLAINED <= share <= MOST_EXPLAINED:
            return name
    return None


def _summed(seconds: dict[str, float], roles: dict[str, str]) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    for name, each in seconds.items():
        sums[roles.get(name, name)] += each
    return sums


def _seconds(costs: ModuleCosts, phases: Collection[str]) -> tuple[dict[str, float], float]:
    """Return the time of each module in those phases, and that of the phases."""
    forward, backward = schema.FORWARD in phases, schema.BACKWARD in phases
    if (forward and not costs.forward_s) or (backward and not costs.backward_s):
        return {}, 0.0
    times = {
        e.name or e.kind: forward * e.forward_s + backward * e.backward_s for e in costs.modules
    }
    return times, forward * costs.forward_s + backward * costs.backward_s
