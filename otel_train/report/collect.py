"""Copy what the report needs out of OTLP requests, into compact columns for each rank.

A run has millions of spans, and every access to a protobuf field costs. So phases give up only
their name, ids and times, and iterations only the few attributes that the diagnosis uses.
"""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans, Span, Status

from otel_train import schema
from otel_train.diagnose.hangs import UNKNOWN, Alarm

KNOWN_NAMES = (
    schema.ITERATION,
    schema.TRAINING_LOOP,
    schema.VALIDATION_LOOP,
    schema.DATALOADING,
    schema.FORWARD,
    schema.BACKWARD,
    schema.GRADIENT_SYNC,
    schema.OPTIMIZER_STEP,
    schema.COLLECTIVE,
    schema.COMPILE,
    schema.GC,
    schema.CHECKPOINT_SAVE,
    schema.CHECKPOINT_WRITE,
    schema.CHECKPOINT_LOAD,
    schema.HANG,
    schema.FAILURE,
    "span",
)
CODES = {name: code for code, name in enumerate(KNOWN_NAMES)}
MOST_NAMES = 256
"""A name is kept as one byte. Later ones are all called "span"."""
MOST_RANKS = 1 << 20

_ID_BYTES = 8
_READINGS = (schema.STEP, schema.TOKENS, schema.GPU_TEMPERATURE)
_NOTHING = AnyValue()


class Names(dict[str, int]):
    """Gives each span name a code."""

    def __missing__(self, name: str) -> int:
        if len(self) >= MOST_NAMES:
            return CODES["span"]
        self[name] = len(self)
        return self[name]


@dataclass(frozen=True, kw_only=True, slots=True)
class RankFailure:
    rank: int
    step: int | None
    message: str


@dataclass(kw_only=True, slots=True)
class RankSpans:
    """One rank's spans of one launch, in the order read. An `index` is a place in that order."""

    rank: int
    resource: dict[str, Any] = field(default_factory=dict)
    codes: bytearray = field(default_factory=bytearray)
    ids: bytearray = field(default_factory=bytearray)
    parent_ids: bytearray = field(default_factory=bytearray)
    starts_ns: "array[int]" = field(default_factory=lambda: array("Q"))
    ends_ns: "array[int]" = field(default_factory=lambda: array("Q"))
    iterations: "array[int]" = field(default_factory=lambda: array("q"))
    """The index of each training iteration that ran to its end."""
    readings: "dict[str, array[float]]" = field(
        default_factory=lambda: {key: array("d") for key in _READINGS}
    )
    """Some of those iterations' attributes, with NaN for none."""
    throttled: dict[str, list[int]] = field(default_factory=dict)
    waits_s: dict[int, float] = field(default_factory=dict)
    continued: list[int] = field(default_factory=list)
    """Validation loops whose time an earlier one covers."""
    alarms: dict[bytes, Alarm] = field(default_factory=dict)
    failure: RankFailure | None = None
    loop_end_s: float = 0.0

    def setting(self, key: str, default: int) -> int:
        value = whole_number(self.resource.get(key))
        return default if value is None else value


@dataclass(slots=True)
class Collected:
    """The spans of every run in the input, by run id, launch id and rank."""

    runs: dict[str, dict[str, dict[int, RankSpans]]] = field(default_factory=dict)
    names: Names = field(default_factory=lambda: Names(CODES))
    spans: int = 0
    foreign: int = 0
    _resources: dict[bytes, dict[str, Any]] = field(default_factory=dict)

    def add(self, request: ExportTraceServiceRequest) -> None:
        for resource_spans in request.resource_spans:
            # Every request repeats its resource, and comparing bytes is cheaper than decoding.
            key = resource_spans.resource.SerializeToString()
            if key not in self._resources:
                self._resources[key] = _attributes(resource_spans.resource.attributes)
            for scope_spans in resource_spans.scope_spans:
                count = len(scope_spans.spans)
                self.spans += count
                ours = count and scope_spans.scope.name == schema.SCOPE
                target = self._rank_spans(self._resources[key]) if ours else None
                if target is None:
                    self.foreign += count
                else:
                    _append(target, scope_spans, self.names)

    def _rank_spans(self, resource: dict[str, Any]) -> RankSpans | None:
        rank = whole_number(resource.get(schema.RANK))
        if rank is None or not 0 <= rank < MOST_RANKS:
            return None
        launches = self.runs.setdefault(str(resource.get(schema.RUN_ID, UNKNOWN)), {})
        ranks = launches.setdefault(str(resource.get(schema.LAUNCH_ID, UNKNOWN)), {})
        if rank not in ranks:
            ranks[rank] = RankSpans(rank=rank)
        ranks[rank].resource = resource
        return ranks[rank]


def whole_number(value: object) -> int | None:
    """Return an attribute as an integer, also if some exporter made it a float or a string."""
    if isinstance(value, int):
        return value
    try:
        number = float(value) if isinstance(value, float | str) else math.nan
    except ValueError:
        return None
    return int(number) if abs(number) < 2**53 else None


