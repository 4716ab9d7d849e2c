"""Turns the ranks' summaries into rows on rank 0, and passes those to wandb and the files."""

import copy
import json
import logging
from collections.abc import Callable
from typing import Any

from otel_train.base import schema
from otel_train.base.background import yield_gil
from otel_train.base.guard import contained, logger
from otel_train.base.settings import Settings
from otel_train.diagnose.table.modules import Role
from otel_train.export.alerts import Alerts
from otel_train.export.files import FileSink
from otel_train.export.metrics import rows
from otel_train.export.metrics.rows import X_AXIS, DataMix, Row
from otel_train.export.metrics.summary import DatasetNames, Merged, RankSummary, merge
from otel_train.export.metrics.totals import Totals
from otel_train.export.resource import Resource
from otel_train.sensors.nvml import peak_tflops
from otel_train.views.live import LiveDiagnosis

_JOB_TOTALS = ("profiler/tokens_per_second", "profiler/samples_per_second", "profiler/batch_size")
"""These are sums over the ranks, so a row without some ranks would show a fall."""


class Aggregator:
    def __init__(
        self,
        settings: Settings,
        resource: Resource,
        totals: Totals,
        files: FileSink,
        publish: Callable[[Row], None],
    ) -> None:
        self._files, self.alerts = files, Alerts()
        self.trainer_logs: dict[str, Any] = {}
        """What a framework's trainer has last logged itself."""
        self._totals, self._publish = totals, publish
        self._settings, self._resource = settings, resource
        self._datasets = DatasetNames()
        self._mix = DataMix(settings.data_stats_every, self._datasets)
        self._diagnosis: LiveDiagnosis | None = None
        self._timers: dict[int, Any] = {}
        self._latest: dict[str, Any] = {}
        self._summaries_due = False
        self.loop_ended = False
        """Whether a rank's loop has ended since the summaries were last written."""

    def note_timers(self, summary: RankSummary) -> None:
        if summary.timers is not None:
            self._timers[summary.rank] = summary.timers
            self._summaries_due = self.loop_ended = True

    def add(self, summaries: list[RankSummary], *, outdated: bool = False) -> None:
        """Make a row of one position's summaries. It is `outdated` if a later window waits."""
        merged = merge(summaries)
        yield_gil()
        row = Row({X_AXIS: merged.iteration})
        if summaries[0].position[2]:
            row.values |= rows.validation_values(merged, self._datasets)
            if len(row.values) > 1:
                self._files.add_validation(merged.iteration, row.values)
        else:
            row.values |= self._window_values(merged, len(summaries))
            yield_gil()
            last = all(summary.timers is not None or summary.alone for summary in summaries)
            with contained("the live diagnosis"):
                verdict = self._diagnose(summaries, last and not outdated)
                row.values |= verdict if "profiler/avg_iteration_time" in row.values else {}
            self._mix.add(merged, row, last=last)
        if len(row.values) > 1:
            self._latest |= row.values
            self._summaries_due = True
            self._files.add_row(row.values)
            # Many scripts set the root logger to INFO, and do not mean to ask for our rows.
            if logger.isEnabledFor(level := logging.INFO if logger.level else logging.DEBUG):
                logger.log(level, "otel_train: %s", json.dumps(row.values))
            self._publish(row)

    def preview(self, summaries: list[RankSummary]) -> list[Row]:
        """Return the row of a window that is still open. Later rows are not affected."""
        if not summaries:
            return []
        merged = merge(summaries)
        row = Row({X_AXIS: merged.iteration} | self._window_values(merged, len(summaries)))
        copy.deepcopy(self._mix).add(merged, row, last=True)
        return [row] if len(row.values) > 1 else []

    def modules(self) -> list[Role]:
        return self._diagnosis.modules() if self._diagnosis else []

    def write_summaries(self) -> None:
        if self._summaries_due and self._timers:
            self._summaries_due = self.loop_ended = False
            latest = self.trainer_logs | self._latest
            self._files.write_summaries(self._timers, latest)

    def _window_values(self, merged: Merged, ranks: int) -> dict[str, Any]:
        name = self._resource.attributes.get(schema.GPU_NAME, "")
        peak = self._settings.peak_tflops or peak_tflops(name)
        values = rows.window_values(merged, self._settings.flops_per_token, peak)
        whole = ranks >= self._resource.attributes.get(schema.WORLD_SIZE, 1)
        return values if whole else {k: v for k, v in values.items() if k not in _JOB_TOTALS}

    def _diagnose(self, summaries: list[RankSummary], last: bool) -> dict[str, Any]:
        if self._diagnosis is None:
            world_size = self._resource.attributes[schema.WORLD_SIZE]
            self._diagnosis = LiveDiagnosis(world_size, self._settings.skip_first_steps)
        live = self._diagnosis
        live.note_resource(self._resource.attributes)
        live.update([each.rows for each in summaries if each.rows], last=last)
        if live.verdict != self.alerts.verdict:
            self.alerts.verdict = live.verdict
        for alert in live.alarming:
            self.alerts.tell(alert)
        slowest, totals = live.straggler, self._totals
        rank, cost_s = (slowest.rank, slowest.seconds_per_step) if slowest else (None, None)
        totals.gauges[schema.METRIC_GOODPUT] = live.goodput
        totals.gauges |= {schema.METRIC_STRAGGLER_RANK: rank, schema.METRIC_STRAGGLER_COST: cost_s}
        totals.findings = {kind: kind in live.kinds for kind in {*totals.findings, *live.kinds}}
        return rows.known({"profiler/slowest_rank": rank, "profiler/goodput": live.goodput})
