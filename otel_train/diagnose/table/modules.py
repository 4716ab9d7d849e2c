"""Says what each module, hook and loop costs a usual step, from several inspected ones."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from otel_train.base import schema
from otel_train.diagnose import robust
from otel_train.diagnose.table.code import MOST_RANKS
from otel_train.diagnose.table.inspections import HookTime, Inspection, Loop, ModuleTime, role_of
from otel_train.diagnose.table.table import StepTable
from otel_train.diagnose.table.timings import Timings

STANDS_OUT = 2.0
"""A module stands out if it takes this many times as long as a usual one in its role."""
LEAST_EXCESS = 0.03
"""The difference must also be this share of the two phases."""
UNUSUAL_MEAN = 1.25
"""What a phase's mean has beyond so many medians comes from odd steps, which were not inspected."""


class Role(NamedTuple):
    """Modules of one class whose names differ only in their numbers, or a single module."""

    name: str
    kind: str
    members: int
    calls: int
    forward_s: float
    backward_s: float
    recomputed_s: float
    times_its_siblings: float | None = None
    """For a module that was taken out of its role, as it stands out."""

    @property
    def seconds(self) -> float:
        return self.forward_s + self.backward_s

    def __str__(self) -> str:
        kind = f"{self.members} x {self.kind}" if self.members > 1 else self.kind
        return f"{self.name} ({kind})" if self.name not in ("", "*", self.kind) else kind


@dataclass(slots=True)
class ModuleCosts:
    """Each list has the costliest first. With the rest, they add up to the two phases."""

    steps: list[int] = field(default_factory=list)
    forward_s: float = 0.0
    backward_s: float = 0.0
    """The phases' means; 0 for one that was not split."""
    modules: list[ModuleTime] = field(default_factory=list)
    hooks: list[HookTime] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    """Their time is also that of their modules."""
    skipped: set[str] = field(default_factory=set)

    def rest(self) -> tuple[float, float]:
        """Return the forward and the backward time outside all modules and hooks."""
        parts: list[ModuleTime | HookTime] = [*self.modules, *self.hooks]
        forward_s = self.forward_s - sum(each.forward_s for each in parts)
        return max(0.0, forward_s), max(0.0, self.backward_s - sum(e.backward_s for e in parts))

    def roles(self) -> list[Role]:
        groups = defaultdict(list)
        for each in self.modules:
            groups[role_of(each.name), each.kind].append(each)
        least_s, roles = LEAST_EXCESS * (self.forward_s + self.backward_s), []
        for (name, kind), members in groups.items():
            usual_s = statistics.median_low(map(_seconds, members))
            limit_s = max(STANDS_OUT * usual_s, usual_s + least_s)
            odd = [each for each in members if _seconds(each) > limit_s]
            # Where many differ, as the stages of a ResNet do, none is the odd one.
            if not usual_s or 2 * len(odd) >= len(members):
                odd = []
            roles += [Role(e.name, kind, 1, *e[2:], _seconds(e) / usual_s) for e in odd]
            rest = [each for each in members if each not in odd]
            sums: list[Any] = [sum(column) for column in zip(*(e[2:] for e in rest), strict=True)]
            roles.append(Role(name if rest[1:] else rest[0].name, kind, len(rest), *sums))
        return sorted(roles, key=lambda each: -each.seconds)


