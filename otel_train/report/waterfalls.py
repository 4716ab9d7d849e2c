"""The bars of the steps that the page draws. Only for these does the report read the spans."""

from collections import defaultdict
from collections.abc import Sequence

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_train import schema
from otel_train.record.records import Iteration
from otel_train.report.collect import Sorter
from otel_train.report.run import Run
from otel_train.report.spans import RankSpans

Bar = tuple[str, float, float]
"""A span's name, its start within its iteration, and its length, in seconds."""


def read_bars(run: Run, wanted: dict[str, set[int]]) -> dict[tuple[str, int, int], list[Bar]]:
    """Return the bars of the `wanted` steps of each launch, by launch id, rank and step."""
    kept: dict[tuple[str, int], RankSpans] = defaultdict(RankSpans)
    sorter, has_table = Sorter(), set()
    for request in run.read_again():
        for (run_id, launch_id, rank), _, scope in sorter.ours(request):
            if run_id != run.id or launch_id not in wanted:
                continue
            if scope.scope.name == schema.STEPS_SCOPE:
                has_table.add(launch_id)
            elif launch_id not in has_table or _may_hold(scope.spans, wanted[launch_id]):
                steps = {None, *wanted[launch_id]}
                kept[launch_id, rank].add(span for span in scope.spans if _step(span) in steps)

    bars = defaultdict(list)
    for (launch_id, rank), spans in kept.items():
        for record, _ in spans.records():
            outer, hidden = record, record.name == schema.CHECKPOINT_WRITE
            while type(outer) is not Iteration and outer.parent is not None:
                outer = outer.parent
                hidden |= outer.name in schema.PAUSES
            if type(outer) is Iteration and not (hidden or outer.validation or outer.failure):
                start_s = max(0, record.start_ns - outer.start_ns) / 1e9
                length_s = (record.end_ns - record.start_ns) / 1e9
                bars[launch_id, rank, outer.step].append((record.name, start_s, length_s))
    return bars


def _may_hold(spans: Sequence[Span], steps: set[int]) -> bool:
    """A rank writes its spans in order, so the first and the last tell which steps lie between."""
    first, last = _step(spans[0]), _step(spans[-1])
    return first is None or last is None or last < first or any(first <= s <= last for s in steps)


def _step(span: Span) -> int | None:
    for attribute in span.attributes:
        if attribute.key == schema.STEP:
            value = attribute.value
            return value.int_value if value.HasField("int_value") else None
    return None
