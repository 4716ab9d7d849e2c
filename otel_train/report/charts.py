"""The numbers behind the page's charts, cut down to a size that does not depend on the run's."""

import math
from typing import Any

import numpy as np
from pybase64 import b64encode_as_string

from otel_train import schema
from otel_train.diagnose import robust
from otel_train.diagnose.evidence import typical_step_s
from otel_train.diagnose.table import StepTable
from otel_train.diagnose.timings import Floats, Ints, Timings
from otel_train.report.run import Run
from otel_train.report.waterfalls import Bar, read_bars

MOST_COLUMNS = 400
MOST_ROWS = 128
"""Of the heat map. With more, one slow rank would be thinner than a pixel or two."""
MOST_BARS = 520_000
"""In all waterfalls together. Each takes 5 bytes, before base64."""
MOST_BARS_IN_A_STEP = 24_000
LEAST_BARS = 12
"""For each rank in a waterfall. To keep them, a large run gets fewer columns."""
MOST_NAMES, LONGEST_NAME = 256, 100
"""A name is kept as one byte. Later ones are all called "span"."""
TICKS = 65_535
"""A waterfall's times are 16-bit fractions of its length."""


def chart_data(run: Run, blamed_phases: set[str]) -> dict[str, Any] | None:
    """Return what `page.js` draws; None if there are no steps.

    A column stands for several neighbouring steps when there are too many, and its waterfall is
    that of the one among them that was most out of line.
    """
    launches = [launch for launch in run.launches if launch.table.steps]
    if not launches:
        return None
    ranks = np.unique(np.concatenate([x.table.ranks.numbers[x.table.recorded] for x in launches]))
    room = max(1, min(MOST_COLUMNS, MOST_BARS // (LEAST_BARS * len(ranks))))
    timings = {launch.id: _shown(launch.table) for launch in launches[-room:]}
    width = math.ceil(sum(each.columns for each in timings.values()) / (room - len(timings) + 1))
    ranks_per_row = math.ceil(len(ranks) / MOST_ROWS)

    columns, opened, wanted = [], [], {}
    for number, (launch_id, shown) in enumerate(timings.items(), 1):
        excess, chosen = _excess(shown, blamed_phases), []
        rows = np.searchsorted(ranks, shown.ranks.numbers)
        for start in range(0, shown.columns, width):
            part = shown.select(where := slice(start, start + width))
            worst = start + int(np.nan_to_num(robust.column_maxima(excess[:, where])).argmax())
            heat = np.full(len(ranks), np.nan)
            heat[rows] = robust.row_means(excess[:, where])
            chosen.append(shown.first_steps[worst])
            opened.append((launch_id, shown.select(slice(worst, worst + 1)), excess[:, worst]))
            columns.append(
                {
                    "launch": number if len(timings) > 1 else None,
                    "first": int(part.first_steps[0]),
                    "last": int(part.last_steps[-1]),
                    "phases": [_ms(robust.mean(part[phase])) for phase in schema.STEP_PHASES],
                    **_heat_cells(heat, ranks, ranks_per_row),
                }
            )
        # The spans of a step that ran twice would be mixed up.
        back = np.flatnonzero(shown.first_steps[1:] <= shown.last_steps[:-1])
        again, before = shown.first_steps[back + 1], shown.last_steps[back]
        wanted[launch_id] = {int(n) for n in chosen if not ((again <= n) & (n <= before)).any()}

    bars, names = read_bars(run, wanted), {"span": 0}
    per_rank = max(1, min(MOST_BARS_IN_A_STEP, MOST_BARS // len(columns)) // len(ranks) - 1)
    for column, (launch_id, step, excess) in zip(columns, opened, strict=True):
        spans = [bars[launch_id, rank, step.first_steps[0]] for rank in step.ranks.numbers]
        column["waterfall"] = _waterfall(step, spans, excess, per_rank, names)
    return {
        "phases": schema.STEP_PHASES,
        "spanNames": [name[:LONGEST_NAME] for name in names],
        "stepMs": _ms(typical_step_s(shown)),
        "ranks": ranks.tolist(),
        "ranksPerRow": ranks_per_row,
        "launchRanks": [each.ranks.numbers.tolist() for each in timings.values()],
        "columns": columns,
    }


def _shown(table: StepTable) -> Timings:
    """Leave the warm-up out, as it would dwarf the rest, unless there is nothing else."""
    whole = table.whole()
    return whole if whole.columns else table.warm_up.of_rows(table.recorded)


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


def _waterfall(
    step: Timings, spans: list[list[Bar]], excess: Floats, per_rank: int, names: dict[str, int]
) -> dict[str, Any]:
    """Return every rank's spans in one step, each from the start of its own iteration."""
    seconds = np.nan_to_num(np.hstack([step[phase] for phase in schema.STEP_PHASES]))
    counts, codes, times, shortened = [], [], [], False
    for bars, row in zip(spans, seconds, strict=True):
        end_to_end = zip(schema.STEP_PHASES, np.cumsum(row) - row, row, strict=True)
        bars = bars or [bar for bar in end_to_end if bar[2] > 0]
        shortened |= len(bars) > per_rank
        counts.append(min(len(bars), per_rank))
        for name, start_s, length_s in sorted(bars, key=lambda bar: -bar[2])[:per_rank]:
            full = len(names) >= MOST_NAMES
            codes.append(names.get(name, 0) if full else names.setdefault(name, len(names)))
            times.append((start_s, length_s))
    starts, lengths = np.reshape(times, (-1, 2)).T
    tick_s = float((starts + lengths).max(initial=1e-9)) / TICKS
    return {
        "step": int(step.first_steps[0]),
        "tickMs": tick_s * 1e3,
        "shortened": shortened,
        "pooled": step.steps_per_column > 1,
        "fromTable": any(count and not bars for count, bars in zip(counts, spans, strict=True)),
        "order": _packed(np.argsort(-np.nan_to_num(excess), kind="stable"), "<u4"),
        "counts": _packed(np.array(counts), "<u2"),
        "codes": _packed(np.array(codes), "u1"),
        "starts": _packed(np.minimum(np.rint(starts / tick_s), TICKS), "<u2"),
        "lengths": _packed(np.minimum(np.rint(lengths / tick_s), TICKS), "<u2"),
    }


def _packed(values: np.ndarray, dtype: str) -> str:
    return b64encode_as_string(values.astype(dtype).tobytes())


def _ms(seconds: float) -> float | None:
    return None if math.isnan(seconds) else float(f"{seconds * 1e3:.4g}")
