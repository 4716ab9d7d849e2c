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
ALL_OF_IT = 0.9
"""A module with this much of its time in backward is said to be slow there."""
MOST_OF_IT = 0.8
"""A line that has less of a cost is shown with its own time."""

_ENGINE = ("backward", "grad")
_OUTSIDE = (schema.OTHER, schema.BETWEEN)
_PROFILE = "To see operators and kernels, run `otel-train profile` while the job runs."
_PROFILE_BELOW = "The operators and kernels are in the profile below."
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
        costs = [each for each in costs if each.seconds_per_step > 0]
        self.largest = sorted(costs, key=lambda each: -each.seconds_per_step)[:MOST]

    def heading(self) -> str:
        mean = ", as a mean over the ranks" if self._ranks > 1 else ""
        return f"The largest costs in a step of {wording.duration(self.step_s)}{mean}:"

    def rows(self) -> list[list[str]]:
        return [
            [wording.duration(s := each.seconds_per_step), f"{s / self.step_s:.0%}", _text(each)]
            for each in self.largest
        ]

    def remarks(self, *, has_profile: bool = False) -> list[str]:
        """Return what else stands out, what was not measured, and what would show more."""
        shown = {each.module for each in self.largest}
        odd = [each for each in self.roles if each.times_its_siblings and each.name not in shown]
        said = [f"Also: {_what(e)}, {wording.duration(e.seconds)} a step." for e in odd[:MOST]]
        said += [text for reason, text in skips.SENTENCES.items() if reason in self.modules.skipped]
        profile = _PROFILE_BELOW if has_profile else _PROFILE
        return [*said, profile if self.modules.steps else _INSPECT]

    def _in_modules(self) -> Iterator[Cost]:
        for role in self.roles:
            yield Cost(_what(role), role.seconds, role.name or role.kind, self._code_of(role))
        sampled = [*self._code.get(schema.FORWARD, ()), *self._code.get(schema.BACKWARD, ())]
        for hook in self.modules.hooks:
            yield _hook(hook, sampled)

    def _code_of(self, role: Role) -> CodePlace | None:
        """Return the module's costliest line, or else where its code or its parent's begins."""
        if role.backward_s > ALL_OF_IT * role.seconds:
            # The samples do not know whose custom backward they are in, but its time tells.
            hooks = {each.place.function for each in self.modules.hooks if each.place}
            for at in self._code.get(schema.BACKWARD, ()):
                is_engine = (at.calls or "").endswith(_ENGINE) or at.function in hooks
                if not is_engine and 0.5 < at.seconds_per_step / role.backward_s < 1.5:
                    return replace(at, seconds_per_step=min(at.seconds_per_step, role.seconds))
        for at in self._code.get(schema.FORWARD, ()):
            is_its = (at.qualified_name or "").startswith(f"{role.kind}.") and not at.calls
            if is_its and 0.5 * role.seconds < at.seconds_per_step:
                return replace(at, seconds_per_step=min(at.seconds_per_step, role.seconds))
        parent = role.name.rpartition(".")[0]
        kinds = [role.kind, *(each.kind for each in self.modules.modules if each.name == parent)]
        if kind := next((each for each in kinds if each in self.modules.places), None):
            file, line, function, _ = self.modules.places[kind]
            return CodePlace(file, line, function, None, role.seconds, f"{kind}.{function}")
        return None

    def _in_phases(self, means: dict[str, float]) -> Iterator[Cost]:
        split = {schema.FORWARD: self.modules.forward_s, schema.BACKWARD: self.modules.backward_s}
        rests = dict(zip(split, self.modules.rest(), strict=True))
        unseen = dict(zip(split, self.modules.unseen_s, strict=True))
        for phase, seconds in means.items():
            places = self._code.get(phase, [])
            if split.get(phase):
                yield Cost(f"{phase}, outside the modules", rests[phase])
                yield Cost(
                    f"{phase}, in steps that are slower than the inspected ones", unseen[phase]
                )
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
    what = "elsewhere outside the phases" if places else "outside the phases"
    yield Cost(what, seconds - sum(at.seconds_per_step for at in places))


def _what(role: Role) -> str:
    text = f"the modules {role}" if role.members > 1 else f"module {role}"
    text += ", in backward" if role.backward_s > ALL_OF_IT * role.seconds else ""
    if role.times_its_siblings:
        text += f", {role.times_its_siblings:.1f} times as long as those like it"
    return text


def _hook(hook: HookTime, sampled: list[CodePlace]) -> Cost:
    seconds, at = hook.seconds, hook.place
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
