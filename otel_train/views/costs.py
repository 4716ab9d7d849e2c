"""The largest costs of a step, each with its module or its line, whatever the verdict is."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from otel_train.base import schema, skips
from otel_train.base.phases import PHASES, WAIT_PHASES
from otel_train.diagnose import robust, wording
from otel_train.diagnose.table.code import CodePlace
from otel_train.diagnose.table.inspections import HookTime
from otel_train.diagnose.table.modules import ModuleCosts, Role, module_costs
from otel_train.diagnose.table.table import StepTable
from otel_train.record.inspected import PARALLEL_HOOK
from otel_train.record.inspections import EARLY_STEPS

MOST = 3
MOST_OF_IT = 0.8
"""A line that has less of a cost is shown with its own time."""

_OUTSIDE = (schema.OTHER, schema.BETWEEN)
_PROFILE = "To see operators and kernels, run `otel-train profile` while the job runs."
_INSPECT = (
    f"To see the modules, train for more than {EARLY_STEPS[0]} steps under `otel-train run` or "
    "@ot.instrument, with inspect_steps on."
)


@dataclass(frozen=True, slots=True)
class Cost:
    what: str
    seconds_per_step: float
    module: str | None = None
    code: CodePlace | None = None


class StepCosts:
    """Splits a launch's mean step into parts that do not overlap."""

    def __init__(self, table: StepTable, code: dict[str, list[CodePlace]]) -> None:
        self.modules, self.roles = ModuleCosts(), list[Role]()
        self.step_s = 0.0
        self.largest: list[Cost] = []
        self._code, self._ranks = code, len(table.recorded)
        if not table.timed_steps:
            return
        timings = table.whole()
        means = {
            name: robust.mean(timings[name])
            for name, row in PHASES.items()
            if row.kind in ("work", "wait") and timings.recorded((name,))
        }
        self.modules = module_costs(table, timings)
        self.roles, self.step_s = self.modules.roles(), sum(means.values())
        costs = [*self._in_modules(), *self._in_phases(means)]
        self.largest = sorted(costs, key=lambda each: -each.seconds_per_step)[:MOST]

    def heading(self) -> str:
        mean = ", as a mean over the ranks" if self._ranks > 1 else ""
        return f"The largest costs in a step of {wording.duration(self.step_s)}{mean}:"

    def rows(self) -> list[list[str]]:
        return [
            [wording.duration(s := each.seconds_per_step), f"{s / self.step_s:.0%}", _text(each)]
            for each in self.largest
        ]

    def remarks(self) -> list[str]:
        """Return what else stands out, what was not measured, and what would show more."""
        shown = {each.module for each in self.largest}
        odd = [each for each in self.roles if each.times_its_siblings and each.name not in shown]
        said = [f"Also: {_what(e)}, {wording.duration(e.seconds)} a step." for e in odd[:MOST]]
        said += [text for reason, text in skips.SENTENCES.items() if reason in self.modules.skipped]
        return [*said, _PROFILE if self.modules.steps else _INSPECT]

    def _in_modules(self) -> Iterator[Cost]:
        forward = self._code.get(schema.FORWARD, ())
        for role in self.roles:
            own = (at for at in forward if (at.qualified_name or "").startswith(f"{role.kind}."))
            yield Cost(_what(role), role.seconds, role.name or role.kind, next(own, None))
        for hook in self.modules.hooks:
            yield _hook(hook, [*forward, *self._code.get(schema.BACKWARD, ())])

    def _in_phases(self, means: dict[str, float]) -> Iterator[Cost]:
        split = {schema.FORWARD: self.modules.forward_s, schema.BACKWARD: self.modules.backward_s}
        rests = dict(zip(split, self.modules.rest(), strict=True))
        for phase, seconds in means.items():
            places = self._code.get(phase, [])
            if split.get(phase):
                yield Cost(f"{phase}, outside the modules", rests[phase])
            elif phase in _OUTSIDE:
                # Unrelated helpers share this time, so each function is a cost of its own.
                yield from _by_function(places, seconds)
            else:
                what = f"waiting for other ranks in {phase}" if phase in WAIT_PHASES else phase
                yield Cost(what, seconds, code=places[0] if places else None)


def _by_function(places: list[CodePlace], seconds: float) -> Iterator[Cost]:
    costs: dict[tuple[str, str], Cost] = {}
    for at in places:
        cost = costs.get(key := (at.file, at.function), Cost("outside the phases", 0.0, code=at))
        costs[key] = replace(cost, seconds_per_step=cost.seconds_per_step + at.seconds_per_step)
    yield from costs.values()
    yield Cost("outside the phases", seconds - sum(at.seconds_per_step for at in places))


def _what(role: Role) -> str:
    if role.times_its_siblings:
        return f"module {role}, {role.times_its_siblings:.1f} times as long as those like it"
    return f"the modules {role}" if role.members > 1 else f"module {role}"


def _hook(hook: HookTime, sampled: list[CodePlace]) -> Cost:
    seconds, at = hook.forward_s + hook.backward_s, hook.place
    if hook.kind == PARALLEL_HOOK:
        return Cost("the hooks that shard the model", seconds)
    if at is None:
        return Cost(f"the {hook.kind} hook {hook.name}", seconds)
    lines = (each.line for each in sampled if (each.file, each.function) == (at.file, at.function))
    code = CodePlace(at.file, next(lines, at.line), at.function, None, seconds)
    return Cost(f"a {hook.kind} hook", seconds, code=code)


def _text(cost: Cost) -> str:
    if (at := cost.code) is None:
        return cost.what
    if at.seconds_per_step >= MOST_OF_IT * cost.seconds_per_step:
        return f"{cost.what}: {at}"
    return f"{cost.what}: {wording.duration(at.seconds_per_step)} of it in {at}"
