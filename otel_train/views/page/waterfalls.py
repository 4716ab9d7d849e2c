"""One step of all ranks, packed for the page."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pybase64 import b64encode_as_string

from otel_train.base import schema
from otel_train.base.phases import STEP_PHASES
from otel_train.diagnose.robust import Floats
from otel_train.diagnose.table import losses
from otel_train.diagnose.table.table import StepTable
from otel_train.diagnose.table.timings import Timings
from otel_train.store.reader.launch import Launch
from otel_train.views.page.page_spans import Bar, PageSpans

MOST_NAMES, MOST_NAMES_IN_A_STEP = 4000, 256
"""A bar has one byte for its name. Later names are all "span"."""
TICKS = 65_535
"""A waterfall's times are 16-bit fractions of its length."""


@dataclass(frozen=True, kw_only=True, slots=True)
class OpenableStep:
    launch: Launch
    step: int
    timings: Timings | None
    """The column of the table that has it; None if no rank finished it, or it was set aside."""
    excess: Floats | None
    """For each rank of `timings`."""
    column: int | None
    """Of the charts. The warm-up and unfinished steps have none."""


def lengths_s(timings: Timings) -> Floats:
    lengths: Floats = np.nan_to_num(losses.length(timings))
    return lengths


def find_step(table: StepTable, step: int) -> Timings | None:
    """Return the step as it was, or else the mean of the steps around it."""
    if not table.steps:
        return None
    for timings in (
        table.latest_and_longest(),
        table.warm_up.of_rows(table.recorded),
        table.whole(),
    ):
        at = np.flatnonzero((timings.first_steps <= step) & (step <= timings.last_steps))
        if at.size:
            return timings.select(at[[lengths_s(timings)[at].argmax()]])
    return None


def pack(
    opened: OpenableStep, spans: PageSpans, per_rank: int, names: dict[str, int]
) -> dict[str, Any]:
    """Return every rank's spans, each from the start of its own iteration. Adds to `names`."""
    ranks, timings = opened.launch.table.ranks.numbers, opened.timings
    seconds, excess = np.zeros((len(ranks), len(STEP_PHASES))), np.full(len(ranks), np.nan)
    if timings is not None:
        rows = np.searchsorted(ranks, timings.ranks.numbers)
        seconds[rows] = np.nan_to_num(np.hstack([timings[name] for name in STEP_PHASES]))
        excess[rows] = opened.excess
    pooled = timings is not None and timings.steps_per_column > 1

    own_names = {0: 0}
    counts, codes, times, shortened, from_table, unfinished = [], [], [], False, False, 0
    for rank, row in zip(ranks.tolist(), seconds, strict=True):
        key = opened.launch.id, rank, opened.step
        bars = spans.bars.get(key, [])
        if not bars and row.any():
            end_to_end = zip(STEP_PHASES, np.cumsum(row) - row, row, strict=True)
            bars, from_table = [bar for bar in end_to_end if bar[2] > 0], True
        unfinished += not bars
        bars = bars or spans.unfinished.get(key, [])
        shortened |= len(bars) > per_rank
        counts.append(min(len(bars), per_rank))
        for name, start_s, length_s in sorted(bars, key=_first_to_keep)[:per_rank]:
            code = _code(names, name, MOST_NAMES)
            codes.append(_code(own_names, code, MOST_NAMES_IN_A_STEP))
            times.append((start_s, start_s + length_s))
    starts, ends = np.reshape(times, (-1, 2)).T
    tick_s = float(ends.max(initial=1e-9)) / TICKS
    # The means of several steps would not fit the spans of this one.
    occurring = np.flatnonzero(seconds.any(axis=0) & (not pooled))
    means_of = [] if timings is None else [int(timings.first_steps[0]), int(timings.last_steps[0])]
    return {
        "step": opened.step,
        "column": opened.column,
        "tickMs": tick_s * 1e3,
        "shortened": shortened,
        "meansOf": means_of if pooled and from_table else None,
        "fromTable": from_table,
        "unfinished": unfinished,
        "setAside": timings is None and opened.column is not None,
        "order": _packed(np.argsort(-np.nan_to_num(excess, nan=np.inf), kind="stable"), "<u4"),
        "counts": _packed(np.array(counts), "<u2"),
        "names": list(own_names),
        "codes": _packed(np.array(codes), "u1"),
        "starts": _packed(np.minimum(np.rint(starts / tick_s), TICKS), "<u2"),
        "ends": _packed(np.minimum(np.rint(ends / tick_s), TICKS), "<u2"),
        "phases": [STEP_PHASES[at] for at in occurring],
        "seconds": _packed(np.minimum(seconds[:, occurring], np.finfo("f2").max), "<f2"),
    }


def _first_to_keep(bar: Bar) -> tuple[bool, float]:
    """Long modules must not push the phases out."""
    name, _, length_s = bar
    return name.startswith((schema.MODULE_PREFIX, schema.HOOK_PREFIX)), -length_s


def _code(codes: dict[Any, int], key: object, most: int) -> int:
    return codes.get(key, 0) if len(codes) >= most else codes.setdefault(key, len(codes))


def _packed(values: np.ndarray, dtype: str) -> str:
    return b64encode_as_string(values.astype(dtype).tobytes())
