"""The numbers behind the page's charts, cut down to a size that does not depend on the run's."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import PHASES, STEP_PHASES
from otel_train.diagnose import robust, wording
from otel_train.diagnose.evidence import typical_step_s
from otel_train.diagnose.robust import Flags, Floats, Ints
from otel_train.diagnose.table.table import StepTable
from otel_train.diagnose.table.timings import Timings
from otel_train.store.reader.launch import Launch
from otel_train.store.reader.run import Run
from otel_train.views.page import curves, edges, marks, waterfalls
from otel_train.views.page.curves import Stretch
from otel_train.views.page.page_spans import read_spans
from otel_train.views.page.waterfalls import OpenableStep
from otel_train.views.summary import RunReport

MOST_COLUMNS = 400
MOST_ROWS = 128
"""Of the heat map. With more, one slow rank would be thinner than a pixel or two."""
MOST_BARS = 520_000
"""In all waterfalls together. Each takes 5 bytes, before base64."""
MOST_BARS_IN_A_STEP = 24_000
LEAST_BARS = 12
"""For each rank in a waterfall. To keep them, a large run gets fewer columns."""
LEAST_INSPECTED_BARS = 48
MOST_INSPECTED = 16
"""So many inspected steps can be opened, if the run has few ranks."""
MOST_CHANGED_LAUNCHES = 3
LONGEST_NAME = 100


def chart_data(
    summary: RunReport, blamed_phases: set[str], named: dict[str, set[int]], base: Run | None
) -> dict[str, Any] | None:
    """Return what the page draws over the steps; None if there are none.

    A column stands for several neighbouring steps when there are too many, and opens the one among
    them that was most out of line. The `named` steps, by launch id, can be opened too, and so can
    the latest inspected steps and the steps on both sides of a change.
    """
    run = summary.run
    launches = [launch for launch in run.launches if launch.table.steps]
    if not launches:
        return None
    numbers = {launch.id: number for number, launch in enumerate(run.launches, 1)}
    known = np.unique(np.concatenate([x.table.ranks.numbers[x.table.recorded] for x in launches]))
    ranks = np.union1d(known, np.arange(max(launch.world_size for launch in launches)))
    affordable = MOST_BARS // (LEAST_BARS * len(known))
    inspected = [(x.id, step) for x in launches for step in marks.inspected_steps(x.table)]
    named = {launch_id: set(steps) for launch_id, steps in named.items()}
    for launch_id, step in inspected[::-1][: min(MOST_INSPECTED, affordable // 32)]:
        named[launch_id].add(step)
    changed: dict[str, list[int]] = {}
    for launch in launches[-MOST_CHANGED_LAUNCHES:]:
        timed = _shown(launch.table)
        changed[launch.id] = firsts = edges.first_steps_after(
            run, launch, timed, summary.diagnosis.found
        )
        named[launch.id].update(firsts, _steps_before(firsts, timed, launch))
    # A change also cuts a column in two.
    taken = sum(map(len, [*named.values(), *changed.values()]))
    spare = max(affordable // 2, affordable - taken)
    room = max(1, min(MOST_COLUMNS, spare))
    shown = {launch.id: _shown(launch.table) for launch in launches[-room:]}
    width = math.ceil(sum(each.columns for each in shown.values()) / (room - len(shown) + 1))
    ranks_per_row = math.ceil(len(ranks) / MOST_ROWS)

    columns: list[dict[str, Any]] = []
    stretches, openable, wanted = [], [], {}
    for launch in run.launches:
        own, whole = [], shown.get(launch.id)
        parts = _parts(whole, width, changed.get(launch.id, [])) if whole else []
        for part, excess, worst in _columns(launch, whole, parts, blamed_phases, len(columns)):
            heat = np.full(len(ranks), np.nan)
            heat[np.searchsorted(ranks, part.ranks.numbers)] = excess
            own.append(worst)
            stretches.append(Stretch(launch, part))
            columns.append(
                {
                    "launch": numbers[launch.id],
                    "first": int(part.first_steps[0]),
                    "last": int(part.last_steps[-1]),
                    "phases": [_ms(robust.mean(part[phase])) for phase in STEP_PHASES],
                    "nonfinite": curves.is_nonfinite(part),
                    "opens": worst.step,
                    **_heat_cells(heat, ranks, ranks_per_row, launch.world_size),
                }
            )
        spanned = {each.column: columns[each.column] for each in own if each.column is not None}
        for step in named[launch.id] - {each.step for each in own}:
            own.append(_named_step(launch, step, blamed_phases, spanned))
        openable += sorted(own, key=_position)
        # The spans of a step that ran twice would be mixed up.
        steps = np.array([each.step for each in own], dtype=int)
        wanted[launch.id] = set((steps[~_ran_twice(whole, steps)] if whole else steps).tolist())

    spans = read_spans(run, wanted, named)
    names = {name: code for code, name in enumerate(("span", schema.ITERATION, *PHASES))}
    per_rank = max(1, min(MOST_BARS_IN_A_STEP, MOST_BARS // len(openable)) // len(known) - 1)
    packed = []
    for each in openable:
        has_modules = (each.launch.id, each.step) in inspected
        least = LEAST_INSPECTED_BARS if has_modules and each.timings is None else 0
        about = {"launch": numbers[each.launch.id], "inspected": has_modules}
        packed.append(about | waterfalls.pack(each, spans, max(per_rank, least), names))
    opened = [launch for launch in run.launches if launch.id in shown or named[launch.id]]
    return {
        "phases": STEP_PHASES,
        "spanNames": [name[:LONGEST_NAME] for name in names],
        "stepMs": _ms(typical_step_s(shown[launches[-1].id])),
        "ranks": ranks.tolist(),
        "ranksPerRow": ranks_per_row,
        "launchRanks": {numbers[x.id]: x.table.ranks.numbers.tolist() for x in opened},
        "absentRanks": {numbers[x.id]: _absent_ranks(x) for x in opened},
        "columns": columns,
        "waterfalls": packed,
        "curves": curves.curve_data(stretches, spans, base),
        "logsLoss": any(spans.losses.values()),
        "marks": marks.mark_data(summary, stretches, spans),
    }


def _absent_ranks(launch: Launch) -> str:
    absent = set(range(launch.world_size)) - set(launch.table.ranks.numbers.tolist())
    return wording.ranks(absent) if absent else ""


def _steps_before(steps: list[int], whole: Timings, launch: Launch) -> Iterator[int]:
    """Yield the last timed step before each."""
    inspected = marks.inspected_steps(launch.table)
    for step in steps:
        if whole.steps_per_column == 1:
            yield int(whole.last_steps[np.argmax(whole.first_steps == step) - 1])
        else:
            yield step - 1 - (step - 1 in inspected)


def _parts(whole: Timings, width: int, changes: list[int]) -> list[slice]:
    """Return the table's columns for each of the page's. None of those reaches across a change."""
    cut = np.isin(whole.first_steps, changes)
    for step in changes:
        # A column of the table that has the change inside it stays by itself.
        mixed = (whole.first_steps < step) & (step <= whole.last_steps)
        cut |= mixed | np.r_[False, mixed[:-1]]
    cut[::width] = True
    return [slice(*each) for each in pairwise([*np.flatnonzero(cut).tolist(), whole.columns])]


def _columns(
    launch: Launch,
    whole: Timings | None,
    parts: list[slice],
    blamed_phases: set[str],
    first_column: int,
) -> Iterator[tuple[Timings, Floats, OpenableStep]]:
    """Yield each column's steps, each rank's mean excess in them, and the step that it opens."""
    if whole is None:
        return
    # Where the table has only means, it has still kept its longest steps as they were.
    single = launch.table.latest_and_longest() if whole.steps_per_column > 1 else whole
    usual_s = robust.median(waterfalls.lengths_s(whole))
    excess, single_excess = _excess(whole, blamed_phases), _excess(single, blamed_phases)
    oddness, single_oddness = (
        np.fmax(robust.column_maxima(its), waterfalls.lengths_s(timings) - usual_s)
        for timings, its in ((whole, excess), (single, single_excess))
    )
    once = ~_ran_twice(whole, single.first_steps)
    for column, where in enumerate(parts, first_column):
        part = whole.select(where)
        source, its, at = whole, excess, where.start + int(oddness[where].argmax())
        steps = single.first_steps
        among = np.flatnonzero(
            once & (part.first_steps[0] <= steps) & (steps <= part.last_steps[-1])
        )
        if among.size and single_oddness[among].max() > oddness[at]:
            source, its, at = single, single_excess, int(among[single_oddness[among].argmax()])
        worst = OpenableStep(
            launch=launch,
            step=int(source.first_steps[at]),
            timings=source.select(slice(at, at + 1)),
            excess=its[:, at],
            column=column,
        )
        yield part, robust.row_means(excess[:, where]), worst


def _named_step(
    launch: Launch, step: int, blamed_phases: set[str], columns: dict[int, dict[str, Any]]
) -> OpenableStep:
    timings = waterfalls.find_step(launch.table, step)
    around = [at for at, each in columns.items() if each["first"] <= step <= each["last"]]
    if not around and timings is None and step <= launch.table.last_step:
        # A step that was set aside goes with the column before it.
        around = [at for at, each in columns.items() if each["last"] < step][-1:]
    return OpenableStep(
        launch=launch,
        step=step,
        timings=timings,
        excess=None if timings is None else _excess(timings, blamed_phases)[:, 0],
        column=next(iter(around), None),
    )


def _position(opened: OpenableStep) -> tuple[float, int]:
    """Return a step's place in the order. Warm-up comes first, and an unfinished step last."""
    if opened.column is not None:
        return opened.column, opened.step
    return (math.inf if opened.step > opened.launch.table.last_step else -1), opened.step


