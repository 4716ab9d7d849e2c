"""OTLP JSON, which differs from protobuf's JSON in spelling ids in hex and enums as numbers."""

import base64
import json
from collections.abc import Callable
from typing import Any

from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

MAX_CHARACTERS = 128 << 20
MAX_VALUES = 8_000_000
"""Both are limits of one request. The largest that a Collector takes, of 20 MiB as protobuf, has
about 60 MB and 3 million values as JSON."""

_MANY_OBJECTS = 1000
_LEAST_OBJECT_CHARACTERS = 8


def count_values(text: str) -> int:
    """Estimate the values in JSON without parsing it. The estimate is never too low."""
    return sum(map(text.count, "{[,"))


def check_cost(text: str) -> None:
    """Raise ValueError for a request that would take too much time or memory to parse."""
    if len(text) > MAX_VALUES and count_values(text) > MAX_VALUES:
        raise ValueError(f"it has over {MAX_VALUES:,} values")
    if text.count("{") > max(_MANY_OBJECTS, len(text) / _LEAST_OBJECT_CHARACTERS):
        raise ValueError("it is mostly empty objects")


def dumps(request: ExportTraceServiceRequest) -> str:
    """Return `request` as one line."""
    document = json_format.MessageToDict(request, use_integers_for_enums=True)
    _respell_ids(document, lambda text: base64.b64decode(text).hex())
    return json.dumps(document, separators=(",", ":"))


def loads(line: str) -> ExportTraceServiceRequest:
    """Parse one request, or raise ValueError."""
    check_cost(line)
    try:
        # Python writes a bare NaN, where protobuf wants the word in quotes.
        return from_document(json.loads(line, parse_constant=str))
    except (json.JSONDecodeError, RecursionError):
        raise ValueError("it is not a whole JSON object") from None


def from_document(document: Any) -> ExportTraceServiceRequest:
    """Make a request of JSON that is parsed already, or raise ValueError."""
    try:
        if "resourceSpans" not in document:
            raise ValueError("it has no resourceSpans")
        _respell_ids(document, lambda text: base64.b64encode(bytes.fromhex(text)).decode())
        request = ExportTraceServiceRequest()
        json_format.ParseDict(document, request, ignore_unknown_fields=True)
    except (json_format.ParseError, AttributeError, TypeError, RecursionError, SystemError):
        raise ValueError("it does not have the shape of OTLP spans") from None
    return request


def _respell_ids(document: dict[str, Any], respell: Callable[[str], str]) -> None:
    for resource in document.get("resourceSpans") or ():
        for scope in resource.get("scopeSpans") or ():
            for span in scope.get("spans") or ():
                for holder in (span, *(span.get("links") or ())):
                    for key in ("traceId", "spanId", "parentSpanId"):
                        if holder.get(key):
                            holder[key] = respell(holder[key])
