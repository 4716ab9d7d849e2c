"""Real OTLP over sockets, to receivers that misbehave, from disks that do too."""

import os
import re
import shlex
import threading
from pathlib import Path

import pytest
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

import otel_train as ot
from otel_train.cli import main
from otel_train.runtime import current
from otel_train.store.journal.segments import Journal
from otel_train.store.otlp import attributes, steps
from otel_train.store.reader import stored
from tests import jobs
from tests.receiver import Receiver, eventually, free_port
from tests.tls import Tls


def train(steps, flush_every=None):
    """Makes `2 * steps` spans, and with `steps_per_trace=0` one root at shutdown."""
    for step in range(steps):
        with ot.iteration(), ot.forward():
            ot.log(loss=step, tokens=3)
        if flush_every and step % flush_every == flush_every - 1:
            ot.flush(0)


def run(endpoint, steps, flush_every=None, timeout_s=None, **settings):
    ot.init(endpoint=endpoint, steps_per_trace=0, **settings)
    train(steps, flush_every)
    ot.shutdown(timeout_s)


def tables_in(requests):
    """The spans that carry the table of steps. They count as spans, and are in no trace of ours."""
    scopes = (s for r in requests for group in r.resource_spans for s in group.scope_spans)
    # A request that timed out comes again.
    spans = (
        span for each in scopes if each.scope.name == "otel_train.steps" for span in each.spans
    )
    return len({span.SerializeToString() for span in spans})


def ids(spans):
    return sorted(span["span_id"] for span in spans.spans)


def script_of(*replies):
    replies = list(replies)
    return lambda body: replies.pop(0) if replies else None


@pytest.mark.parametrize("protocol", ["http/protobuf", "http/json", "grpc"])
def test_spans_arrive_through_the_standard_variables(protocol, monkeypatch, warned):
    tls = Tls()
    with Receiver(protocol[:4], tls=tls) as receiver:
        monkeypatch.delenv("OTEL_TRACES_EXPORTER")
        for name, value in {
            "ENDPOINT": f"{receiver.url}/",
            "PROTOCOL": protocol,
            "HEADERS": "x-key=top%20secret",
            "COMPRESSION": "gzip",
            "CERTIFICATE": tls.certificate,
            "CLIENT_CERTIFICATE": tls.certificate,
            "CLIENT_KEY": tls.key,
        }.items():
            monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", str(value))
        run(None, 10, timeout_s=30)
    assert receiver.received().spans == jobs.recorded().spans
    assert len(receiver.received().spans) == 21
    assert receiver.calls[0]["headers"]["x-key"] == "top secret"
    assert b"secret" not in b"".join(r.SerializeToString() for r in receiver.requests)
    assert warned() == []


def test_metrics_arrive_with_few_series_and_no_step_label(receiver):
    run(receiver.url, 10, timeout_s=30)
    [group] = receiver.metrics[-1].resource_metrics
    points = {}
    for metric in group.scope_metrics[0].metrics:
        for point in getattr(metric, metric.WhichOneof("data")).data_points:
            labels = attributes.as_dict(point.attributes).values()
            key = (metric.name, *labels)
            points[key] = point
    assert points["train.step",].as_double == 10
    assert points["train.tokens",].as_double == 30
    assert points["train.loss", "train"].as_double == 9
    assert points["train.running",].as_double == points["otel_train.spans.dropped",].as_double == 0
    histogram = points["train.iteration.duration",]
    assert histogram.count == 9
    phases = {key[1]: p.as_double for key, p in points.items() if key[0] == "train.phase.time"}
    assert phases.pop("between_iterations") > 0
    assert sum(phases.values()) == pytest.approx(histogram.sum)
    assert len(points) + len(histogram.bucket_counts) + 1 <= 60


@pytest.mark.parametrize(
    ("protocol", "status"),
    [("http", 429), ("http", 502), ("http", 503), ("http", 504), ("grpc", "UNAVAILABLE")],
)
def test_what_may_be_retried_is(protocol, status, warned):
    with Receiver(protocol, answer=script_of((status, {}, b""))) as receiver:
        ot.init(endpoint=receiver.url)
        train(5)
        eventually(lambda: len(receiver.received().spans) == 10)
        ot.shutdown(30)
    assert ids(receiver.received()) == ids(jobs.recorded())
    assert warned() == []


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_servers_delay_is_kept(protocol):
    status, info = (
        status_pb2.Status(code=8),
        error_details_pb2.RetryInfo(retry_delay={"seconds": 1}),
    )
    status.details.add().Pack(info)
    reply = {
        "http": (429, {"Retry-After": "1"}, b""),
        "grpc": (
            "RESOURCE_EXHAUSTED",
            {"grpc-status-details-bin": status.SerializeToString()},
            b"",
        ),
    }[protocol]
    with Receiver(protocol, answer=script_of(reply)) as receiver:
        run(receiver.url, 5, timeout_s=30)
    assert receiver.calls[1]["time"] - receiver.calls[0]["time"] >= 1
    assert ids(receiver.received()) == ids(jobs.recorded())


