"""A real OTLP server on loopback, over HTTP or gRPC, whose answers a test can script."""

import gzip
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_train.store.otlp import otlp_json
from otel_train.testing import Spans


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, timeout_s=30):
    end = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < end, "the condition never came true"
        time.sleep(0.02)
    return result


class Receiver:
    """`answer(body)` may sleep, and returns None to accept, or `(status, headers, body)`.
    `answer_metrics` does the same for metrics.

    Over HTTP, an answer's body may be an iterator of bytes, which are sent as they come. With a
    status of None they are the whole answer. Over gRPC, the header `Content-Encoding` packs it.
    """

    def __init__(self, protocol="http", port=0, answer=None, tls=None, host="127.0.0.1"):
        self.host = host
        self.answer = answer or (lambda body: None)
        self.answer_metrics = lambda body: None
        self.requests, self.metrics, self.calls = [], [], []
        self.closing = threading.Event()
        self.port = (self._serve_grpc if protocol == "grpc" else self._serve_http)(port, tls)
        self.url = f"{'https' if tls else protocol}://{host}:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.closing.set()
        self._stop()

    def received(self):
        return Spans(list(self.requests))

    def _take(self, path, headers, body):
        if "metrics" in path.lower():
            if "json" not in headers.get("content-type", ""):
                self.metrics.append(ExportMetricsServiceRequest.FromString(body))
            return self.answer_metrics(body)
        self.calls.append({"path": path, "headers": headers, "time": time.monotonic()})
        reply = self.answer(body)
        if reply is None or reply[0] == 200:
            as_json = "json" in headers.get("content-type", "")
            parse = otlp_json.loads if as_json else ExportTraceServiceRequest.FromString
            self.requests.append(parse(body.decode() if as_json else body))
        return reply

    def _serve_http(self, port, tls):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                headers = {name.lower(): value for name, value in self.headers.items()}
                body = self.rfile.read(int(headers["content-length"]))
                if headers.get("content-encoding") == "gzip":
                    body = gzip.decompress(body)
                status, extra, reply = receiver._take(self.path, headers, body) or (200, {}, b"")
                if isinstance(reply, bytes):
                    extra, reply = {**extra, "Content-Length": len(reply)}, [reply]
                if status is not None:
                    self.send_response(status)
                    for name, value in extra.items():
                        self.send_header(name, value)
                    self.end_headers()
                for piece in reply:
                    if receiver.closing.is_set():
                        break
                    self.wfile.write(piece)

            def log_message(self, *args):
                pass

        server = ThreadingHTTPServer((self.host, port), Handler)
        server.handle_error = lambda *args: None
        if tls:
            server.socket = tls.server_context().wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self._stop = lambda: (server.shutdown(), server.server_close())
        return server.server_address[1]

    def _serve_grpc(self, port, tls):
        import grpc

        def handler(service):
            def export(body, context):
                reply = self._take(service, dict(context.invocation_metadata()), body)
                if reply and reply[0] != 200:
                    context.set_trailing_metadata(tuple(reply[1].items()))
                    context.abort(grpc.StatusCode[reply[0]], "scripted")
                if reply and "Content-Encoding" in reply[1]:
                    context.set_compression(grpc.Compression.Gzip)
                return reply[2] if reply else b""

            methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
            return grpc.method_handlers_generic_handler(service, methods)

        services = ("trace.v1.TraceService", "metrics.v1.MetricsService")
        handlers = [handler(f"opentelemetry.proto.collector.{name}") for name in services]
        server = grpc.server(ThreadPoolExecutor(4), handlers)
        address = f"127.0.0.1:{port}"
        if tls:
            port = server.add_secure_port(address, tls.grpc_credentials())
        else:
            port = server.add_insecure_port(address)
        server.start()
        self._stop = lambda: server.stop(0).wait()
        return port
