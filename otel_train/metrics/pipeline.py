"""Wires the parts of the metrics together, for one rank."""

import json
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from otel_train import schema
from otel_train.cluster.resource import Resource
from otel_train.metrics.aggregator import Aggregator
from otel_train.metrics.exchange import Exchange
from otel_train.metrics.meter import Meter
from otel_train.metrics.rows import Row
from otel_train.metrics.sinks.files import FileSink
from otel_train.metrics.sinks.otlp import OtlpSink
from otel_train.metrics.sinks.wandb import WandbSink
from otel_train.metrics.totals import Totals
from otel_train.otlp import endpoint
from otel_train.record.records import now_ns
from otel_train.runtime.background import Deadline
from otel_train.sensors.nvml import GpuSensors
from otel_train.settings import Settings

MAX_EVENT_KEYS = 128


class MetricsPipeline:
    def __init__(
        self,
        settings: Settings,
        resource: Resource,
        events: deque[tuple[int, Mapping[str, Any]]],
        health: Callable[[], Mapping[str, float]],
    ) -> None:
        """Each row also goes to `events`, with its time; `health` gives the session's gauges."""
        self._settings = settings
        self._resource = resource
        self._events = events
        self.totals = Totals()
        self.sensors = GpuSensors(self.totals.add_temperature)
        self.files = FileSink(settings.summary_dir)
        self.aggregator = Aggregator(settings, resource, self.totals, self.files, self._publish)
        self.exchange = Exchange(self.aggregator)
        self.meter = Meter(settings, resource, self.totals, self.sensors, self.exchange.put)
        self.mirror: WandbSink | None = None
        target = endpoint.resolve(settings.endpoint, "metrics")
        self.sender = (
            OtlpSink(target, resource, self.totals, self.sensors, health) if target else None
        )
        self._host = (urlsplit(target.url).hostname if target else None) or "localhost"

    def start_mirror(self, before_finish: Callable[[], list[Row]]) -> WandbSink:
        self.mirror = WandbSink(
            drives=self._settings.wandb is True,
            run_name=self._settings.run_name,
            before_finish=before_finish,
            config=self._wandb_config,
            on_run=self._note_wandb_run,
        )
        return self.mirror

    def close(self, deadline: Deadline) -> None:
        if self.sender is not None:
            self.sender.flush(deadline)
            self.sender.close()
        self.sensors.close()

    def _publish(self, row: Row) -> None:
        self._events.append((now_ns(), dict(list(row.values.items())[:MAX_EVENT_KEYS])))
        if self.mirror is not None:
            self.mirror.put(row)

    def _note_wandb_run(self, run: dict[str, Any]) -> None:
        self.aggregator.wandb_run = run
        self._resource.update({schema.WANDB_RUN_ID: run["id"], schema.WANDB_RUN_URL: run["url"]})

    def _wandb_config(self) -> dict[str, Any] | None:
        run_id = self._resource.attributes.get(schema.RUN_ID)
        if run_id is None:
            return None
        if self._settings.trace_url:
            link = self._settings.trace_url.replace("{run_id}", quote(run_id, safe=""))
        else:
            host = f"[{self._host}]" if ":" in self._host else self._host
            service = f"{self._resource.attributes[schema.SERVICE_NAME]}/rank-0"
            query = urlencode({"service": service, "tags": json.dumps({schema.RUN_ID: run_id})})
            link = f"http://{host}:16686/search?{query}&lookback=2d"
        return {"run_id": run_id, "traces": link}
