"""Sends one rank's running totals as OTLP metrics.

The totals are cumulative, so a retry sends the newest ones, and nothing has to be kept for it.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_CUMULATIVE

from otel_train.base import schema
from otel_train.base.background import Background, Deadline
from otel_train.base.guard import warn_once
from otel_train.export.metrics.totals import BUCKETS_S, Totals
from otel_train.export.otlp import endpoint, transport
from otel_train.export.otlp.delivery import Backoff
from otel_train.export.resource import Resource
from otel_train.store.otlp import attributes

_MOST_CULPRITS = 8
_RETRIES_AT_CLOSE = 2
_UNITS = {
    schema.METRIC_PHASE_TIME: "s",
    schema.METRIC_HIDDEN_WAITS: "{state}",
    schema.METRIC_ITERATION_DURATION: "s",
    schema.METRIC_STEP: "{step}",
    schema.METRIC_RUNNING: "{loop}",
    schema.METRIC_HUNG: "{rank}",
    schema.METRIC_CULPRIT: "{rank}",
    schema.METRIC_LOSS: "{loss}",
    schema.METRIC_TOKENS: "{token}",
    schema.METRIC_SAMPLES: "{sample}",
    schema.METRIC_CHECKPOINT_DURATION: "s",
    schema.METRIC_CHECKPOINT_SIZE: "By",
    schema.METRIC_GOODPUT: "1",
    schema.METRIC_STRAGGLER_RANK: "{rank}",
    schema.METRIC_STRAGGLER_COST: "s",
    schema.METRIC_FINDING: "{finding}",
    schema.METRIC_DROPPED: "{span}",
    schema.METRIC_BACKLOG: "{span}",
    schema.METRIC_GPU_TEMPERATURE: "Cel",
    schema.METRIC_GPU_UTILIZATION: "1",
    schema.METRIC_GPU_POWER: "W",
    schema.METRIC_GPU_MEMORY: "By",
    schema.METRIC_GPU_THROTTLED: "{state}",
    **schema.HOST_READINGS,
}
_SUMS = {
    schema.METRIC_PHASE_TIME,
    schema.METRIC_TOKENS,
    schema.METRIC_SAMPLES,
    schema.METRIC_DROPPED,
}


class OtlpSink(Background):
    def __init__(
        self,
        target: endpoint.Endpoint,
        resource: Resource,
        totals: Totals,
        health: Callable[[], Mapping[str, float]],
    ) -> None:
        self._resource, self._totals, self._health = resource, totals, health
        self._target, self._transport = target, transport.connect(target)
        self._start_ns = time.time_ns()
        self._interval_s = endpoint.milliseconds("OTEL_METRIC_EXPORT_INTERVAL", 10.0)
        self._backoff = Backoff()
        super().__init__("metrics", self._send, self._interval_s)

    def close(self, deadline: Deadline) -> None:
        for attempt in range(1 + _RETRIES_AT_CLOSE):
            wait_s = max(self._backoff.forbidden_for_s, 0.1 if attempt else 0.0)
            if wait_s > deadline.left_s:
                break
            time.sleep(wait_s)
            self.run(deadline)
            if (failure := self._backoff.failure) is None or failure.fault is not None:
                break
        self._warn_of_failure()
        self._transport.close()
        self.stop()

    def _send(self) -> None:
        if schema.RUN_ID not in self._resource.attributes:
            return
        if wait_s := self._backoff.forbidden_for_s:
            self.period_s = wait_s
            return
        outcome = self._transport.send(self._request().SerializeToString())
        if outcome.verdict is transport.Verdict.RETRY:
            delay_s = self._backoff.next_s(outcome)
            # Many jobs have no collector, and should not pay for extra attempts.
            self.period_s = delay_s if outcome.fault is None else self._interval_s
            if self._backoff.lasts_long:
                self._warn_of_failure()
            return
        self._backoff.reset()
        self.period_s = self._interval_s
        if outcome.rejected or outcome.verdict is not transport.Verdict.ACCEPTED:
            self._warn("metrics refused", f"refuses metrics ({outcome.reason})")

    def _warn_of_failure(self) -> None:
        if (failure := self._backoff.failure) is None:
            return
        # For a collector that is just absent, the warning about the spans is enough.
        if failure.fault in (None, transport.Fault.TLS) or self._target.advice:
            self._warn("metrics failed", f"has not taken the latest metrics ({failure.reason})")

    def _warn(self, cause: str, problem: str) -> None:
        # Every rank gets the same answer, so one for each host says it.
        if not self._resource.attributes.get(schema.LOCAL_RANK):
            warn_once(cause, f"{self._target} {problem}")

    def _request(self) -> ExportMetricsServiceRequest:
        resource, totals = self._resource.current(), self._totals
        request = _Request(resource, self._start_ns)
        for phase, seconds in totals.seconds.items():
            request.add(schema.METRIC_PHASE_TIME, seconds, {schema.PHASE: phase})
        for phase in totals.hidden_waits:
            request.add(schema.METRIC_HIDDEN_WAITS, 1, {schema.PHASE: phase})
        with totals.lock:
            request.add_histogram(totals.buckets, totals.iteration_s)
        for mode, loss in totals.losses.copy().items():
            request.add(schema.METRIC_LOSS, loss, {schema.MODE: mode})
        for kind, holds in totals.findings.items():
            request.add(schema.METRIC_FINDING, holds, {schema.FINDING_KIND: kind})
        for culprit in totals.culprits[:_MOST_CULPRITS]:
            names = schema.CULPRIT_RANK, schema.CULPRIT_HOST, schema.CULPRIT_KIND
            who = zip(names, (culprit.rank, culprit.host, culprit.kind), strict=True)
            request.add(schema.METRIC_CULPRIT, 1, dict(who))
        for name, value in {**totals.gauges, **totals.host, **self._health()}.items():
            request.add(name, value)
        if (reading := totals.gpu) is not None:
            gpu = {schema.HW_ID: resource[schema.GPU_UUID], schema.HW_TYPE: "gpu"}
            request.add(schema.METRIC_GPU_TEMPERATURE, reading.temperature_c, gpu)
            request.add(schema.METRIC_GPU_UTILIZATION, reading.utilization, gpu)
            request.add(schema.METRIC_GPU_POWER, reading.power_w, gpu)
            request.add(schema.METRIC_GPU_MEMORY, reading.memory_bytes, gpu)
            for reason in schema.THROTTLE_REASONS:
                labels = gpu | {schema.THROTTLE_REASON: reason}
                request.add(schema.METRIC_GPU_THROTTLED, reason in reading.throttled, labels)
        return request.message


class _Request:
    def __init__(self, resource: Mapping[str, Any], start_ns: int) -> None:
        self.message = ExportMetricsServiceRequest()
        group = self.message.resource_metrics.add()
        attributes.fill(group.resource.attributes, resource)
        self._scope = group.scope_metrics.add()
        self._scope.scope.name = schema.SCOPE
        self._times = {"start_time_unix_nano": start_ns, "time_unix_nano": time.time_ns()}
        self._metrics: dict[str, Any] = {}

    def add(self, name: str, value: float | None, labels: Mapping[str, Any] | None = None) -> None:
        if value is None:
            return
        data = self._metric(name).sum if name in _SUMS else self._metric(name).gauge
        if name in _SUMS:
            data.is_monotonic = True
            data.aggregation_temporality = AGGREGATION_TEMPORALITY_CUMULATIVE
        point = data.data_points.add(as_double=float(value), **self._times)
        attributes.fill(point.attributes, labels or {})

    def add_histogram(self, buckets: list[int], total_s: float) -> None:
        data = self._metric(schema.METRIC_ITERATION_DURATION).histogram
        data.aggregation_temporality = AGGREGATION_TEMPORALITY_CUMULATIVE
        point = data.data_points.add(count=sum(buckets), sum=total_s, **self._times)
        point.bucket_counts[:], point.explicit_bounds[:] = buckets, BUCKETS_S

    def _metric(self, name: str) -> Any:
        if name not in self._metrics:
            self._metrics[name] = self._scope.metrics.add(name=name, unit=_UNITS[name])
        return self._metrics[name]
