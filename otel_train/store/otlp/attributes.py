"""Plain values to OTLP attributes, and back."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from otel_train.base.text import storable
from otel_train.record.values import arrived

_MAX_KEY = 256
_INT64 = 1 << 63


def fill(attributes: Any, values: Mapping[str, Any]) -> None:
    """Add `values` to a message's attributes. Unknown ones, which are None, are left out."""
    for key, given in values.items():
        if (value := arrived(given)) is not None:
            _set(attributes.add(key=storable(key, _MAX_KEY)).value, value)


def as_dict(attributes: Iterable[KeyValue]) -> dict[str, Any]:
    return {attribute.key: _get(attribute.value) for attribute in attributes}


def make_safe(attributes: Iterable[KeyValue], max_text: int) -> None:
    """Apply our limits to attributes that the SDK has encoded."""
    for attribute in attributes:
        _make_safe(attribute.value, max_text)


def _make_safe(target: AnyValue, max_text: int) -> None:
    kind = target.WhichOneof("value")
    if kind == "string_value":
        target.string_value = storable(target.string_value, max_text)
    elif kind == "double_value":
        _set(target, target.double_value)
    elif kind == "array_value":
        for item in target.array_value.values:
            _make_safe(item, max_text)
    elif kind == "kvlist_value":
        make_safe(target.kvlist_value.values, max_text)


def _set(target: AnyValue, value: Any) -> None:
    if isinstance(value, float):
        if math.isfinite(value):
            target.double_value = value
        else:
            # One NaN breaks Jaeger's search for the whole service.
            target.string_value = str(value)
    elif isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, int):
        if -_INT64 <= value < _INT64:
            target.int_value = value
        else:
            target.string_value = str(value) if value.bit_length() < 4096 else "overflow"
    elif isinstance(value, list | tuple):
        target.array_value.SetInParent()
        for item in value:
            _set(target.array_value.values.add(), item)
    else:
        target.string_value = storable(str(value))


def _get(value: AnyValue) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return tuple(_get(item) for item in value.array_value.values)
    if kind == "kvlist_value":
        return as_dict(value.kvlist_value.values)
    return getattr(value, kind) if kind else None
