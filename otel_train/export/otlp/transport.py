"""Posts ready OTLP bytes over HTTP or gRPC, and says what came of it.

The SDK's exporters cannot send ready bytes, hide whether a failure may be retried, block when
nobody listens, and draw from the global `random`, which would change a seeded run.
"""

import contextlib
import enum
import gzip
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

import requests
import urllib3
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
    ExportMetricsServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from otel_train.export.otlp import answers
from otel_train.export.otlp.endpoint import Endpoint, Signal
from otel_train.store.otlp import otlp_json

_HTTP_RETRY = (429, 502, 503, 504)
_GRPC_RETRY = (
    "CANCELLED",
    "DEADLINE_EXCEEDED",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNAVAILABLE",
    "DATA_LOSS",
)
_GRPC_METHODS = {
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
    "metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
}


class Verdict(enum.Enum):
    ACCEPTED = enum.auto()
    RETRY = enum.auto()
    TOO_LARGE = enum.auto()
    REFUSED = enum.auto()


class Fault(enum.Enum):
    """Why a request got no answer."""

    NO_CONNECTION = enum.auto()
    TLS = enum.auto()
    TIMEOUT = enum.auto()


_GRPC_FAULTS = {"UNAVAILABLE": Fault.NO_CONNECTION, "DEADLINE_EXCEEDED": Fault.TIMEOUT}


@dataclass(frozen=True, slots=True)
class Outcome:
    verdict: Verdict
    reason: str = ""
    """In our words only: an exception's text or a server's can repeat a secret."""
    retry_after_s: float | None = None
    rejected: int = 0
    """Spans or data points that an accepting server turned down."""
    fault: Fault | None = None

    @property
    def unreachable(self) -> bool:
        """Whether no connection can be made, so that waiting for the collector is of no use."""
        return self.fault in (Fault.NO_CONNECTION, Fault.TLS)


# The specification forbids a retry.
_OVERSIZED_ANSWER = Outcome(Verdict.REFUSED, f"its answer is over {answers.MAX_BYTES >> 20} MiB")


class Transport(Protocol):
    def send(self, payload: bytes) -> Outcome: ...

    def close(self) -> None: ...


def connect(endpoint: Endpoint) -> Transport:
    """Return a transport. No connection is made before the first `send`."""
    return _Grpc(endpoint) if endpoint.protocol == "grpc" else _Http(endpoint)


class _Http:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._json = endpoint.protocol == "http/json"
        self._adapter = answers.TimedAdapter()
        session = requests.Session()
        session.headers.update(endpoint.headers)
        session.headers["Content-Type"] = f"application/{'json' if self._json else 'x-protobuf'}"
        session.headers["Accept-Encoding"] = "gzip"
        if endpoint.gzip:
            session.headers["Content-Encoding"] = "gzip"
        certificate: Any = endpoint.client_certificate
        if certificate and endpoint.client_key:
            certificate = (certificate, endpoint.client_key)
        # Once, as preparing a request and looking up proxies cost more than sending it does.
        self._options: Any = session.merge_environment_settings(
            endpoint.url, {}, False, endpoint.certificate or True, certificate
        )
        if endpoint.is_local:
            self._options["proxies"] = {}
        session.trust_env = False
        self._request = session.prepare_request(requests.Request("POST", endpoint.url))

    def send(self, payload: bytes) -> Outcome:
        endpoint = self._endpoint
        if self._json:
            payload = self._as_json(payload)
        self._request.prepare_body(gzip.compress(payload, 1) if endpoint.gzip else payload, None)
        try:
            # The adapter follows no redirect, which could hand our headers to another host.
            with self._adapter.send(
                self._request, timeout=endpoint.timeout_s, **self._options
            ) as response:
                return self._outcome(response)
        except requests.exceptions.SSLError:
            return _unanswered(endpoint, Fault.TLS, "TLS failed")
        except (requests.Timeout, urllib3.exceptions.TimeoutError):
            return _unanswered(endpoint, Fault.TIMEOUT, "no answer")
        except (OSError, urllib3.exceptions.HTTPError):
            return _unanswered(endpoint, Fault.NO_CONNECTION, "no connection")

    def close(self) -> None:
        self._adapter.close()

    def _outcome(self, response: requests.Response) -> Outcome:
        status = response.status_code
        if 200 <= status < 300:
            body = answers.read_body(response)
            if body is None:
                return _OVERSIZED_ANSWER
            return _accepted(body, self._endpoint.signal, as_json=self._json)
        if status in _HTTP_RETRY:
            return Outcome(Verdict.RETRY, f"HTTP {status}", _retry_after_s(response))
        return Outcome(Verdict.TOO_LARGE if status == 413 else Verdict.REFUSED, f"HTTP {status}")

    def _as_json(self, payload: bytes) -> bytes:
        if self._endpoint.signal == "traces":
            return otlp_json.dumps(ExportTraceServiceRequest.FromString(payload)).encode()
        request = ExportMetricsServiceRequest.FromString(payload)
        return json_format.MessageToJson(request, indent=None, use_integers_for_enums=True).encode()


