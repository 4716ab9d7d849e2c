"""The stack samples as trees for the page's flame graph: a phase, and then its call paths."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import PAUSES, PHASES, STEP_PHASES, WORK_PHASES
from otel_train.diagnose import robust
from otel_train.diagnose.table import code
from otel_train.diagnose.table.rows import COUNTS
from otel_train.diagnose.table.table import StepTable
from otel_train.diagnose.table.timings import GPU_MEMORY
from otel_train.sensors.paths import Call, CallPath, names_of
from otel_train.sensors.places import Place
from otel_train.store.reader.run import Run

MOST_RANKS = 16
"""This many ranks, those with the most work, have a graph of their own."""
LEAST_SHARE = 0.003
"""Of a phase. The time of a smaller box shows as a gap."""
MOST_PATHS = 100
"""Of one phase."""

_Names = tuple[str, str]
"""A box's short and its full name."""
_Sample = tuple[tuple[_Names, ...], float]
"""The boxes from the outermost on, and the seconds."""


def flame_data(run: Run) -> list[dict[str, Any]]:
    """Return the graphs of the last launch that has steps: of all ranks, and then of single ones.
    Without samples there are none."""
    table = next((each.table for each in run.launches[::-1] if each.table.steps), None)
    if table is None or not (timings := table.whole()).columns:
        return []
    numbers = timings.ranks.numbers.tolist()
    roots = _roots(table, list(range(len(numbers))))
    if not any(phase["children"] for phase in roots[0]["children"]):
        return []
    busiest = np.argsort(-robust.row_means(timings.total(WORK_PHASES)), kind="stable")
    rows = busiest[:MOST_RANKS].tolist() if len(numbers) > 1 else []
    own = [{"rank": numbers[row], "roots": _roots(table, [row])} for row in rows]
    return [{"rank": None, "roots": roots}, *(each for each in own if each["roots"][0]["ms"])]


def _roots(table: StepTable, rows: list[int]) -> list[dict[str, Any]]:
    """Return the mean step, and then the mean pause of each kind. The table gives their times, and
    the samples only the shares."""
    timings = table.whole().of_rows(np.array(rows))
    ranks = timings.ranks.numbers.tolist()
    steps = timings.stretch()
    costs, paths = table.code.by_phase(ranks, steps), table.code.paths(ranks)

    def tree(name: str, phase: str, seconds: float) -> dict[str, Any]:
        sampled_s = sum(costs.get(phase, {}).values())
        scale = seconds / sampled_s if sampled_s else 0.0
        if timings.known(GPU_MEMORY) and phase not in PAUSES:
            # The rest of the phase is the GPU's own work.
            scale = min(scale, 1.0)
        samples = [
            (_boxes(path), share * spent_s * scale)
            for place, spent_s in costs.get(phase, {}).items()
            for path, share in _shares(place, paths.get((phase, place), {}))
        ]
        costliest = sorted(samples, key=lambda sample: -sample[1])[:MOST_PATHS]
        return _node((name, name), seconds, costliest, LEAST_SHARE * seconds) | {"phase": phase}

    means = {phase: robust.mean(timings[phase]) for phase in (*STEP_PHASES, schema.COMPILE)}
    phases = [tree(phase, phase, means[phase]) for phase in STEP_PHASES if means[phase] > 0]
    step = _node(("mean step", "The mean step"), sum(each["ms"] for each in phases) / 1e3, [], 0)
    roots = [step | {"children": phases}]
    if means[schema.COMPILE] > 0:
        roots.append(tree("compiling within the mean step", schema.COMPILE, means[schema.COMPILE]))
    for pause in PAUSES:
        seconds, count = (table.sums(n)[table.recorded][rows].sum() for n in (pause, COUNTS[pause]))
        if count > 0 and seconds > 0 and pause in costs:
            roots.append(tree(f"mean {PHASES[pause].label}", pause, float(seconds / count)))
    return roots


def _shares(place: Place, paths: dict[CallPath, float]) -> Iterator[tuple[CallPath, float]]:
    """Yield the paths through a place. If the notes have none, the place itself is one."""
    if total_s := sum(paths.values()):
        yield from ((path, seconds / total_s) for path, seconds in paths.items())
    else:
        name, cell = names_of(place)
        own = Call(name, place.file, place.line, cell)
        yield (own, Call(place.calls)) if place.calls else (own,), 1.0


def _boxes(path: CallPath) -> tuple[_Names, ...]:
    """A function of the user's has a box, and below it one for each line."""
    boxes, caller = [], ""
    for name, file, line, cell in path:
        if file:
            at = f"{name} ({code.position(file, line, cell)})"
            boxes.append((name, f"{name} ({file if cell is None else f'cell {cell}'})"))
            boxes.append((code.position(PurePath(file).name, line, cell), at))
            caller = f"{at}, in "
        else:
            boxes.append((name, caller + name))
    return tuple(boxes)


def _node(names: _Names, seconds: float, samples: list[_Sample], least_s: float) -> dict[str, Any]:
    inner: dict[_Names, list[_Sample]] = defaultdict(list)
    for boxes, spent_s in samples:
        if boxes:
            inner[boxes[0]].append((boxes[1:], spent_s))
    totals = {key: sum(spent_s for _, spent_s in its) for key, its in inner.items()}
    shown = sorted((key for key in totals if totals[key] > least_s), key=lambda key: -totals[key])
    children = [_node(key, totals[key], inner[key], least_s) for key in shown]
    return {"name": names[0], "full": names[1], "ms": seconds * 1e3, "children": children}
