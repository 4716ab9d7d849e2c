"""Rank 0's end of the metrics: turns each position's summaries into a row, and hands it round."""

import json
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from otel_train import schema
from otel_train.cluster.resource import Resource
from otel_train.diagnose.live import LiveDiagnosis
from otel_train.diagnose.shapes import RankWindow
from otel_train.metrics import rows
from otel_train.metrics.rows import X_AXIS, DataMix, Row
from otel_train.metrics.sinks.files import FileSink
from otel_train.metrics.summary import DatasetNames, Merged, RankSummary, merge
from otel_train.metrics.totals import Totals
from otel_train.runtime.guard import contained, logger
from otel_train.sensors.nvml import peak_tflops
from otel_train.settings import Settings

_BRIEF_S = 0.05
"""A diagnosis takes a millisecond, so of windows briefer than this only one a second gets one."""


class Aggregator:
    def __init__(
        self,
        settings: Settings,
        resource: Resource,
        totals: Totals,
        files: FileSink,
        publish: Callable[[Row], None],
    ) -> None:
        self.wandb_run: dict[str, Any] | None = None
        self.trainer_logs: dict[str, Any] = {}
        """What a framework's trainer has last logged itself."""
        self._settings = settings
        self._resource = resource
        self._totals = totals
        self._files = files
        self._publish = publish
        self._datasets = DatasetNames()
        self._mix = DataMix(settings.data_stats_every, self._datasets)
        self._diagnosis: LiveDiagnosis | None = None
        self._verdict: dict[str, Any] = {}
        self._diagnosed_at = -math.inf
        self._timers: dict[int, Any] = {}
        self._latest: dict[str, Any] = {}
        self._summaries_due = False

    def note_timers(self, summary: RankSummary) -> None:
        if summary.timers is not None:
            self._timers[summary.rank] = summary.timers
            self._summaries_due = True

    def add(self, summaries: list[RankSummary]) -> None:
        merged = merge(summaries)
        row = Row({X_AXIS: merged.iteration})
        if summaries[0].position[2]:
            row.values |= rows.validation_values(merged, self._datasets)
            if len(row.values) > 1:
                self._files.add_validation(merged.iteration, row.values)
        else:
            row.values |= self._window_values(merged)
            with contained("the live diagnosis"):
                row.values |= self._diagnose(summaries)
            last = all(summary.timers is not None or summary.alone for summary in summaries)
            self._mix.add(merged, row, last=last)
        if len(row.values) > 1:
            self._latest |= row.values
            self._summaries_due = True
            self._files.add_row(row.values)
            if logger.isEnabledFor(logging.INFO):
                logger.info("otel_train: %s", json.dumps(row.values))
            self._publish(row)

    def preview(self, summaries: list[RankSummary]) -> list[Row]:
        """The row of a window that is still open. It leaves no trace in later rows."""
        if not summaries:
            return []
        merged = merge(summaries)
        row = Row({X_AXIS: merged.iteration} | self._window_values(merged))
        self._mix.fork().add(merged, row, last=True)
        return [row] if len(row.values) > 1 else []

    def write_summaries(self) -> None:
        if self._summaries_due and self._timers:
            self._summaries_due = False
            latest = self.trainer_logs | self._latest
            self._files.write_summaries(self._timers, latest, self.wandb_run)

    def _window_values(self, merged: Merged) -> dict[str, Any]:
        peak = peak_tflops(self._resource.attributes.get(schema.GPU_NAME, ""))
        return rows.window_values(merged, self._settings.flops_per_token, peak)

    def _diagnose(self, summaries: list[RankSummary]) -> dict[str, Any]:
        windows = [RankWindow(rank=each.rank, **each.window) for each in summaries if each.window]
        if not windows:
            return {}
        now = time.monotonic()
        if windows[0].wall_s < _BRIEF_S and now - self._diagnosed_at < 1:
            return self._verdict
        self._diagnosed_at = now
        if self._diagnosis is None:
            self._diagnosis = LiveDiagnosis(self._resource.attributes[schema.WORLD_SIZE])
        verdict = self._diagnosis.update(windows)
        if verdict.announcement:
            level = logging.INFO if verdict.slowest_rank is None else logging.WARNING
            logger.log(level, "otel_train: %s", verdict.announcement)
        for name, value in {
            schema.METRIC_GOODPUT: verdict.goodput,
            schema.METRIC_STRAGGLER_RANK: verdict.slowest_rank,
            schema.METRIC_STRAGGLER_COST: verdict.straggler_cost_s,
        }.items():
            if value is None:
                self._totals.gauges.pop(name, None)
            else:
                self._totals.gauges[name] = value
        self._verdict = rows.known(
            {"profiler/slowest_rank": verdict.slowest_rank, "profiler/goodput": verdict.goodput}
        )
        return self._verdict