def inspections(
    table: StepTable, ranks: Iterable[int], steps: Collection[int] | None = None
) -> list[Inspection]:
    """Return those in `steps` of some of the ranks, spread evenly."""
    known = [kept for rank in ranks if (kept := table.inspections.get(rank))]
    chosen = known[:: -(-len(known) // MOST_RANKS) or 1]
    return [each for kept in chosen for each in kept if steps is None or each.step in steps]


def module_costs(table: StepTable, timings: Timings) -> ModuleCosts:
    """Return the costs in these steps and ranks. In a pipeline, that is in its busiest stage.

    The inspected steps give each module's share of a phase, and all steps give the phase's time.
    """
    if not timings.columns or not any(table.inspections.values()):
        return ModuleCosts()
    work = robust.row_means(timings.total((schema.FORWARD, schema.BACKWARD)))
    rows = max(timings.ranks.by_stage(), key=lambda rows: np.nan_to_num(work[rows]).mean())
    timings = timings.of_rows(rows)
    steps = range(timings.first_steps.min(), timings.last_steps.max() + 2)
    found = inspections(table, timings.ranks.numbers.tolist(), steps)
    costs = ModuleCosts(sorted({each.step for each in found}))
    costs.skipped = {reason for each in found for reason in each.skipped}
    if any(each.forward_s for each in found):
        costs.forward_s = robust.mean(timings[schema.FORWARD])
    if any(each.backward_s for each in found):
        costs.backward_s = robust.mean(timings[schema.BACKWARD])
    usual_s = [
        min(mean_s, UNUSUAL_MEAN * robust.median(timings[phase]))
        for phase, mean_s in zip(_PHASES, (costs.forward_s, costs.backward_s), strict=True)
    ]
    _fill(costs, found, usual_s)
    return costs


def measured(found: list[Inspection]) -> ModuleCosts:
    """Return the costs in just these inspected steps."""
    phases_s = [_median(filter(None, (getattr(e, name) for e in found))) for name in _TIMES[:2]]
    costs = ModuleCosts(sorted({each.step for each in found}), *phases_s)  # type: ignore[arg-type]
    _fill(costs, found, phases_s)
    return costs


_PHASES = (schema.FORWARD, schema.BACKWARD)
_TIMES = ("forward_s", "backward_s", "recomputed_s")


def _fill(costs: ModuleCosts, found: list[Inspection], usual_s: list[float]) -> None:
    modules = _shares(found, lambda each: each.modules, lambda module: module.name)
    hooks = _shares(found, lambda each: each.hooks, lambda hook: hook[:3])
    loops = _shares(found, lambda each: each.loops, lambda loop: loop[:2])
    # Medians of shares need not add up to what the steps' own shares do.
    scales = []
    for name, seconds in zip(_TIMES, usual_s, strict=False):
        timed = [each for each in found if getattr(each, name)]
        covered = _median(
            sum(getattr(part, name) for part in (*each.modules, *each.hooks)) / getattr(each, name)
            for each in timed
        )
        total = sum(getattr(part, name) for part in (*modules, *hooks))
        scales.append(seconds * min(covered, 1.0) / total if total else 0.0)
    by_field = dict(zip(_TIMES, (*scales, scales[1]), strict=True))

    def scaled(parts: list[Any]) -> list[Any]:
        parts = [
            part._replace(
                **{n: getattr(part, n) * s for n, s in by_field.items() if n in part._fields}
            )
            for part in parts
        ]
        return sorted(parts, key=lambda part: -_seconds(part))

    costs.modules, costs.hooks, costs.loops = scaled(modules), scaled(hooks), scaled(loops)


def _shares(
    found: list[Inspection],
    parts: Callable[[Inspection], list[Any]],
    key: Callable[[Any], Hashable],
) -> list[Any]:
    """Return each part once, with its median shares of the phases in place of its times."""
    found = [each for each in found if each.forward_s or each.backward_s]
    rows: dict[Hashable, int] = {}
    firsts: list[Any] = []
    cells = []
    for column, inspection in enumerate(found):
        for part in parts(inspection):
            if (row := rows.setdefault(key(part), len(rows))) == len(firsts):
                firsts.append(part)
            cells.append((row, column, part.calls, *(getattr(part, n, 0.0) for n in _TIMES)))
    if not cells:
        return []
    values, table = np.array(cells), np.zeros((len(rows), len(found), 4))
    np.add.at(table, (*values[:, :2].T.astype(int),), values[:, 2:])
    wholes = np.array([(1, e.forward_s, e.backward_s, e.backward_s) for e in found])
    medians = np.zeros((len(rows), 4))
    for at in range(4):
        if (timed := wholes[:, at] > 0).any():
            shares = table[:, timed, at] / wholes[timed, at]
            # A module that only some steps run, as an expert may, costs its mean.
            always = (table[:, timed, 0] > 0).all(axis=1)
            medians[:, at] = np.where(always, np.median(shares, axis=1), shares.mean(axis=1))
    return [
        part._replace(
            calls=max(1, round(calls)),
            **{n: share for n, share in zip(_TIMES, shares, strict=True) if n in part._fields},
        )
        for part, (calls, *shares) in zip(firsts, medians.tolist(), strict=True)
    ]


def _seconds(part: Any) -> float:
    return float(part.forward_s + part.backward_s)


def _median(values: Iterable[float]) -> float:
    return statistics.median(list(values) or [0.0])
