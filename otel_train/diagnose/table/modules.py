"""Says what each module, hook and loop costs a usual step, from several inspected ones."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from otel_train.base.phases import PASSES
from otel_train.diagnose import robust
from otel_train.diagnose.robust import Floats
from otel_train.diagnose.table.code import some_of
from otel_train.diagnose.table.inspections import (
    INDEX,
    HookTime,
    Inspection,
    Loop,
    ModuleTime,
    costliest_first,
)
from otel_train.diagnose.table.table import StepTable
from otel_train.diagnose.table.timings import Timings
from otel_train.sensors.places import Place

STANDS_OUT = 2.0
"""A module stands out if it takes this many times as long as a usual one in its role."""
ABOVE_THE_REST = 1.5
"""It must also take this many times as long as the costliest of the usual ones."""
LEAST_EXCESS = 0.03
"""The difference must also be this share of the two phases."""
MOST_SCALE = 1.25
"""If a phase's mean is longer than in so many inspected steps, other steps do something else."""
_TIMES = ("forward_s", "backward_s", "recomputed_s")
_LISTS = {"modules": 1, "hooks": 3, "loops": 2}
"""How many of its first fields tell a part from the others in its list."""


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
        # These names say nothing: "module" is what DDP calls the model.
        return kind if self.name in ("", "*", "module", self.kind) else f"{self.name} ({kind})"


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
    places: dict[str, Place] = field(default_factory=dict)
    """Where each class's `forward` begins."""
    unseen_s: tuple[float, float] = (0.0, 0.0)
    """What each phase's mean has from steps that are slower than the inspected ones."""

    def rest(self) -> tuple[float, float]:
        """Return the forward and the backward time outside all modules and hooks."""
        parts: list[ModuleTime | HookTime] = [*self.modules, *self.hooks]
        forward_s = self.forward_s - self.unseen_s[0] - sum(each.forward_s for each in parts)
        backward_s = self.backward_s - self.unseen_s[1] - sum(each.backward_s for each in parts)
        return max(0.0, forward_s), max(0.0, backward_s)

    def roles(self) -> list[Role]:
        groups, names = defaultdict(list), roles_of(self.modules)
        for each in self.modules:
            groups[names[each.name], each.kind].append(each)
        least_s, roles = LEAST_EXCESS * (self.forward_s + self.backward_s), []
        for (name, kind), members in groups.items():
            usual_s = max(statistics.median_low(each.seconds for each in members), 1e-6)
            limit_s = max(STANDS_OUT * usual_s, usual_s + least_s)
            odd = [each for each in members if each.seconds > limit_s]
            if odd and odd[-1].seconds < ABOVE_THE_REST * members[len(odd)].seconds:
                odd = members
            if 2 * len(odd) >= len(members):
                # Where many differ, as the stages of a ResNet do, only a far costlier one is odd.
                is_far = members[2:] and members[0].seconds > STANDS_OUT * members[1].seconds
                odd = members[:1] if is_far else []
            roles += [Role(e.name, kind, 1, *e[2:], e.seconds / usual_s) for e in odd]
            rest = [each for each in members if each not in odd]
            sums: list[Any] = [sum(column) for column in zip(*(e[2:] for e in rest), strict=True)]
            roles.append(Role(name if rest[1:] else rest[0].name, kind, len(rest), *sums))
        return costliest_first(roles)


def roles_of(modules: Iterable[ModuleTime]) -> dict[str, str]:
    """Map `layers.3.mlp.0` to `layers.*.mlp.0`: a * stands for the number of a repeated block.

    A block is repeated if it has two siblings of its class, or only siblings of its class.
    """
    kinds = {each.name: each.kind for each in modules}
    children: dict[str, Counter[str]] = defaultdict(Counter)
    for name, kind in kinds.items():
        for found in INDEX.finditer(name):
            if found.end() == len(name):
                children[name[: found.start()]][kind] += 1

    def general(found: re.Match[str]) -> str:
        siblings = children.get(found.string[: found.start()], Counter())
        is_repeated = len(siblings) < 2 or siblings[kinds.get(found.string[: found.end()], "")] > 2
        return "*" if is_repeated else found[0]

    return {name: INDEX.sub(general, name) for name in kinds}


def inspections(
    table: StepTable, ranks: Iterable[int], steps: Collection[int] | None = None
) -> list[Inspection]:
    """Return those in `steps` of some of the ranks, spread evenly."""
    return [each for of_rank in _by_rank(table, ranks, steps) for each in of_rank]


def module_costs(table: StepTable, timings: Timings) -> ModuleCosts:
    """Return the mean costs of these steps and ranks. In a pipeline, of its busiest stage.

    The inspected steps give each module's share of a phase, and all steps give the phase's time.
    """
    if not timings.columns or not any(table.inspections.values()):
        return ModuleCosts()
    work = robust.row_means(timings.total(PASSES))
    rows = max(timings.ranks.by_stage(), key=lambda rows: np.nan_to_num(work[rows]).mean())
    timings = timings.of_rows(rows)
    steps = range(timings.first_steps.min(), timings.last_steps.max() + 2)
    by_rank = _by_rank(table, timings.ranks.numbers.tolist(), steps)
    costs = _mean([measured(each) for each in by_rank])
    scales, unseen_s = [], []
    for phase, inspected_s in zip(PASSES, (costs.forward_s, costs.backward_s), strict=True):
        mean_s = robust.mean(timings[phase]) if inspected_s else 0.0
        scales.append(min(mean_s / inspected_s, MOST_SCALE) if inspected_s else 0.0)
        unseen_s.append(max(0.0, mean_s - MOST_SCALE * inspected_s))
        setattr(costs, f"{phase}_s", mean_s)
    costs.unseen_s = unseen_s[0], unseen_s[1]
    for name in _LISTS:
        scaled = (_scaled(each, *scales) for each in getattr(costs, name))
        setattr(costs, name, costliest_first(scaled))
    return costs


