"""Loss, throughput and memory for each column of the page's charts, beside the baseline's."""

import bisect
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from otel_train.base import schema
from otel_train.diagnose import robust
from otel_train.diagnose.robust import Floats, Ints
from otel_train.diagnose.table.timings import GPU_MEMORY, GPU_MEMORY_FREE, NONFINITE, Timings
from otel_train.store.reader.launch import Launch
from otel_train.store.reader.run import Run
from otel_train.store.reader.spans import number
from otel_train.views.figures import overview
from otel_train.views.page.page_spans import PageSpans, read_spans

LOSS, VALIDATION_LOSS = "loss", "validation loss"
RATES = ("tokens/s", "samples/s", "steps/s")
"""The first that is known is drawn."""
MEMORIES = ("host", "loader's workers", "GPU")


class Stretch(NamedTuple):
    """The steps of one column."""

    launch: Launch
    timings: Timings


def edge_before(stretches: list[Stretch], step: int | None) -> float:
    """Return where a step of one launch begins, on the axis of that launch's columns. The middle
    of a column stands for the steps inside it, and the end for a step that is unknown."""
    at = len(stretches)
    if step is not None and stretches and step <= stretches[-1].timings.last_steps[-1]:
        at = bisect.bisect_left(stretches, step, key=lambda each: each.timings.last_steps[-1])
    inside = at < len(stretches) and stretches[at].timings.first_steps[0] < step
    return at if inside else at - 0.5


def curve_data(
    stretches: list[Stretch], spans: PageSpans, base: Run | None
) -> dict[str, list[dict[str, Any]]]:
    """Return the lines of each chart that has any."""
    same = _same_steps(base, stretches) if base else []
    own = _readings(list(stretches), spans)
    before = _readings(same, read_spans(base, {}, {})) if base else {}
    rates = [name for name in RATES if name in own]
    rates = [name for name in rates if name in before] or rates
    charts = {
        chart: [
            {"name": name, "values": own[name], "baseline": before.get(name)}
            for name in lines
            if name in own
        ]
        for chart, lines in {"loss": [LOSS], "throughput": rates[:1]}.items()
    }
    charts["loss"] += _validation_line(stretches, spans)
    charts["memory"] = _memory_lines(stretches, same)
    # A run that was NaN from its start has no loss to draw, and still needs the chart.
    if not charts["loss"] and any(is_nonfinite(each.timings) for each in stretches):
        charts["loss"] = [{"name": LOSS, "values": [None] * len(stretches)}]
    return {chart: lines for chart, lines in charts.items() if lines}


def _validation_line(stretches: list[Stretch], spans: PageSpans) -> list[dict[str, Any]]:
    """A validation is drawn in the column of the step before it."""
    losses: dict[int, list[float]] = defaultdict(list)
    for launch_id, its in spans.validation_losses.items():
        columns = [at for at, each in enumerate(stretches) if each.launch.id == launch_id]
        own = [stretches[at] for at in columns]
        for step, loss in its if own else ():
            losses[columns[max(0, math.floor(edge_before(own, step)))]].append(loss)
    values = [_rounded(robust.mean(np.array(losses.get(at, [])))) for at in range(len(stretches))]
    return [{"name": VALIDATION_LOSS, "values": values, "sampled": True}] if losses else []


def _memory_lines(stretches: list[Stretch], same: list[Stretch | None]) -> list[dict[str, Any]]:
    """Return two ranks' lines for each kind of memory. The ranks take their readings in different
    steps, so one line for all of them would jump from rank to rank."""
    ranks = np.unique(np.concatenate([each.timings.ranks.numbers for each in stretches]))
    alone = all(each.launch.world_size == 1 for each in stretches)
    lines = []
    tables = zip(MEMORIES, _memories(stretches, ranks), _memories(same, ranks), strict=True)
    for kind, table, before in tables:
        for row in _telling_rows(table):
            values, baseline = ([*map(_rounded, each[row].tolist())] for each in (table, before))
            name = kind if alone else f"{kind}, rank {ranks[row]}"
            line = {"name": name, "values": values, "sampled": True}
            lines.append(line | {"baseline": baseline if any(baseline) else None})
    return lines


