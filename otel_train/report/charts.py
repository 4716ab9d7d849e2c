"""The numbers behind the page's charts, cut down to a size that does not depend on the run's."""

import base64
import math
from typing import Any

import numpy as np

from otel_train.diagnose import robust
from otel_train.diagnose.diagnosis import typical_step_s
from otel_train.diagnose.timings import Floats, Ints, Timings
from otel_train.report.launch import Launch
from otel_train.report.phases import ORDER

MOST_COLUMNS = 400
MOST_ROWS = 128
"""Of the heat map. With more, one slow rank would be thinner than a pixel or two."""
MOST_BARS = 520_000
"""In all waterfalls together. Each takes 5 bytes, before base64."""
MOST_BARS_IN_A_STEP = 24_000
TICKS = 65_535
"""A waterfall's times are 16-bit fractions of its length."""


def chart_data(launches: list[Launch], blamed_phases: set[str]) -> dict[str, Any] | None:
    """Return what `page.js` draws; None if there are no steps.

    A column stands for several neighbouring steps when there are too many, and its waterfall is
    that of the one among them that was most out of line.
    """
    launches = [launch for launch in launches if launch.timings.columns]
    if not launches:
        return None
    ranks = np.unique(np.concatenate([launch.timings.ranks.numbers for launch in launches]))
    per_rank = max(1, MOST_BARS_IN_A_STEP // len(ranks))
    bars_per_step = max(_bars_per_step(launch, per_rank) for launch in launches)
    # Each rank also costs its count of bars and its place in the order: about one bar more.
    room = max(1, min(MOST_COLUMNS, MOST_BARS // (bars_per_step + len(ranks))))
    launches = launches[-room:]
    timings = [_shown(launch) for launch in launches]
    total = sum(len(columns) for _, columns in timings)
    width = math.ceil(total / (room - len(launches) + 1))
    ranks_per_row = math.ceil(len(ranks) / MOST_ROWS)

    columns = []
    for number, (launch, (shown, places)) in enumerate(zip(launches, timings, strict=True), 1):
        excess = _excess(shown, blamed_phases)
        rows = np.searchsorted(ranks, shown.ranks.numbers)
        for start in range(0, shown.columns, width):
            part = slice(start, start + width)
            worst = start + int(np.nan_to_num(robust.column_maxima(excess[:, part])).argmax())
            heat = np.full(len(ranks), np.nan)
            heat[rows] = robust.row_means(excess[:, part])
            columns.append(
                {
                    "launch": number if len(launches) > 1 else None,
                    "first": int(shown.first_steps[part][0]),
                    "last": int(shown.first_steps[part][-1]),
                    "phases": [_ms(robust.mean(shown.seconds[p][:, part])) for p in ORDER],
                    **_heat_cells(heat, ranks, ranks_per_row),
                    "waterfall": _waterfall(launch, places[worst], excess[:, worst], per_rank),
                }
            )
    return {
        "phases": ORDER,
        "stepMs": _ms(typical_step_s(timings[-1][0])),
        "ranks": ranks.tolist(),
        "ranksPerRow": ranks_per_row,
        "launchRanks": [launch.timings.ranks.numbers.tolist() for launch in launches],
        "columns": columns,
    }


def _shown(launch: Launch) -> tuple[Timings, Ints]:
    """Leave the warm-up out, as it would dwarf the rest, unless there is nothing else."""
    chosen = launch.warm_up if launch.warm_up.all() else ~launch.warm_up
    return launch.timings.select(chosen), np.flatnonzero(chosen)


def _bars_per_step(launch: Launch, per_rank: int) -> int:
    bars = np.zeros(launch.timings.columns, dtype=int)
    for rank, columns in zip(launch.ranks, launch.columns, strict=True):
        bars[columns] += np.minimum(np.bincount(rank.bars.rows, minlength=len(columns)), per_rank)
    return int(bars.max())


def _excess(timings: Timings, blamed_phases: set[str]) -> Floats:
    """Return own work beyond the peers'; for a rank without peers, beyond its own usual step."""
    work = timings.total(tuple(sorted(blamed_phases.union(timings.trusted_phases()))))
    excess = work - robust.row_medians(work)[:, None]
    for rows in timings.ranks.by_stage():
        over_peers = robust.excess_over_peers(work[rows])
        excess[rows] = np.where(np.isnan(over_peers), excess[rows], over_peers)
    return excess


def _heat_cells(heat: Floats, ranks: Ints, ranks_per_row: int) -> dict[str, Any]:
    padded = np.append(heat, np.full(-len(heat) % ranks_per_row, np.nan))
    worst = np.nan_to_num(padded, nan=-np.inf).reshape(-1, ranks_per_row).argmax(axis=1)
    worst += np.arange(len(worst)) * ranks_per_row
    return {"heat": [_ms(value) for value in heat[worst].tolist()], "who": ranks[worst].tolist()}


def _waterfall(launch: Launch, column: int, excess: Floats, per_rank: int) -> dict[str, Any]:
    """Return every rank's spans in one step, each from the start of its own iteration."""
    counts = np.zeros(len(launch.ranks), dtype=int)
    codes, offsets, durations, shortened = [], [], [], False
    for row, (rank, columns) in enumerate(zip(launch.ranks, launch.columns, strict=True)):
        iteration = columns.searchsorted(column)
        if iteration == len(columns) or columns[iteration] != column:
            continue
        bars = rank.bars
        start, stop = bars.rows.searchsorted(np.array([iteration, iteration + 1], dtype=np.int32))
        chosen: slice | Ints = slice(start, stop)
        if stop - start > per_rank:
            chosen = start + np.argsort(-bars.durations_s[chosen])[:per_rank]
            shortened = True
        counts[row] = min(stop - start, per_rank)
        codes.append(bars.codes[chosen])
        offsets.append(bars.offsets_s[chosen])
        durations.append(bars.durations_s[chosen])
    starts, lengths = np.maximum(np.concatenate(offsets), 0), np.concatenate(durations)
    tick_s = max(float((starts + lengths).max()), 1e-9) / TICKS
    return {
        "step": int(launch.timings.first_steps[column]),
        "tickMs": tick_s * 1e3,
        "shortened": shortened,
        "order": _packed(np.argsort(-np.nan_to_num(excess), kind="stable"), "<u4"),
        "counts": _packed(counts, "<u2"),
        "codes": _packed(np.concatenate(codes), "u1"),
        "starts": _packed(np.minimum(np.rint(starts / tick_s), TICKS), "<u2"),
        "lengths": _packed(np.minimum(np.rint(lengths / tick_s), TICKS), "<u2"),
    }


def _packed(values: np.ndarray, dtype: str) -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode()


def _ms(seconds: float) -> float | None:
    return None if math.isnan(seconds) else float(f"{seconds * 1e3:.4g}")