class _Grpc:
    def __init__(self, endpoint: Endpoint) -> None:
        # gRPC's fork handlers stall or kill DataLoader workers, which never use our channel.
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        import grpc
        from google.rpc import error_details_pb2, status_pb2

        self._status, self._retry_info = status_pb2.Status, error_details_pb2.RetryInfo
        self._endpoint, self._error = endpoint, grpc.RpcError
        url = urlsplit(endpoint.url)
        target = url.netloc.rpartition("@")[2]
        options = [
            ("grpc.max_reconnect_backoff_ms", 2000),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.max_receive_message_length", answers.MAX_BYTES),
        ]
        if endpoint.is_local:
            options.append(("grpc.enable_http_proxy", 0))
        compression = grpc.Compression.Gzip if endpoint.gzip else None
        if url.scheme == "https":
            files = (endpoint.certificate, endpoint.client_key, endpoint.client_certificate)
            keys = grpc.ssl_channel_credentials(*(f and Path(f).read_bytes() for f in files))
            self._channel = grpc.secure_channel(target, keys, options, compression)
        else:
            self._channel = grpc.insecure_channel(target, options, compression)
        # Without serializers, the call takes and gives bytes.
        self._export = self._channel.unary_unary(_GRPC_METHODS[endpoint.signal])
        self._closed = False

    def send(self, payload: bytes) -> Outcome:
        metadata = tuple(self._endpoint.headers.items())
        try:
            body = self._export(payload, timeout=self._endpoint.timeout_s, metadata=metadata)
        except ValueError:
            return Outcome(Verdict.RETRY if self._closed else Verdict.REFUSED, "invalid headers")
        except self._error as error:
            return self._failure(error, len(payload))
        return _accepted(body, self._endpoint.signal, as_json=False)

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def _failure(self, error: Any, sent_bytes: int) -> Outcome:
        code, delay_s = error.code().name, self._delay_s(error)
        reason = f"gRPC {code}"
        if code in _GRPC_FAULTS and delay_s is None:
            return _unanswered(self._endpoint, _GRPC_FAULTS[code], reason)
        if code in _GRPC_RETRY or (code == "RESOURCE_EXHAUSTED" and delay_s is not None):
            return Outcome(Verdict.RETRY, reason, delay_s)
        if code != "RESOURCE_EXHAUSTED":
            return Outcome(Verdict.REFUSED, reason)
        # gRPC has one code for a request and an answer that is too large. Only its text differs.
        details = error.details() or ""
        unpacked = "Decompressed message larger" in details and sent_bytes <= answers.MAX_BYTES
        if "CLIENT: " in details or unpacked:
            return _OVERSIZED_ANSWER
        return Outcome(Verdict.TOO_LARGE, reason)

    def _delay_s(self, error: Any) -> float | None:
        trailer = dict(error.trailing_metadata() or ()).get("grpc-status-details-bin", b"")
        info = self._retry_info()
        with contextlib.suppress(DecodeError):
            if any(detail.Unpack(info) for detail in self._status.FromString(trailer).details):
                return float(info.retry_delay.ToNanoseconds() / 1e9)
        return None


def _unanswered(endpoint: Endpoint, fault: Fault, reason: str) -> Outcome:
    # A collector without TLS may also close the connection, stay mute, or not listen on port 443.
    advice = f"; {endpoint.advice}" if endpoint.advice else ""
    return Outcome(Verdict.RETRY, reason + advice, fault=fault)


def _accepted(body: bytes, signal: Signal, *, as_json: bool) -> Outcome:
    spans, metrics = ExportTraceServiceResponse(), ExportMetricsServiceResponse()
    response = spans if signal == "traces" else metrics
    with contextlib.suppress(DecodeError, json_format.ParseError, UnicodeError):
        if as_json:
            json_format.Parse(body, response, ignore_unknown_fields=True)
        else:
            response.ParseFromString(body)
    rejected = spans.partial_success.rejected_spans + metrics.partial_success.rejected_data_points
    if rejected > 0:
        return Outcome(Verdict.ACCEPTED, "partial success", rejected=rejected)
    return Outcome(Verdict.ACCEPTED)


def _retry_after_s(response: requests.Response) -> float | None:
    try:
        return Retry().parse_retry_after(response.headers["Retry-After"])
    except (KeyError, InvalidHeader, ValueError, OverflowError):
        return None
