"""The spans that we serialize from pieces are those that protobuf would have serialized."""

from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_train.base import schema
from otel_train.export.otlp import wire
from otel_train.store.otlp import attributes

SPAN_IDS = st.binary(min_size=8, max_size=8)
TIMES = st.integers(0, 2**64 - 1)
# The long texts make a span's size take one, two or three bytes.
LONG_TEXTS = st.integers(0, 4000).map("x".__mul__)
VALUES = st.one_of(
    st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats(), st.text(), LONG_TEXTS
)
ATTRIBUTES = st.dictionaries(st.text(min_size=1), VALUES, max_size=20)
SPANS = st.tuples(
    st.binary(min_size=16, max_size=16),
    SPAN_IDS,
    SPAN_IDS | st.just(b""),
    st.text(min_size=1),
    TIMES,
    TIMES,
    ATTRIBUTES,
)


@given(ATTRIBUTES, st.lists(SPANS, max_size=5))
def test_a_request_is_the_one_that_protobuf_makes(resource, spans):
    expected = ExportTraceServiceRequest()
    group = expected.resource_spans.add()
    attributes.fill(group.resource.attributes, resource)
    scope = group.scope_spans.add(scope={"name": schema.SCOPE})
    for trace_id, span_id, parent_id, name, start_ns, end_ns, values in spans:
        span = scope.spans.add(
            trace_id=trace_id,
            span_id=span_id,
            parent_span_id=parent_id,
            name=name,
            kind=Span.SPAN_KIND_INTERNAL,
            start_time_unix_nano=start_ns,
            end_time_unix_nano=end_ns,
        )
        attributes.fill(span.attributes, values)

    pieces = (wire.span(*fields, wire.span_attributes(values)) for *fields, values in spans)
    ours = ExportTraceServiceRequest.FromString(wire.request(resource, b"".join(pieces)))
    assert ours.SerializeToString() == expected.SerializeToString()