def _append(target: RankSpans, scope_spans: ScopeSpans, names: Names) -> None:
    spans = scope_spans.spans[:]
    first = len(target.codes)
    codes = bytes([names[span.name] for span in spans])
    target.codes += codes
    target.ids += _packed([span.span_id for span in spans])
    target.parent_ids += _packed([span.parent_span_id for span in spans])
    target.starts_ns.fromlist([span.start_time_unix_nano for span in spans])
    target.ends_ns.fromlist([span.end_time_unix_nano for span in spans])

    # Searching these bytes for a key spares a Python loop over attributes that no span has.
    encoded = scope_spans.SerializeToString()
    iterations = {first + at: spans[at] for at in _places(codes, schema.ITERATION)}
    _add_iterations(target, iterations, encoded)
    for name in (schema.TRAINING_LOOP, schema.VALIDATION_LOOP, schema.HANG, schema.FAILURE):
        for at in _places(codes, name):
            _add_rare(target, first + at, spans[at])
    if schema.WAIT.encode() in encoded:
        for index, span in enumerate(spans, first):
            if schema.WAIT.encode() in span.SerializeToString():
                target.waits_s[index] = _number(_lookup([span.attributes], schema.WAIT)[0])


def _places(codes: bytes, name: str) -> list[int]:
    if CODES[name] not in codes:
        return []
    places: list[int] = np.flatnonzero(np.frombuffer(codes, np.uint8) == CODES[name]).tolist()
    return places


def _packed(ids: Sequence[bytes]) -> bytes:
    packed = b"".join(ids)
    if len(packed) == _ID_BYTES * len(ids):
        return packed
    return b"".join([id_ if len(id_) == _ID_BYTES else bytes(_ID_BYTES) for id_ in ids])


def _lookup(attribute_lists: Iterable[Sequence[KeyValue]], key: str) -> list[AnyValue]:
    """Return each list's value for the key, trying first where the previous list had it."""
    values, place = [], 0
    for attributes in attribute_lists:
        try:
            if (attribute := attributes[place]).key == key:
                values.append(attribute.value)
                continue
        except IndexError:
            pass
        keys = [attribute.key for attribute in attributes[:]]
        place = keys.index(key) if key in keys else place
        values.append(attributes[place].value if key in keys else _NOTHING)
    return values


def _add_iterations(target: RankSpans, spans: dict[int, Span], encoded: bytes) -> None:
    attributes = {index: span.attributes for index, span in spans.items()}

    def lookup(key: str, sign: str = "") -> list[AnyValue]:
        return _lookup(attributes.values(), key) if (sign or key).encode() in encoded else []

    def values(key: str, sign: str = "") -> list[tuple[int, AnyValue]]:
        return list(zip(attributes, lookup(key, sign), strict=False))

    for index, value in values(schema.INTERRUPTED):
        if value.bool_value:
            del attributes[index]
    for index in [index for index in attributes if spans[index].HasField("status")]:
        if spans[index].status.code == Status.STATUS_CODE_ERROR:
            _add_failure(target, spans[index])
            del attributes[index]
    for index, value in values(schema.MODE, sign=schema.VALIDATION):
        if value.string_value == schema.VALIDATION:
            del attributes[index]

    target.iterations.fromlist(list(attributes))
    for key, column in target.readings.items():
        numbers = [v.int_value or v.double_value or _number(v) for v in lookup(key)]
        column.fromlist(numbers or [math.nan] * len(attributes))
    for index, value in values(schema.GPU_THROTTLED):
        for reason in filter(None, value.string_value.split(",")):
            target.throttled.setdefault(reason.strip(), []).append(index)


def _add_rare(target: RankSpans, index: int, span: Span) -> None:
    attributes = _attributes(span.attributes)
    if span.name == schema.FAILURE:
        _add_failure(target, span)
    elif span.name == schema.HANG:
        target.alarms[span.span_id] = Alarm(
            rank=target.rank,
            since_s=span.start_time_unix_nano / 1e9,
            noticed_s=span.end_time_unix_nano / 1e9,
            step=whole_number(attributes.get(schema.STEP)),
            phase=str(attributes.get(schema.HANG_PHASE, UNKNOWN)),
            collectives=whole_number(attributes.get(schema.HANG_COLLECTIVES)),
            stack=str(attributes.get(schema.HANG_STACK, "")),
        )
    elif span.name == schema.TRAINING_LOOP:
        if span.status.code == Status.STATUS_CODE_ERROR:
            _add_failure(target, span)
        elif not attributes.get(schema.INTERRUPTED):
            target.loop_end_s = max(target.loop_end_s, span.end_time_unix_nano / 1e9)
    elif attributes.get(schema.CONTINUED):
        target.continued.append(index)


def _add_failure(target: RankSpans, span: Span) -> None:
    if target.failure is None:
        step = whole_number(_attributes(span.attributes).get(schema.STEP))
        target.failure = RankFailure(rank=target.rank, step=step, message=span.status.message)


def _attributes(attributes: Iterable[KeyValue]) -> dict[str, Any]:
    return {attribute.key: _value(attribute.value) for attribute in attributes}


def _value(value: AnyValue) -> object:
    kind = value.WhichOneof("value")
    plain = kind in ("string_value", "int_value", "double_value", "bool_value")
    return getattr(value, str(kind)) if plain else None


def _number(value: AnyValue) -> float:
    try:
        return float(str(_value(value)))
    except ValueError:
        return math.nan
