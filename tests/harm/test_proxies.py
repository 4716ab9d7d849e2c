"""A proxy gets what is for other hosts, and nothing that is for this one."""

import os
import socket
import socketserver
import threading

import pytest

import otel_train as ot
from otel_train.base import settings
from otel_train.cli import main
from otel_train.cli.doctor import surroundings
from otel_train.export.otlp import transport
from otel_train.export.otlp.endpoint import resolve
from tests.receiver import Receiver, eventually


@pytest.fixture
def proxy(monkeypatch):
    """It notes the first line of each request in `asked`, and forwards nothing."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            server.asked.append(self.rfile.readline().decode())
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")

    for variable in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(variable)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def send(address):
    connection = transport.connect(resolve(address, "traces"))
    try:
        return connection.send(b"").verdict
    finally:
        connection.close()


@pytest.mark.parametrize(
    ("variable", "protocol", "host"),
    [
        ("http_proxy", "http", "localhost"),
        ("HTTP_PROXY", "http", "127.0.0.1"),
        ("All_Proxy", "http", "127.0.0.1"),
        ("http_proxy", "grpc", "127.0.0.1"),
        ("https_proxy", "grpc", "localhost"),
    ],
)
def test_spans_and_metrics_for_this_host_go_straight(variable, protocol, host, proxy, monkeypatch):
    monkeypatch.setenv(variable, proxy.url)
    with Receiver(protocol) as receiver:
        ot.init(endpoint=f"{protocol}://{host}:{receiver.port}")
        list(ot.iterations(range(3)))
        ot.shutdown(30)
        assert proxy.asked == []
        assert len(receiver.received().named("iteration")) == 3
        assert receiver.metrics


def test_so_do_push_and_the_doctor(proxy, receiver, monkeypatch):
    monkeypatch.setenv("http_proxy", proxy.url)
    list(ot.iterations(range(3)))
    ot.shutdown(30)
    assert main(["push", "otel_runs", "--endpoint", receiver.url]) == 0
    pushed = len(receiver.calls)
    surroundings.collector(settings.load({"endpoint": receiver.url}))
    eventually(lambda: len(receiver.calls) > pushed)
    assert proxy.asked == []


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_other_hosts_are_reached_through_the_proxy(protocol, proxy, monkeypatch):
    monkeypatch.setenv("http_proxy", proxy.url)
    send(f"{protocol}://collector.invalid:4318")
    assert "collector.invalid:4318" in proxy.asked[0]


def test_unless_no_proxy_names_them(proxy, receiver, monkeypatch):
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *rest: look_up("127.0.0.1", *rest))
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", ".invalid")
    assert send(f"http://collector.invalid:{receiver.port}") is transport.Verdict.ACCEPTED
    assert proxy.asked == []


def test_which_addresses_mean_this_host():
    local = [
        "LocalHost.",
        "a.localhost",
        "127.9.9.9",
        "127.1",
        "0.0.0.0",
        "[::1]",
        "[::ffff:7f00:1]",
    ]
    others = ["localhost.example", "notlocalhost", "127.example", "128.0.0.1", "[::2]", "bücher"]
    found = [host for host in local + others if resolve(f"https://{host}", "traces").is_local]
    assert found == local
