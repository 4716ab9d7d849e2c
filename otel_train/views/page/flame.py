"""The stack samples as a tree for the page's flame graph: phase, function, line, callee."""

from collections import defaultdict
from pathlib import PurePath
from typing import Any

from otel_train.store.reader.run import Run
from otel_train.views.overview import scaled_costs

MOST_PLACES = 150
"""Of one phase. The time of the others shows as a gap."""

_Sample = tuple[tuple[tuple[str, str], ...], float]
"""The short and the full name at each level, and the seconds in a step."""


def flame_data(run: Run) -> list[dict[str, Any]]:
    """Return the phases of the last launch that has steps. Times are those of its mean step."""
    table = next((each.table for each in run.launches[::-1] if each.table.steps), None)
    if table is None or not (timings := table.whole()).columns:
        return []
    phases = []
    for phase, costs in scaled_costs(table.code, timings).items():
        costliest = sorted(costs.items(), key=lambda item: -item[1])[:MOST_PLACES]
        samples = [(_path(*place), seconds) for place, seconds in costliest]
        phases.append(_node((phase, phase), sum(costs.values()), samples))
    return phases


def _path(file: str, line: int, function: str, calls: str | None) -> tuple[tuple[str, str], ...]:
    at = f"{function} ({file}:{line})"
    path = (function, f"{function} ({file})"), (f"{PurePath(file).name}:{line}", at)
    return (*path, (calls, f"{at}, in {calls}")) if calls else path


def _node(names: tuple[str, str], seconds: float, samples: list[_Sample]) -> dict[str, Any]:
    inner: dict[tuple[str, str], list[_Sample]] = defaultdict(list)
    for path, spent_s in samples:
        if path:
            inner[path[0]].append((path[1:], spent_s))
    children = [_node(key, sum(s for _, s in its), its) for key, its in inner.items()]
    return {
        "name": names[0],
        "full": names[1],
        "ms": seconds * 1e3,
        "children": sorted(children, key=lambda child: -child["ms"]),
    }