def _ran_twice(timings: Timings, steps: Ints) -> Flags:
    back = np.flatnonzero(timings.first_steps[1:] <= timings.last_steps[:-1])
    again, before = timings.first_steps[back + 1], timings.last_steps[back]
    twice: Flags = ((again <= steps[:, None]) & (steps[:, None] <= before)).sum(axis=1) > 0
    return twice


def _shown(table: StepTable) -> Timings:
    """Leave the warm-up out, as it would dwarf the rest, unless there is nothing else."""
    whole = table.whole()
    return whole if whole.columns else table.warm_up.of_rows(table.recorded)


def _excess(timings: Timings, blamed_phases: set[str]) -> Floats:
    """Return own work beyond the peers'; for a rank without peers, beyond its own usual step."""
    work = timings.total(tuple(sorted(blamed_phases.union(timings.trusted_phases()))))
    excess = work - robust.row_medians(work)[:, None]
    for rows in timings.ranks.by_stage():
        if len(rows) > 1:
            # Where the peers' steps are missing, nothing shows that they were quicker.
            excess[rows] = np.nan_to_num(robust.excess_over_peers(work[rows])) + 0 * work[rows]
    return excess


def _heat_cells(heat: Floats, ranks: Ints, ranks_per_row: int, world_size: int) -> dict[str, Any]:
    """Return each row's slowest rank and, if some rank has no data, each row's count of those."""
    padded = np.append(heat, np.full(-len(heat) % ranks_per_row, np.nan))
    worst = np.nan_to_num(padded, nan=-np.inf).reshape(-1, ranks_per_row).argmax(axis=1)
    starts = np.arange(len(worst)) * ranks_per_row
    worst += starts
    absent = np.add.reduceat((np.isnan(heat) & (ranks < world_size)).astype(int), starts)
    cells = {"heat": [_ms(value) for value in heat[worst].tolist()], "who": ranks[worst].tolist()}
    return cells | ({"absent": absent.tolist()} if absent.any() else {})


def _ms(seconds: float) -> float | None:
    return None if math.isnan(seconds) else float(f"{seconds * 1e3:.4g}")