def _memories(stretches: Sequence[Stretch | None], ranks: Ints) -> Floats:
    """Return the bytes by kind of memory, rank and column."""
    found = np.full((len(MEMORIES), len(ranks), len(stretches)), np.nan)
    for at, stretch in enumerate(stretches):
        if stretch is None:
            continue
        launch, timings = stretch
        on_gpu = timings[schema.GPU_MEMORY_PEAK]
        if not timings.known(schema.GPU_MEMORY_PEAK) and timings.known(GPU_MEMORY):
            # Older runs stored the memory above the peak instead.
            resources = (launch.resources[row] for row in launch.table.recorded)
            totals = np.array([[number(each.get(schema.GPU_MEMORY_TOTAL))] for each in resources])
            on_gpu = np.fmax(totals - timings[GPU_MEMORY_FREE], timings[GPU_MEMORY])
        tables = timings[schema.HOST_MEMORY], timings[schema.HOST_WORKERS_MEMORY], on_gpu
        _, rows, own = np.intersect1d(ranks, timings.ranks.numbers, return_indices=True)
        found[:, rows, at] = np.fmax.reduce(tables, axis=2)[:, own]
    return np.where(found > 0, found, np.nan)


def _telling_rows(table: Floats) -> list[int]:
    """Return the rank with the most, and the one that grew most or else a typical one."""
    rows = np.flatnonzero(~np.isnan(table).all(axis=1))
    if not rows.size:
        return []
    peaks = np.nanmax(table[rows], axis=1)
    grown = peaks - robust.last_known(table[rows, ::-1])
    order = np.argsort(-peaks, kind="stable")
    chosen = rows[[order[0], grown.argmax(), order[len(order) // 2]]].tolist()
    return list(dict.fromkeys(chosen))[:2]


def _rounded(value: float) -> float | None:
    return float(f"{value:.5g}") if math.isfinite(value) else None


def _same_steps(base: Run, stretches: list[Stretch]) -> list[Stretch | None]:
    """Return the baseline's steps of the same numbers, from the last launch that ran them."""
    wholes = [Stretch(each, each.table.whole()) for each in base.launches[::-1] if each.table.steps]

    def same(steps: Timings) -> Stretch | None:
        for launch, whole in wholes:
            at = (whole.first_steps <= steps.last_steps[-1]) & (
                whole.last_steps >= steps.first_steps[0]
            )
            if at.any():
                return Stretch(launch, whole.select(at))
        return None

    return [same(each.timings) for each in stretches]


def _readings(stretches: list[Stretch | None], spans: PageSpans) -> dict[str, list[float | None]]:
    lines: dict[str, list[float | None]] = {}
    launches = {each.launch.id: each.launch for each in stretches if each}
    losses = {id_: _losses(launch, spans) for id_, launch in launches.items()}
    for at, stretch in enumerate(stretches):
        if stretch is None:
            continue
        launch, timings = stretch
        rate, step_s = overview.throughput(launch, timings), timings.mean_step_s()
        rates = rate.tokens_per_second, rate.samples_per_second, 1 / step_s if step_s > 0 else None
        values = (_mean_loss(losses[launch.id], timings), *rates)
        for name, value in zip((LOSS, *RATES), values, strict=True):
            if value is not None and math.isfinite(value):
                lines.setdefault(name, [None] * len(stretches))[at] = _rounded(value)
    return lines


def _losses(launch: Launch, spans: PageSpans) -> list[Floats]:
    """Return steps and losses from the spans, and then the sparser ones from the table."""
    table, noted = launch.table, []
    bad_from, bad_to = np.fmin.reduce(table.first_nonfinite), np.fmax.reduce(table.last_nonfinite)
    for notes in (each for kept in table.code.of(table.ranks.numbers.tolist()) for each in kept):
        ends = zip((notes.first_step, notes.last_step), notes.losses, strict=False)
        # A note has the first and last finite loss, which may be those of other steps.
        noted += [(step, loss) for step, loss in ends if not bad_from <= step <= bad_to]
    return [np.reshape(each, (-1, 2)).T for each in (spans.losses[launch.id], noted)]


def _mean_loss(sources: list[Floats], timings: Timings) -> float | None:
    for steps, losses in sources:
        if (within := (timings.first_steps[0] <= steps) & (steps <= timings.last_steps[-1])).any():
            return float(losses[within].mean())
    return None


def is_nonfinite(timings: Timings) -> bool:
    return bool((timings[NONFINITE] > 0).any())