def measured(found: list[Inspection]) -> ModuleCosts:
    """Return the costs in a usual one of these inspected steps."""
    costs = _described(found, {each.step for each in found})
    timed = [each for each in found if each.forward_s or each.backward_s]
    usual = {name: _medians(timed, name) for name in _LISTS}
    scales = []
    for phase in _TIMES[:2]:
        split = [each for each in timed if getattr(each, phase)]
        rest_s = _median(max(0, getattr(e, phase) - _sum(e.modules, e.hooks, phase)) for e in split)
        parts_s = _sum(usual["modules"], usual["hooks"], phase) + rest_s
        # On a busy machine, the medians of the parts add up to less than the median of their sum.
        setattr(costs, phase, max(parts_s, _median(getattr(each, phase) for each in split)))
        scales.append(getattr(costs, phase) / parts_s if parts_s else 0.0)
    # A loop's time is itself a sum, so its median needs no such correction.
    costs.loops = costliest_first(usual.pop("loops"))
    for name, parts in usual.items():
        setattr(costs, name, costliest_first(_scaled(each, *scales) for each in parts))
    return costs


def _described(found: list[Inspection] | list[ModuleCosts], steps: set[int]) -> ModuleCosts:
    skipped = {reason for each in found for reason in each.skipped}
    places = {kind: place for each in found for kind, place in each.places.items()}
    return ModuleCosts(sorted(steps), skipped=skipped, places=places)


def _by_rank(
    table: StepTable, ranks: Iterable[int], steps: Collection[int] | None
) -> list[list[Inspection]]:
    chosen = some_of([kept for rank in ranks if (kept := table.inspections.get(rank))])
    return [[each for each in kept if steps is None or each.step in steps] for kept in chosen]


def _medians(found: list[Inspection], name: str) -> list[Any]:
    """Return each part of that list once, with its median calls and times."""
    firsts, table = _table([getattr(each, name) for each in found], _LISTS[name])
    wholes = np.array([(1, e.forward_s, e.backward_s, e.backward_s) for e in found]).reshape(-1, 4)
    medians = np.zeros((len(firsts), 4))
    for at in range(4):
        if firsts and (timed := wholes[:, at] > 0).any():
            values = table[:, timed, at]
            # A module that only some steps run, as an expert may, costs its mean.
            always = (table[:, timed, 0] > 0).all(axis=1)
            medians[:, at] = np.where(always, np.median(values, axis=1), values.mean(axis=1))
    return list(map(_with, firsts, medians.tolist()))


def _mean(ranks: list[ModuleCosts]) -> ModuleCosts:
    costs = _described(ranks, {step for each in ranks for step in each.steps})
    if ranks := [each for each in ranks if each.modules]:
        costs.forward_s = statistics.fmean(each.forward_s for each in ranks)
        costs.backward_s = statistics.fmean(each.backward_s for each in ranks)
        for name, key in _LISTS.items():
            firsts, table = _table([getattr(each, name) for each in ranks], key)
            setattr(costs, name, list(map(_with, firsts, table.mean(axis=1).tolist())))
    return costs


def _table(lists: list[list[Any]], key_fields: int) -> tuple[list[Any], Floats]:
    """Return the distinct parts, and for each its calls and three times in each of the lists."""
    rows: dict[Any, int] = {}
    firsts: list[Any] = []
    cells = []
    for column, parts in enumerate(lists):
        for part in parts:
            if (row := rows.setdefault(part[:key_fields], len(rows))) == len(firsts):
                firsts.append(part)
            cells.append((row, column, part.calls, *(getattr(part, n, 0.0) for n in _TIMES)))
    values, table = np.reshape(cells, (-1, 6)), np.zeros((len(rows), len(lists), 4))
    np.add.at(table, (*values[:, :2].T.astype(int),), values[:, 2:])
    return firsts, table


def _with(part: Any, numbers: list[float]) -> Any:
    """Every kind of part ends in its calls and its times."""
    calls, *times = numbers if type(part) is ModuleTime else numbers[:3]
    return part._make((*part[: -1 - len(times)], max(1, round(calls)), *times))


def _scaled(part: Any, forward: float, backward: float) -> Any:
    again_s = getattr(part, "recomputed_s", 0.0) * backward
    return _with(part, [part.calls, part.forward_s * forward, part.backward_s * backward, again_s])


def _sum(modules: list[ModuleTime], hooks: list[HookTime], phase: str) -> float:
    return float(sum(getattr(each, phase) for each in (*modules, *hooks)))


def _median(values: Iterable[float]) -> float:
    return statistics.median(list(values) or [0.0])
