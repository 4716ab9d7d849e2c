"""Builds OTLP requests and journals by hand, or from a simulated job."""

import itertools
import math

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_train.store.journal.frames import Frame
from otel_train.store.journal.segments import Journal
from otel_train.store.reader.run import run_of
from otel_train.views.document import document
from otel_train.views.summary import RunReport

EPOCH_NS = 1_700_000_000 * 10**9
_FIELDS = {bool: "bool_value", int: "int_value", float: "double_value", str: "string_value"}
_ids = itertools.count(1)


def _set(attributes, values):
    for key, value in values.items():
        setattr(attributes.add(key=key).value, _FIELDS[type(value)], value)


def new_id():
    # Multiplying by an odd number keeps ids distinct and takes away their order.
    return (next(_ids) * 0x9E3779B97F4A7C15 % 2**64).to_bytes(8, "big")


class Rank:
    """One rank's spans. Times are in seconds from `EPOCH_NS`; its process starts at `born`."""

    def __init__(self, rank, world_size, *, launch="first", born=0.0, scope="otel_train", **more):
        self.rank = rank
        self.resource = {
            "service.name": "simulated",
            "host.name": f"node{rank // 8}",
            "train.run.id": "run1",
            "train.launch.id": launch,
            "train.rank": rank,
            "train.world_size": world_size,
            "train.process.start_time": EPOCH_NS + round(born * 1e9),
            "train.skip_first_steps": 0,
        } | more
        self.scope = scope
        self.requests = []
        self.next_request()

    def next_request(self):
        self.requests.append(ExportTraceServiceRequest())
        resource_spans = self.requests[-1].resource_spans.add()
        _set(resource_spans.resource.attributes, self.resource)
        scope_spans = resource_spans.scope_spans.add()
        scope_spans.scope.name = self.scope
        self.spans = scope_spans.spans

    def span(self, name, start, end, parent=b"", attributes=None, span_id=None):
        """Add a span and return its id."""
        span = self.spans.add(
            name=name,
            trace_id=b"t" * 16,
            span_id=span_id or new_id(),
            parent_span_id=parent,
            start_time_unix_nano=EPOCH_NS + round(start * 1e9),
            end_time_unix_nano=EPOCH_NS + round(end * 1e9),
        )
        _set(span.attributes, {"train.rank": self.rank} | (attributes or {}))
        return span.span_id

    def iteration(self, step, start, seconds, attributes=None, gc_s=0.0):
        """Add an iteration with these phases' seconds, children first, and return its end."""
        own, at_step, now = new_id(), {"train.step": step}, start
        for phase in ("dataloading", "forward", "backward", "optimizer_step"):
            if phase not in seconds:
                continue
            span_id, began, now = new_id(), now, now + seconds[phase]
            if phase == "forward" and gc_s:
                self.span("gc", began, began + gc_s, span_id, at_step)
            if phase == "backward" and "gradient_sync" in seconds:
                self.span("gradient_sync", now, now + seconds["gradient_sync"], span_id, at_step)
                now += seconds["gradient_sync"]
            self.span(phase, began, now, own, at_step, span_id)
        now += seconds.get("other", 0.0)
        attributes = at_step | {"train.mode": "train", "train.epoch": 0} | (attributes or {})
        self.span("iteration", start, now, b"loop0001", attributes, own)
        return now


def ranks_of(job, *, start=1.0, steps_per_request=100, clock_skew=0.0, **options):
    """Yield the `Rank`s of a `synthetic.Job`, whose first step begins at `start`."""
    seconds = job.seconds()
    world_size = job.shape[0]
    born = options.pop("born", 0.0)
    for number in range(world_size):
        layout = {
            "host.name": job.host(number),
            "train.pipeline_stage": int(job.stages[number]),
            "train.layout_known": job.layout_known,
        }
        skew = clock_skew * number
        rank = Rank(number, world_size, born=born + skew, **(layout | options))
        rows = zip(*(table[number].tolist() for table in seconds.values()), strict=True)
        now = start + skew
        for step, row in enumerate(rows):
            if step and step % steps_per_request == 0:
                rank.next_request()
            readings = {
                "train.loss": 1 / (step + 1),
                "train.tokens": float(job.tokens[number, step]),
                "gpu.temperature": float(job.temperature_c[number, step]),
            }
            logged = {key: value for key, value in readings.items() if not math.isnan(value)}
            if reasons := [name for name, at in job.throttled.items() if at[number, step]]:
                logged["gpu.throttled"] = ",".join(reasons)
            phases = dict(zip(seconds, row, strict=True))
            now = rank.iteration(job.first_step + step, now, phases, logged, job.gc_s[number, step])
        yield rank


def requests_of(ranks):
    return [request for rank in ranks for request in rank.requests]


def run_from(ranks):
    return run_of(requests_of(ranks))


def report_of(ranks):
    """Return what `report --json` would print for these `Rank`s."""
    return document(RunReport(run_from(ranks)))


def write_journals(folder, ranks):
    """Write a run's folder, and return it."""
    for rank in ranks:
        name = f"{rank.resource['train.launch.id']}-rank{rank.rank:05d}"
        journal, written = Journal(folder / name, 1 << 30), 0
        for request in rank.requests:
            frame = Frame.of(request, first=written)
            journal.append(frame)
            written = frame.end
        journal.close()
    return folder
