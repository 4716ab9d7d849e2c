"""Links each statement to its evidence, and to the steps and the ranks that it is about."""

from typing import NamedTuple
from urllib.parse import urlencode

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import WORK_PHASES
from otel_train.diagnose import robust
from otel_train.diagnose.findings import (
    NONFINITE_LOSS,
    STALL,
    Finding,
    Statement,
    Straggler,
)
from otel_train.diagnose.table.timings import Timings
from otel_train.store.reader.launch import Launch
from otel_train.views.figures.overview import Memory
from otel_train.views.page import waterfalls
from otel_train.views.summary import RunReport

MOST_RANKS = 8

_MEMORY, _LOSS = ("the memory chart", "memory"), ("the loss curve", "loss")
_CHARTS = {
    "memory_growth": _MEMORY,
    "memory_pressure": _MEMORY,
    NONFINITE_LOSS: _LOSS,
    "not_learning": _LOSS,
    "slowdown": ("the step times", "phases"),
    "checkpoint_stall": ("the saves", "phases"),
    "validation_heavy": ("the validations", "phases"),
    "workload_imbalance": ("the ranks' work", "heatmap"),
}
"""The kinds of finding that no single step shows, with the link's text and the chart's id."""
_IN_MODULES = ("many_small_calls", "slow_hook", "padding", "full_precision")
_IN_SOME_STEPS = ("periodic_stall", "frequent_stalls", "recompiles", "gc_pause")


class Link(NamedTuple):
    text: str
    href: str


class _Place(NamedTuple):
    launch: int
    """Its index."""
    step: int


class Links:
    """Makes the links of one page, and keeps the steps that they need."""

    def __init__(self, summary: RunReport) -> None:
        self._summary, self._launches = summary, summary.run.launches
        self._ranks = {n for each in self._launches for n in each.table.ranks.numbers.tolist()}
        self.steps: dict[str, set[int]] = {launch.id: set() for launch in self._launches}
        """By launch id."""

    def of(self, said: Statement) -> list[Link]:
        """Return the link to the evidence first. A rank leads to the same step as that."""
        if not self._summary.iterations:
            return []
        ranks = [rank for rank in said.ranks if rank in self._ranks and len(self._ranks) > 1]
        its_rank = ranks[0] if len(ranks) == 1 else None
        named = {step: self._place(said, step) for step in said.steps}
        text, view, place = self._evidence(said)
        place = place or next(iter(named.values()), None)
        links = [Link(text, self._href(place, its_rank, view))] if text else []
        links += [Link(f"rank {n}", self._href(place, n, view)) for n in ranks[:MOST_RANKS]]
        return links + [Link(f"step {n}", self._href(at, its_rank)) for n, at in named.items()]

    def to_modules(self) -> Link | None:
        """Return the link to the last inspected step, if the modules were timed."""
        place = self._inspected()
        return place and Link(f"step {place.step}", self._href(place, None))

    def _evidence(self, said: Statement) -> tuple[str, str | None, _Place | None]:
        """Return the link's text, its chart and its step. Without a text, a step that the
        statement names is the evidence."""
        found, summary = said.found, self._summary
        if found is None:
            short = any(
                each.cause and each.rank in said.ranks and each.step in said.steps
                for each in summary.failures
            )
            drawn = summary.overview.memory != Memory()
            return (*_MEMORY, None) if short and drawn else ("", None, None)
        if found.kind == "duplicate_data" or (
            found.kind == "not_learning" and not summary.overview.loss
        ):
            return "", None, None
        if found.kind in _CHARTS:
            lasting = found.kind in ("slowdown", "workload_imbalance")
            return *_CHARTS[found.kind], self._telling(found, said.ranks) if lasting else None
        if found.kind in _IN_MODULES and (place := self._inspected()):
            return "the modules", None, place
        if found.first_step is not None and found.last_step is None:
            return "", None, None
        place = self._telling(found, said.ranks)
        text = "the worst step" if _is_sporadic(found) else "a typical step"
        return text if place else "", None, place

    def _telling(self, found: Finding | Straggler, ranks: tuple[int, ...]) -> _Place | None:
        """Return a step that shows the problem, from the launch that shows it best."""
        candidates = []
        for at, table in enumerate(each.table for each in self._launches):
            sources = [table.whole()] if table.timed_steps else []
            if sources and _is_sporadic(found):
                sources.append(table.latest_and_longest())
            for timings in sources:
                if scored := _telling_step(timings, found, ranks):
                    candidates.append((scored[0], _Place(at, scored[1])))
        return max(candidates)[1] if candidates else None

    def _inspected(self) -> _Place | None:
        summary = self._summary
        if not summary.costs.roles:
            return None
        at = next(at for at, each in enumerate(self._launches) if each is summary.trained)
        return _Place(at, summary.costs.modules.steps[-1])

    def _place(self, said: Statement, step: int) -> _Place:
        # A hang or a failure that the run has got over has the status of a finding.
        ended = said.found is None and said.status != STALL
        fits = [_fit(launch, step, ended) for launch in self._launches]
        return _Place(max(range(len(fits)), key=lambda at: (fits[at], at)), step)

    def _href(self, place: _Place | None, rank: int | None, view: str | None = None) -> str:
        fields = {"step": None, "rank": rank, "launch": None, "view": view}
        if place is not None:
            self.steps[self._launches[place.launch].id].add(place.step)
            fields["step"] = place.step
            fields["launch"] = place.launch + 1 if len(self._launches) > 1 else None
        return "#" + urlencode({key: value for key, value in fields.items() if value is not None})


def _is_sporadic(found: Finding | Straggler) -> bool:
    return found.intermittent if isinstance(found, Straggler) else found.kind in _IN_SOME_STEPS


def _telling_step(
    timings: Timings, found: Finding | Straggler, ranks: tuple[int, ...]
) -> tuple[float, int] | None:
    """Return the seconds and the number of the problem's middle step, or of its worst one."""
    phase = schema.GC if found.kind == "gc_pause" else found.phase
    seconds = timings.total((phase,) if phase else WORK_PHASES)
    blamed = np.isin(timings.ranks.numbers, ranks)
    if isinstance(found, Straggler) and not blamed.all():
        seconds = seconds - robust.row_medians(seconds[~blamed].T)
    scores = robust.column_maxima(seconds[blamed] if blamed.any() else seconds)
    during = ~np.isnan(scores)
    if found.first_step is not None and found.last_step is not None:
        during &= (timings.last_steps >= found.first_step) & (
            timings.first_steps <= found.last_step
        )
    order = np.flatnonzero(during)[np.argsort(scores[during], kind="stable")]
    if not order.size:
        return None
    at = order[-1 if _is_sporadic(found) else len(order) // 2]
    return float(scores[at]), int(timings.first_steps[at])


def _fit(launch: Launch, step: int, ended: bool) -> tuple[bool, bool, float]:
    """Rank a launch among those that ran a step: the one meant stopped in it, or took longest."""
    alarmed = any(each.step == step for each in launch.alarms)
    failed = any(each.step == step for each in launch.failures)
    was_last = bool(launch.table.steps) and 0 <= step - launch.table.last_step <= 1
    found = waterfalls.find_step(launch.table, step)
    length_s = -1.0 if found is None else float(waterfalls.lengths_s(found)[0])
    return ended and (alarmed or failed), ended and was_last, length_s
