"""Serializes spans as protobuf piece by piece, so that the pieces that repeat are made only once.

Serialized fields that follow each other are one message. Only the framing, the ids and the times
are packed here. Everything else is serialized by protobuf.
"""

import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span

from otel_train.base import schema
from otel_train.store.otlp import attributes

# A field begins with its number, shifted by three bits, and one of these kinds.
_FIXED_64, _DELIMITED = 1, 2
_START = Span.START_TIME_UNIX_NANO_FIELD_NUMBER << 3 | _FIXED_64
_END = Span.END_TIME_UNIX_NANO_FIELD_NUMBER << 3 | _FIXED_64
_TIMES = struct.Struct("<BQBQ")
_SCOPE = ScopeSpans(scope=InstrumentationScope(name=schema.SCOPE)).SerializeToString()
_RESOURCE_SPANS = 1
"""The number of the only field of a request."""


@lru_cache(maxsize=4096)
def _opening(number: int, size: int) -> bytes:
    """Return what comes before a field of `size` bytes: its tag, and the size as a varint."""
    opening = bytearray([number << 3 | _DELIMITED])
    while size >= 0x80:
        opening.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes(opening) + bytes([size])


def _field(number: int, content: bytes) -> bytes:
    return _opening(number, len(content)) + content


_SPAN = ScopeSpans.SPANS_FIELD_NUMBER
_TRACE_ID = _opening(Span.TRACE_ID_FIELD_NUMBER, 16)
_SPAN_ID = _opening(Span.SPAN_ID_FIELD_NUMBER, 8)
_PARENT_ID = _opening(Span.PARENT_SPAN_ID_FIELD_NUMBER, 8)


@lru_cache(maxsize=1024)
def _name_and_kind(name: str) -> bytes:
    return Span(name=name, kind=Span.SPAN_KIND_INTERNAL).SerializeToString()


def span(
    trace_id: bytes,
    span_id: bytes,
    parent_id: bytes,
    name: str,
    start_ns: int,
    end_ns: int,
    rest: bytes,
) -> bytes:
    """Return one span for `request`. A root's `parent_id` is empty. `rest` has the other fields."""
    ids = (_TRACE_ID, trace_id, _SPAN_ID, span_id, parent_id and _PARENT_ID, parent_id)
    content = b"".join(
        (*ids, _name_and_kind(name), _TIMES.pack(_START, start_ns, _END, end_ns), rest)
    )
    return _opening(_SPAN, len(content)) + content


def request(resource: Mapping[str, Any], spans: bytes) -> bytes:
    """Return an `ExportTraceServiceRequest` with these spans."""
    group = ResourceSpans()
    attributes.fill(group.resource.attributes, resource)
    scope = _field(ResourceSpans.SCOPE_SPANS_FIELD_NUMBER, _SCOPE + spans)
    return _field(_RESOURCE_SPANS, group.SerializeToString() + scope)


def span_attributes(values: Mapping[str, Any]) -> bytes:
    """Return a span's attributes. Whole numbers, such as a batch's size, tend to repeat."""
    fields = b""
    for key, value in values.items():
        fields += repeated_attribute(key, value) if type(value) is int else _attribute(key, value)
    return fields


def _attribute(key: str, value: Any) -> bytes:
    holder = Span()
    attributes.fill(holder.attributes, {key: value})
    return holder.SerializeToString()


repeated_attribute = lru_cache(maxsize=1024, typed=True)(_attribute)
"""Returns one attribute of a span, from a cache."""
