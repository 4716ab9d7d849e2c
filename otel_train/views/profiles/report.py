"""Everything that the report says about one profile of a job, which has a trace for each rank."""

from dataclasses import dataclass, replace
from statistics import median

from otel_train.diagnose import wording
from otel_train.diagnose.diagnosis import Diagnosis
from otel_train.diagnose.findings import HEALTHY, INCONCLUSIVE, REGRESSION, STALL, Statement
from otel_train.diagnose.profiles import ranks
from otel_train.diagnose.profiles.origins import Origin
from otel_train.diagnose.profiles.profile import Cost, Profile
from otel_train.diagnose.table.code import sentence
from otel_train.views.profiles.change import Change

_GLOSSES = {"record_param_comms": "record_param_comms (NCCL)"}


@dataclass(frozen=True, kw_only=True, slots=True)
class Profiles:
    name: str
    ranks: list[Profile]
    """In ascending order, and never empty."""
    diagnosis: Diagnosis
    alone: bool
    """There is no traced run, so the profile's verdict is the report's."""
    change: Change | None = None

    @property
    def shown(self) -> Profile:
        """The rank whose operators are listed: the one that the others wait for."""
        blamed = {each.rank for each in self.diagnosis.stragglers}
        return min(self.ranks, key=lambda each: (each.rank not in blamed, each.waiting_s))

    @property
    def world_size(self) -> int:
        return max(each.world_size for each in self.ranks)

    @property
    def title(self) -> str:
        whose = wording.count(self.world_size, "rank")
        if len(self.ranks) < self.world_size:
            whose = f"{wording.ranks(each.rank for each in self.ranks)} of {self.world_size:,}"
        length = wording.duration(median(each.step_s for each in self.ranks))
        steps = f"{wording.count(self.shown.steps, 'step')} of " if self.shown.steps else ""
        return f"Profile {self.name}: {whose}, {steps}{length}"

    def statements(self) -> list[Statement]:
        """Return at least one, the gravest first. The last names the largest costs."""
        found = [each for each in self.diagnosis.found if each.kind != REGRESSION]
        said = [each.statement() for each in self.diagnosis.stragglers]
        uneven = None if said else ranks.uneven_waits(self.ranks)
        said += [each.statement() for each in Diagnosis(found).findings]
        said += [uneven] if uneven else []
        said += [Statement(INCONCLUSIVE, doubt) for doubt in self.diagnosis.doubts]
        said = said or [self._no_fault()]
        costs = _largest_costs(self.shown, several=len(self.ranks) > 1)
        if self.change and (own := self.change.statement):
            said.insert(len(said) if own.status == HEALTHY and not self.change.faster else 0, own)
        return [*(replace(each, steps=()) for each in said), *costs]

    def _no_fault(self) -> Statement:
        """A few steps say nothing of the loss, of stalls or of the ending, so none is healthy."""
        shown = self.shown
        busy_s = shown.total_s - shown.gpu.idle_seconds if shown.gpu else shown.compute_s
        working = "The GPU works" if shown.gpu else "Operators run"
        headline = (
            f"{working} {busy_s / shown.total_s:.0%} of the time, and no check found a fault."
        )
        limit = "A few profiled steps cannot show that the whole run is healthy."
        return Statement(INCONCLUSIVE, headline, limit if self.alone else "")


def short_name(name: str, longest: int) -> str:
    name = _GLOSSES.get(name, name).removeprefix("void ").replace("(anonymous namespace)::", "")
    name = name.replace("at::native::", "")
    return name if len(name) <= longest else f"{name[: longest - 3]}..."


def source(cost: Cost) -> str:
    """Name the module and the function that have the largest part of a cost."""
    if cost.origin == Origin():
        return ""
    modules, frame = cost.origin
    text = ", ".join(filter(None, ["/".join(modules[-2:]), frame and str(frame.costing(0))]))
    share = cost.origin_seconds / max(cost.seconds, 1e-12)
    return text if share > 0.995 else f"{share:.0%} in {text}"


def _largest_costs(profile: Profile, *, several: bool) -> list[Statement]:
    # Kernels in a CUDA graph have no operators.
    owned_s, kernels_s = (
        sum(c.seconds for c in costs) for costs in (profile.operators, profile.kernels)
    )
    by_kernel = owned_s < kernels_s / 2
    if not (costs := (profile.kernels if by_kernel else profile.operators)[:3]):
        return []
    names = [f"{short_name(c.name, 50)} ({c.seconds / profile.total_s:.0%})" for c in costs]
    what = "kernels" if by_kernel else "operators"
    whose = f" on rank {profile.rank}" if several else ""
    headline = f"The costliest {what}{whose} are {wording.listed(names)}."
    sources = [f"{short_name(c.name, 50)}: {source(c)}." for c in costs if source(c)]
    advice = "The trace opens in Perfetto, with every call."
    if by_kernel:
        advice = "Most kernels have no operator here. Profile the CPU too, and without CUDA graphs."
    elif not sources:
        advice = "Profile with with_stack=True to see their modules and code."
    return [*_python(profile), Statement(STALL, headline, " ".join(sources), advice)]


def _python(profile: Profile) -> list[Statement]:
    """Without a GPU, the operators may be the smaller part of the time."""
    share = 1 - (profile.compute_s + profile.loader_s + profile.waiting_s) / profile.total_s
    if profile.gpu or profile.gpu_unrecorded or share < 0.5:
        return []
    headline = f"{share:.0%} of the time passes outside the operators, the loader and collectives."
    costliest = sorted(profile.functions.items(), key=lambda each: -each[1])[:2]
    places = [frame.costing(profile.per_step(seconds)) for frame, seconds in costliest]
    return [
        Statement(STALL, headline, code=sentence(places, "a step" if profile.steps else "in all"))
    ]