@pytest.mark.parametrize(("protocol", "status"), [("http", 413), ("grpc", "RESOURCE_EXHAUSTED")])
def test_what_is_too_large_is_split(protocol, status):
    with Receiver(
        protocol, answer=lambda b: (status, {}, b"") if len(b) > 3000 else None
    ) as receiver:
        run(receiver.url, 50, timeout_s=30)
    assert len(receiver.calls) > len(receiver.requests) > 3
    assert ids(receiver.received()) == ids(jobs.recorded())


@pytest.mark.parametrize(
    ("protocol", "status"), [("http", 400), ("http", 401), ("grpc", "UNAUTHENTICATED")]
)
def test_a_refusal_is_counted_and_left_for_push(protocol, status, warned):
    with Receiver(protocol, answer=lambda body: (status, {}, b"secret")) as receiver:
        run(receiver.url.replace("//", "//user:secret@"), 5, timeout_s=30)
        assert len(receiver.calls) == len(list(stored.read(Path("otel_runs"), [])))
        receiver.answer = script_of()
        assert main(["push", "otel_runs", "--endpoint", receiver.url]) == 0
    count = 11 + tables_in(receiver.requests)
    assert f"of {count} spans, {count} were refused" in warned()[-1]
    assert "secret" not in "".join(warned())
    assert ids(receiver.received()) == ids(jobs.recorded())


def test_a_partial_success_is_counted_and_never_sent_again(warned, capsys):
    partial = ExportTraceServiceResponse(partial_success={"rejected_spans": 2})
    with Receiver(answer=script_of((200, {}, partial.SerializeToString()))) as receiver:
        run(receiver.url, 5, timeout_s=30)
        assert main(["push", "otel_runs", "--endpoint", receiver.url]) == 0
    assert "2 were refused" in warned()[-1]
    assert "Sent 0 spans" in capsys.readouterr().out


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_backlog_drains_from_disk_when_the_collector_returns(protocol, monkeypatch, warned):
    monkeypatch.setattr("otel_train.export.otlp.shipper.BUFFER_BYTES", 5000)
    port = free_port()
    ot.init(endpoint=f"{protocol}://127.0.0.1:{port}", steps_per_trace=0)
    train(200, flush_every=10)
    assert not ot.flush()
    with Receiver(protocol, port) as receiver:
        eventually(ot.flush)
        ot.shutdown(30)
    assert len(receiver.received().spans) == 401
    assert ids(receiver.received()) == ids(jobs.recorded())
    assert warned() == []


def test_spans_on_their_way_to_a_slow_disk_are_waited_for(receiver, monkeypatch, warned):
    monkeypatch.setattr("otel_train.export.otlp.shipper.BUFFER_BYTES", 1)
    answers, writes, append = threading.Event(), threading.Event(), Journal.append
    monkeypatch.setattr(Journal, "append", lambda *args: writes.wait() and append(*args))
    receiver.answer = lambda body: answers.wait() and None
    ot.init(endpoint=receiver.url, steps_per_trace=0)
    for _ in range(4):
        train(5)
        ot.flush(0.1)
    answers.set()
    eventually(lambda: receiver.requests)
    ot.flush(0.3)
    writes.set()
    ot.shutdown(30)
    assert len(receiver.received().spans) == 41
    assert warned() == []


def test_steps_never_wait_for_a_mute_collector():
    with Receiver() as receiver:
        released = threading.Event()
        receiver.answer = lambda body: released.wait() and None
        ot.init(endpoint=receiver.url)
        train(1, flush_every=1)
        eventually(lambda: receiver.calls)
        train(2000)
        assert not receiver.requests
        released.set()
        assert ot.flush(30)
        ot.shutdown()
    assert len(receiver.received().named("iteration")) == 2001


def test_spans_that_outrun_the_worker_are_counted(monkeypatch, receiver, warned):
    monkeypatch.setattr("otel_train.record.recorder.MAX_WAITING", 1000)
    run(receiver.url, 5000, timeout_s=30)
    dropped = int(re.search(r"([\d,]+) came faster", warned()[-1])[1].replace(",", ""))
    assert len(receiver.received().spans) + dropped == 10_001
    notes = []
    list(stored.read(Path("otel_runs"), notes))
    assert f"lacks {dropped:,} spans" in notes[0]


