"""Connects the parts of one rank's metrics."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from otel_train.base.background import Deadline, JobThread
from otel_train.base.settings import Settings
from otel_train.diagnose.findings import HANG
from otel_train.export.files import FileSink
from otel_train.export.metrics.aggregator import Aggregator
from otel_train.export.metrics.meter import Meter
from otel_train.export.metrics.rows import Row
from otel_train.export.metrics.totals import Totals
from otel_train.export.otlp import endpoint
from otel_train.export.otlp.metrics import OtlpSink
from otel_train.export.resource import Resource
from otel_train.export.wandb.sink import WandbSink
from otel_train.export.wandb.verdict import VerdictWriter
from otel_train.record.records import now_ns
from otel_train.runtime.ranks.exchange import Exchange
from otel_train.sensors.host import HostReading, HostSensors
from otel_train.sensors.nvml import GpuSensors
from otel_train.views.alerts import Alert

MAX_EVENTS = MAX_EVENT_KEYS = 128


class MetricsPipeline:
    """Leads summaries from the meter through the exchange to rank 0's rows and their sinks."""

    def __init__(
        self,
        settings: Settings,
        resource: Resource,
        health: Callable[[], Mapping[str, float]],
    ) -> None:
        self.events: deque[tuple[int, Mapping[str, Any]]] = deque(maxlen=MAX_EVENTS)
        """The rows for the next `training_loop` span, each with its time."""
        self._settings, self._resource = settings, resource
        self.totals = totals = Totals(resource.attributes)
        self.files = FileSink(settings.summary_dir)
        self.aggregator = Aggregator(settings, resource, totals, self.files, self._publish)
        self.alerts = self.aggregator.alerts
        self.exchange = Exchange(self.aggregator)
        self.exchange.on_alert = self.on_halt
        self.meter = Meter(settings, resource, totals, self.exchange.put)
        self.sensor_thread = JobThread("sensors")
        self.gpu_sensors = GpuSensors(self.sensor_thread, self.meter.readings.add_gpu)
        self.host_sensors = HostSensors(self.sensor_thread, self._add_host)
        self.write_soon: Callable[[], None] = lambda: None
        """Gets what is known into the journal, without waiting for that."""
        self.wandb: WandbSink | None = None
        self._otlp: OtlpSink | None = None
        if target := endpoint.resolve(settings.endpoint, "metrics"):
            self._otlp = OtlpSink(target, resource, totals, health)
        self._sent_early = False

    def start_wandb(self, before_finish: Callable[[], list[Row]], *, is_later: bool) -> WandbSink:
        verdict = VerdictWriter(self.alerts, self.exchange.modules)
        parts = self._settings, self._resource, self.files, verdict
        self.wandb = WandbSink(*parts, before_finish, is_later=is_later)
        return self.wandb

    def on_halt(self, alert: Alert) -> None:
        """On rank 0, take a hang or a failure from the rank that has posted it."""
        self.alerts.tell(alert, posts=False)
        if self.wandb is not None:
            self.wandb.halt(alert)
        elif alert.kind == HANG and self._settings.wandb:
            VerdictWriter(self.alerts, list).write_before_training(alert)

    def tick(self) -> None:
        self.exchange.wake()
        if self.totals.iteration_s and not self._sent_early:
            # Prometheus needs two points for a rate, also in a run of a few seconds.
            self._sent_early = True
            self.send()

    def send(self) -> None:
        if self._otlp is not None:
            self._otlp.wake()

    def close(self, deadline: Deadline) -> None:
        if self._otlp is not None:
            self._otlp.close(deadline)
        self.gpu_sensors.stop()
        self.host_sensors.stop()

    def _add_host(self, reading: HostReading) -> None:
        self.meter.readings.add_host(reading)
        if reading.runs_out:
            self.write_soon()

    def _publish(self, row: Row) -> None:
        self.events.append((now_ns(), dict(list(row.values.items())[:MAX_EVENT_KEYS])))
        if self.wandb is not None:
            self.wandb.put(row)
