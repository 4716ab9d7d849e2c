"""An OTLP/HTTP receiver in a process of its own, which counts the distinct spans that it takes."""

import multiprocessing
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_train.base.schema import STEPS_SCOPE


class Sink:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self.url = f"http://127.0.0.1:{pipe.recv()}"

    def take_count(self) -> int:
        """The spans that have arrived since the last call, without those of the table of steps."""
        self._pipe.send(None)
        return int(self._pipe.recv())


@contextmanager
def sink(failure_rate: float = 0.0) -> Iterator[Sink]:
    """With a `failure_rate`, that share of the requests gets a fault that calls for a retry."""
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=_serve, args=(theirs, failure_rate), daemon=True)
    process.start()
    try:
        yield Sink(ours)
    finally:
        process.kill()
        process.join()


def _serve(pipe: Connection, failure_rate: float) -> None:
    seen: set[bytes] = set()
    chance = random.Random(0)
    down_until = 0.0

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self) -> None:
            nonlocal down_until
            body = self.rfile.read(int(self.headers["Content-Length"]))
            faults = ["429", "503", "413", "slow", "hang up", "lost answer"] * 5 + ["outage"]
            fault = chance.choice(faults) if chance.random() < failure_rate else None
            if fault == "outage":
                down_until = time.monotonic() + 15
            if time.monotonic() < down_until:
                fault = "hang up"
            if fault == "slow":
                time.sleep(1)
            if fault == "413" and len(body) < 10_000:
                fault = None
            if fault in (None, "slow", "lost answer") and self.path.endswith("traces"):
                groups = ExportTraceServiceRequest.FromString(body).resource_spans
                scopes = (s for g in groups for s in g.scope_spans if s.scope.name != STEPS_SCOPE)
                seen.update(span.span_id for scope in scopes for span in scope.spans)
            if fault in ("hang up", "lost answer"):
                self.close_connection = True
                return
            self.send_response(int(fault) if fault and fault.isdigit() else 200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, format: str, *args: object) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    pipe.send(server.server_address[1])
    while True:
        pipe.recv()
        pipe.send(len(seen))
        seen.clear()
