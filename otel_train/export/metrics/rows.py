"""Turns the merged summaries of all ranks into rows with the keys of docs/metrics.md."""

from dataclasses import dataclass, field
from typing import Any

import numpy
from pybase64 import b64decode

from otel_train.base.guard import warn_once
from otel_train.base.phases import PHASES
from otel_train.export.metrics import logged, window
from otel_train.export.metrics.summary import DatasetNames, Merged, Stats
from otel_train.export.metrics.window import BATCHES, COUNTED, GPU, HOST, ITERATION, RANKS

X_AXIS = "iteration"
BAR_CHART_AT = (100, 1000, 2000, 5000, 15000, 30000)

_TIMES = {"profiler/avg_iteration_time": ITERATION} | {
    f"profiler/{phase.metric}": name for name, phase in PHASES.items() if phase.metric
}


@dataclass(slots=True)
class Row:
    values: dict[str, float]
    mix: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Each dataset's batches since the start, and since the last row that had a mix."""
    bar_chart_at: int | None = None

    @property
    def iteration(self) -> int:
        return int(self.values[X_AXIS])


def window_values(
    merged: Merged, flops_per_token: float | None, peak_tflops: float | None
) -> dict[str, Any]:
    own, shared = merged.own, merged.shared
    values: dict[str, Any] = {
        f"profiler/{name}": shared.mean(key) for key, name in shared.under(logged.NUMBER)
    }
    ours = {key: own.mean(name) for key, name in _TIMES.items()}
    if own.weight(RANKS) > 1:
        # A mean over the ranks hides the one that is slow.
        ours |= {f"{key}_max": own.most(name) for key, name in _TIMES.items() if name != ITERATION}
    ours["profiler/loss"] = shared.mean(logged.LOSS)
    ours["profiler/batch_size"] = _ratio(shared.total(window.SAMPLES), own.most(COUNTED))
    for name in window.RATES:
        # As in the report: the replicas' counts in a mean step, over that step's wall time.
        per_step = shared.total(f"{window.PER_STEP}/{name}")
        ours[f"profiler/{name}_per_second"] = _ratio(per_step, own.mean(window.STEP))
    ranks, rate = own.weight(RANKS), ours["profiler/tokens_per_second"]
    if flops_per_token and rate is not None:
        tflops = ours["profiler/tflops"] = _ratio(flops_per_token * rate / 1e12, ranks)
        ours["profiler/mfu"] = _ratio(tflops, peak_tflops)
    ours["profiler/ranks_reporting"] = ranks or None
    for key, _ in own.under(GPU) + own.under(HOST):
        ours |= {f"{key}_mean": own.mean(key), f"{key}_max": own.most(key)}
    ours["host/memory_free_min"] = own.least("host/memory_free")
    return known(ours) | {key: value for key, value in values.items() if ours.get(key) is None}


def validation_values(merged: Merged, datasets: DatasetNames) -> dict[str, Any]:
    shared = _bounded(merged.shared, datasets)
    values = {
        "val/loss": shared.mean(logged.LOSS),
        "val/total_url_key": shared.total(logged.KEYS),
        "val/num_unique_url_key": _distinct(merged),
        "val/avg_iteration_time": merged.own.mean(ITERATION),
        "val/num_iterations": shared.total(BATCHES),
    }
    if logged.LOSS in shared or logged.UNSTABLE in shared:
        values["val/unstable_count"] = shared.total(logged.UNSTABLE) or 0
    for key, name in shared.under(logged.LOSS):
        values[f"val/loss_per_dataset/{name}"] = shared.mean(key)
    numbers = {f"val/{name}": shared.mean(key) for key, name in shared.under(logged.NUMBER)}
    return known(numbers) | known(values)


class DataMix:
    """Counts the batches of each dataset, and reports every `every` windows."""

    def __init__(self, every: int, datasets: DatasetNames) -> None:
        self._every = every
        self._datasets = datasets
        self._windows = 0
        self._current = Stats()
        self._accumulated: dict[str, float] = {}
        self._reported_at: int | None = None

    def add(self, merged: Merged, row: Row, *, last: bool) -> None:
        """Take in one window and, if a report is due, put it into `row`."""
        groups = (logged.DATASET, logged.LENGTH, logged.ASSISTANT)
        wanted = {key: s for key, s in merged.shared.items() if key.partition("/")[0] in groups}
        self._current.merge(_bounded(Stats(wanted), self._datasets))
        if self._reported_at is None:
            self._reported_at = row.iteration - int(merged.own.weight(ITERATION)) - 1
        self._windows += bool(merged.own.weight(RANKS))
        if self._current and (last or self._windows >= self._every):
            self._report(row)

    def _report(self, row: Row) -> None:
        current, self._current, self._windows = self._current, Stats(), 0
        counts = {name: current[key][0] for key, name in current.under(logged.DATASET)}
        for name, count in counts.items():
            self._accumulated[name] = self._accumulated.get(name, 0) + count
        row.mix = {name: (total, counts.get(name, 0)) for name, total in self._accumulated.items()}
        values: dict[str, Any] = {
            "data_stats_tokens/avg_num_real_tokens": current.mean(logged.LENGTH),
            "data_stats_tokens/max_num_real_tokens": current.most(logged.LENGTH),
            "data_stats_tokens/min_num_real_tokens": current.least(logged.LENGTH),
            "data_stats_tokens/avg_num_assistant_tokens": current.mean(logged.ASSISTANT),
        }
        for name, (total, count) in row.mix.items():
            values[f"data_stats_count_current/{name}"] = count or None
            values[f"data_stats_count_acc/{name}"] = total
        for key, name in current.under(logged.LENGTH):
            values[f"data_stats_avg_tokens_per_dataset/{name}"] = current.mean(key)
        for key, name in current.under(logged.ASSISTANT):
            values[f"data_stats_avg_assistant_tokens_per_dataset/{name}"] = current.mean(key)
        row.values |= known(values)
        passed = [at for at in BAR_CHART_AT if (self._reported_at or 0) < at <= row.iteration]
        row.bar_chart_at = passed[-1] if passed and row.mix else None
        self._reported_at = row.iteration


def known(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values that have data. A 0 for the others would look like a measurement."""
    return {key: v for key, v in values.items() if v is not None and abs(v) < float("inf")}


def _bounded(stats: Stats, datasets: DatasetNames) -> Stats:
    """Return `stats` within the limit on dataset names, which the ranks together can pass."""
    bounded = Stats()
    for key, stat in stats.items():
        group, slash, name = key.partition("/")
        by_dataset = slash and group != logged.NUMBER
        bounded.put(f"{group}/{datasets.admit(name)}" if by_dataset else key, *stat)
    return bounded


def _distinct(merged: Merged) -> int | None:
    total = merged.shared.total(logged.KEYS)
    if not total:
        return None
    if total > logged.MAX_KEYS:
        warn_once(
            "distinct", f"over {logged.MAX_KEYS:,} validation keys are not compared for repeats"
        )
        return None
    keys = numpy.frombuffer(bytearray().join(map(b64decode, merged.keys)), dtype=numpy.uint64)
    keys.sort()
    return 1 + int(numpy.count_nonzero(keys[1:] != keys[:-1]))


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None