def test_a_slow_collector_and_a_small_journal_lose_only_what_is_reported(monkeypatch, warned):
    monkeypatch.setattr("otel_train.export.otlp.shipper.BUFFER_BYTES", 100_000)
    tables, encode = [], steps.encode
    monkeypatch.setattr(steps, "encode", lambda *args: tables.append(1) or encode(*args))
    with Receiver() as receiver:
        released = threading.Event()
        receiver.answer = lambda body: released.wait() and None
        ot.init(endpoint=receiver.url, steps_per_trace=0, max_journal_mb=0.1)
        train(20_000, flush_every=500)
        released.set()
        ot.shutdown(60)
    counts = re.search(r"of ([\d,]+) spans.* ([\d,]+) were gone", warned()[-1]).groups()
    made, missed = (int(count.replace(",", "")) for count in counts)
    assert len(set(ids(receiver.received()))) + missed + tables_in(receiver.requests) == made
    assert made == 40_001 + len(tables)
    assert sum(path.stat().st_size for path in Path().rglob("*.journal")) <= 0.1 * 2**20
    rows = jobs.recorded().rows
    assert [row["profiler/loss"] for row in rows] == [step + 24.5 for step in range(0, 20_000, 50)]


def test_delivered_spans_make_room_without_a_loss(receiver, warned):
    ot.init(endpoint=receiver.url, steps_per_trace=0, max_journal_mb=0.005)
    for _ in range(20):
        train(20)
        assert ot.flush(30)
    ot.shutdown(30)
    assert len(jobs.recorded().spans) < len(receiver.received().spans) == 801
    assert warned() == []


@pytest.mark.parametrize("fault", ["full", "unwritable", "stalled"])
def test_a_bad_disk_costs_one_warning_and_shipping_goes_on(fault, receiver, warned):
    folder = Path("otel_runs/run")
    if fault == "unwritable":
        # A file in the folder's place stops root too, which permissions would not.
        folder.parent.mkdir()
        folder.touch()
    ot.init(endpoint=receiver.url, run_id="run", steps_per_trace=0)
    ot.iteration().start()
    writer = current.session.destinations._writer
    if fault != "unwritable":
        journal = folder / f"{current.session.resource.attributes['train.launch.id']}-rank00000"
        journal.mkdir(parents=True)
        segment = journal / f"{0:015d}.v2.journal"
        segment.symlink_to("/dev/full") if fault == "full" else os.mkfifo(segment)
    ot.iteration().stop()
    train(100, flush_every=10)
    eventually(lambda: len(receiver.received().spans) == 201)
    ot.shutdown()
    assert len(warned()) == 1
    assert "cannot write to" in warned()[0]
    if fault == "stalled":
        # Let the writer end, or its warning of a broken pipe would reach the next test.
        with segment.open("rb"):
            eventually(lambda: not writer.thread.alive)


def test_with_no_collector_one_line_says_how_to_push(warned, capsys):
    port = free_port()
    run(f"127.0.0.1:{port}", 30, flush_every=10, dir="my runs")
    [warning] = warned()
    assert "\n" not in warning
    command = shlex.split(warning.partition("otel-train ")[2])
    with Receiver(port=port) as receiver:
        tables = tables_in(stored.read(Path("my runs"), []))
        for expected in (f"Sent {61 + tables} spans", "Sent 0 spans"):
            assert main([*command, "--endpoint", receiver.url]) == 0
            assert expected in capsys.readouterr().out
        assert ids(receiver.received()) == ids(jobs.recorded("my runs"))
        assert main([*command, "--endpoint", f"127.0.0.1:{port}/", "--all"]) == 0
    assert len(receiver.received().spans) == 2 * 61


def test_an_interrupted_push_goes_on(receiver, monkeypatch, capsys):
    monkeypatch.setattr("otel_train.export.otlp.delivery._FIRST_DELAY_S", 0.001)
    run("none", 30, flush_every=10)
    receiver.answer = lambda body: (503, {}, b"") if len(receiver.requests) == 2 else None
    assert main(["push", "otel_runs", "--endpoint", receiver.url]) == 1
    assert "gave up (HTTP 503)" in capsys.readouterr().err
    receiver.answer = script_of()
    assert main(["push", "otel_runs", "--endpoint", receiver.url]) == 0
    assert ids(receiver.received()) == ids(jobs.recorded())


def test_push_beside_a_live_run_sends_nothing_twice(receiver, capsys):
    ot.init(endpoint=receiver.url)
    train(10)
    assert ot.flush(30)
    assert main(["push", "otel_runs", "--endpoint", receiver.url]) == 0
    assert "sending it now" in capsys.readouterr().err
    with Receiver() as other:
        assert main(["push", "otel_runs", "--endpoint", other.url]) == 0
        train(10)
        ot.shutdown(30)
        for url in (other.url, receiver.url):
            assert main(["push", "otel_runs", "--endpoint", url]) == 0
    assert ids(other.received()) == ids(receiver.received()) == ids(jobs.recorded())
