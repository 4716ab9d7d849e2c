"""Loss, throughput and memory for each column of the page's charts, beside the baseline's."""

import math
from typing import Any, NamedTuple

import numpy as np

from otel_train.diagnose.robust import Floats
from otel_train.diagnose.table.timings import NONFINITE, Timings
from otel_train.store.reader.launch import Launch
from otel_train.store.reader.run import Run
from otel_train.views import overview
from otel_train.views.page.page_spans import PageSpans, read_spans

LOSS = "loss"
RATES = ("tokens/s", "samples/s", "steps/s")
"""The first that is known is drawn."""
MEMORIES = ("host", "loader's workers", "GPU")


class Stretch(NamedTuple):
    """The steps of one column."""

    launch: Launch
    timings: Timings


def curve_data(
    stretches: list[Stretch], spans: PageSpans, base: Run | None
) -> dict[str, list[dict[str, Any]]]:
    """Return the lines of each chart that has any."""
    own = _readings(list(stretches), spans)
    before = _readings(_same_steps(base, stretches), read_spans(base, {}, {})) if base else {}
    rates = [name for name in RATES if name in own]
    rates = [name for name in rates if name in before] or rates
    names = {"loss": [LOSS], "throughput": rates[:1], "memory": list(MEMORIES)}
    charts = {
        chart: [
            {"name": name, "values": own[name], "baseline": before.get(name)}
            for name in lines
            if name in own
        ]
        for chart, lines in names.items()
    }
    return {chart: lines for chart, lines in charts.items() if lines}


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
        rate, memory = overview.throughput(launch, timings), overview.memory(launch, timings)
        step_s = overview.step_s(timings)
        rates = rate.tokens_per_second, rate.samples_per_second, 1 / step_s if step_s > 0 else None
        sizes = memory.host_bytes, memory.workers_bytes, memory.gpu_bytes
        values = (_mean_loss(losses[launch.id], timings), *rates, *sizes)
        for name, value in zip((LOSS, *RATES, *MEMORIES), values, strict=True):
            if value is not None and math.isfinite(value):
                lines.setdefault(name, [None] * len(stretches))[at] = float(f"{value:.5g}")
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
