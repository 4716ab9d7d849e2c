"""What a collector answers to our metrics, and answers that are too large or never end."""

import gzip
import itertools
import time
from contextlib import closing
from dataclasses import replace

import pytest
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceResponse,
)

import otel_train as ot
from otel_train.export.otlp import transport
from otel_train.export.otlp.endpoint import resolve
from otel_train.export.otlp.transport import Fault, Verdict
from tests.receiver import Receiver, eventually, free_port
from tests.tls import Tls

LIMIT = 4 << 20
PARTIAL = ExportMetricsServiceResponse(
    partial_success={"rejected_data_points": 2, "error_message": "secret"}
).SerializeToString()


def train(endpoint):
    ot.init(endpoint=endpoint)
    list(ot.iterations(range(3)))


def send(address, signal="traces", **changes):
    with closing(transport.connect(replace(resolve(address, signal), **changes))) as connection:
        return connection.send(b"")


@pytest.mark.parametrize(
    ("protocol", "reply", "reason"),
    [
        ("http/protobuf", (401, {}, b"secret"), "HTTP 401"),
        ("http/protobuf", (413, {}, b""), "HTTP 413"),
        ("http/protobuf", (200, {}, PARTIAL), "partial success"),
        ("http/protobuf", (200, {"Content-Encoding": "gzip"}, gzip.compress(PARTIAL)), "partial"),
        ("http/json", (200, {}, b'{"partialSuccess":{"rejectedDataPoints":"2"}}'), "partial"),
        ("grpc", ("UNAUTHENTICATED", {}, b""), "gRPC UNAUTHENTICATED"),
        ("grpc", (200, {}, PARTIAL), "partial success"),
    ],
    ids=range(7),
)
def test_refused_metrics_cost_one_warning(protocol, reply, reason, monkeypatch, warned):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    with Receiver(protocol[:4]) as receiver:
        receiver.answer_metrics = lambda body: reply
        train(receiver.url)
        ot.shutdown(30)
    [warning] = warned()
    assert f"refuses metrics ({reason}" in warning and "secret" not in warning


def delay_reply(protocol, seconds):
    status = status_pb2.Status(code=8)
    status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": seconds}))
    if protocol == "http":
        return 429, {"Retry-After": str(seconds)}, b""
    return "RESOURCE_EXHAUSTED", {"grpc-status-details-bin": status.SerializeToString()}, b""


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("at_shutdown", [False, True])
def test_metrics_keep_the_servers_delay(protocol, at_shutdown, monkeypatch, warned):
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "20")
    times = []

    def answer(body):
        times.append(time.monotonic())
        return delay_reply(protocol, 1) if len(times) == 1 else None

    with Receiver(protocol) as receiver:
        receiver.answer_metrics = answer
        train(receiver.url)
        eventually(lambda: len(times) >= (1 if at_shutdown else 3))
        ot.shutdown(30)
    assert times[1] - times[0] >= 1
    assert warned() == []


def test_metrics_are_retried_before_their_next_turn(receiver, monkeypatch, warned):
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "3600000")
    receiver.answer_metrics = lambda body: (503, {}, b"") if len(receiver.metrics) < 4 else None
    train(receiver.url)
    eventually(lambda: len(receiver.metrics) >= 4)
    ot.shutdown(30)
    assert warned() == []


@pytest.mark.parametrize("reply", [(503, {}, b""), delay_reply("http", 200)])
def test_metrics_that_are_never_taken_cost_one_warning(reply, receiver, warned):
    receiver.answer_metrics = lambda body: reply
    train(receiver.url)
    ot.shutdown(30)
    [warning] = warned()
    assert f"has not taken the latest metrics (HTTP {reply[0]})" in warning


@pytest.mark.parametrize("signal", ["traces", "metrics"])
@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("size", "verdict"), [(LIMIT, Verdict.ACCEPTED), (LIMIT + 1, Verdict.REFUSED)]
)
def test_an_answer_may_have_4_mib(signal, protocol, packed, size, verdict):
    body = gzip.compress(bytes(size), 1) if packed and protocol == "http" else bytes(size)
    reply = (200, {"Content-Encoding": "gzip"} if packed else {}, body)
    with Receiver(protocol, answer=lambda body: reply) as receiver:
        receiver.answer_metrics = receiver.answer
        assert send(receiver.url, signal).verdict is verdict


@pytest.mark.parametrize(("status", "reason"), [(200, "over 4 MiB"), (401, "HTTP 401")])
def test_an_endless_answer_is_cut_off(status, reason, receiver):
    receiver.answer = lambda body: (status, {}, itertools.repeat(bytes(1 << 16)))
    outcome = send(receiver.url)
    assert outcome.verdict is Verdict.REFUSED and reason in outcome.reason


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize(
    ("start", "drop"),
    [
        (b"HTTP/1.1 200 OK\r\n\r\n", b"x"),
        (b"HTTP/1.1 200 OK\r\nName: ", b"x"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n", b"a: b\r\n"),
        (b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
    ],
    ids=["body", "header", "trailers", "continue"],
)
def test_a_dripping_answer_ends_at_the_timeout(start, drop, secure):
    def drip():
        yield start
        for _ in range(3000):
            time.sleep(0.02)
            yield drop

    tls, keys = Tls() if secure else None, {}
    if secure:
        certificate = str(tls.certificate)
        keys = {"certificate": certificate, "client_certificate": certificate}
        keys["client_key"] = str(tls.key)
    with Receiver(answer=lambda body: (None, {}, drip()), tls=tls) as receiver:
        outcome = send(receiver.url, timeout_s=0.2, **keys)
    assert (outcome.verdict, outcome.fault) == (Verdict.RETRY, Fault.TIMEOUT)


def test_a_proxys_dripping_answer_ends_too(receiver, monkeypatch):
    # The receiver plays the proxy, so the name is never looked up.
    monkeypatch.setenv("http_proxy", receiver.url)
    monkeypatch.setenv("no_proxy", "localhost")
    receiver.answer = lambda body: (200, {}, (time.sleep(0.02) or b"x" for _ in range(3000)))
    assert send("http://collector.invalid:4318", timeout_s=0.2).fault is Fault.TIMEOUT
    assert (
        eventually(lambda: receiver.calls)[0]["path"] == "http://collector.invalid:4318/v1/traces"
    )


@pytest.mark.parametrize("delay", ["9" * 5000, "Mon, 1 Jan 99999999999 00:00:00 GMT", "soon"])
def test_a_delay_that_cannot_be_read_is_left_out(delay, receiver):
    receiver.answer = lambda body: (503, {"Retry-After": delay}, b"")
    outcome = send(receiver.url)
    assert (outcome.verdict, outcome.retry_after_s) == (Verdict.RETRY, None)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_an_absent_collector_is_unreachable_and_a_mute_one_is_not(protocol):
    assert send(f"{protocol}://127.0.0.1:{free_port()}").unreachable
    with Receiver(protocol) as receiver:
        receiver.answer = lambda body: receiver.closing.wait() and None
        outcome = send(receiver.url, timeout_s=0.2)
    assert (outcome.fault, outcome.unreachable) == (Fault.TIMEOUT, False)
