"""Reads what the page needs of a run's spans: the bars of some steps, losses and pauses."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_train.base import schema
from otel_train.base.phases import PAUSES
from otel_train.diagnose.table.code import MOST_RANKS
from otel_train.record.records import Iteration
from otel_train.store.otlp.attributes import as_dict
from otel_train.store.reader.collect import Sorter
from otel_train.store.reader.run import Run
from otel_train.store.reader.spans import RankSpans, number, whole_number

MOST_LOSSES = 4000
"""Of one rank in one launch, roughly."""
_NOT_DRAWN = (schema.TRAINING_LOOP, schema.CHECKPOINT_WRITE)

Bar = tuple[str, float, float]
"""A span's name, its start within its iteration, and its length, in seconds."""
RankStep = tuple[str, int, int]
"""The launch id, the rank and the step."""


@dataclass(slots=True)
class PageSpans:
    bars: dict[RankStep, list[Bar]] = field(default_factory=lambda: defaultdict(list))
    unfinished: dict[RankStep, list[Bar]] = field(default_factory=dict)
    """What there is of a step whose iteration failed or never ended."""
    losses: dict[str, list[tuple[int, float]]] = field(default_factory=lambda: defaultdict(list))
    """Steps and their finite losses, of a few ranks, by launch id."""
    validation_losses: dict[str, list[tuple[int, float]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """The same for validation loops, each with the step that follows it."""
    pauses: dict[str, dict[tuple[str, int], float]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    """The seconds of those ranks' pauses, by launch id, and by name and the step that follows."""


def read_spans(run: Run, wanted: dict[str, set[int]], named: dict[str, set[int]]) -> PageSpans:
    """Read the `wanted` steps, by launch id. Unfinished ones are kept only if they are `named`."""
    found, sorter, has_table = PageSpans(), Sorter(), set()
    kept: dict[tuple[str, int], RankSpans] = defaultdict(RankSpans)
    loose: dict[RankStep, dict[bytes, tuple[str, int, int]]] = defaultdict(dict)
    loss_strides = _loss_strides(run)
    next_steps: dict[tuple[str, int], int | None] = {}
    for request in run.read_again():
        for (run_id, launch_id, rank), _, scope in sorter.ours(request):
            if run_id != run.id:
                continue
            if scope.scope.name == schema.STEPS_SCOPE:
                has_table.add(launch_id)
                continue
            if stride := loss_strides.get((launch_id, rank)):
                found.losses[launch_id] += _losses(scope.spans, stride)
            # Often only rank 0 saves and validates.
            if stride or rank == 0:
                step = next_steps.get((launch_id, rank))
                next_steps[launch_id, rank] = _add_pauses(found, launch_id, scope.spans, step)
            steps, its_named = wanted.get(launch_id), named.get(launch_id, ())
            if not steps or (launch_id in has_table and not _may_hold(scope.spans, steps)):
                continue
            chosen = [(s, n) for s in scope.spans if (n := _step(s)) is None or n in steps]
            kept[launch_id, rank].add(span for span, _ in chosen)
            for span, step in chosen:
                if step is not None and step in its_named and span.name not in _NOT_DRAWN:
                    times = span.start_time_unix_nano, span.end_time_unix_nano
                    loose[launch_id, rank, step][span.span_id] = (span.name, *times)

    for (launch_id, rank), spans in kept.items():
        for step, bar in _bars(spans):
            found.bars[launch_id, rank, step].append(bar)
    for key in loose.keys() - found.bars.keys():
        valid = [(name, start, end) for name, start, end in loose[key].values() if 0 < start < end]
        first = min((start for _, start, _ in valid), default=0)
        found.unfinished[key] = [(n, (a - first) / 1e9, (b - a) / 1e9) for n, a, b in valid]
    return found


def read_step_lengths(run: Run, launch_id: str, steps: set[int]) -> dict[int, float]:
    """Return the seconds from the end of the step before to the end of each, on one rank."""
    ends_ns: dict[int, int] = {}
    sorter, chosen, last = Sorter(), None, max(steps)
    for request in run.read_again():
        for key, _, scope in sorter.ours(request):
            if key[:2] != (run.id, launch_id) or key != (chosen := chosen or key):
                continue
            for span in scope.spans:
                step = _step(span) if span.name == schema.ITERATION else None
                # A validation batch has the number of the next step, which ends later.
                if step is not None and (step in steps or step + 1 in steps or step > last):
                    ends_ns[step] = span.end_time_unix_nano
        if max(ends_ns, default=last) > last:
            break
    return {n: (ends_ns[n] - ends_ns[n - 1]) / 1e9 for n in steps if {n - 1, n} <= ends_ns.keys()}


def _add_pauses(
    found: PageSpans, launch_id: str, spans: Sequence[Span], next_step: int | None
) -> int | None:
    """Note the pauses among one rank's spans, and return the step that follows the spans."""
    latest = None
    for span in [*(s for s in spans if s.name == schema.ITERATION or s.name in PAUSES), None]:
        if span is not None and span.name == schema.ITERATION:
            latest = span
            continue
        if latest is not None and (step := _step(latest)) is not None:
            trains = as_dict(latest.attributes).get(schema.MODE) != schema.VALIDATION
            next_step, latest = step + trains, None
        values = {} if span is None else as_dict(span.attributes)
        step = whole_number(values.get(schema.STEP, next_step))
        if span is None or step is None or values.get(schema.CONTINUED):
            continue
        length_s = max(0, span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
        pauses = found.pauses[launch_id]
        pauses[span.name, step] = max(length_s, pauses.get((span.name, step), 0.0))
        loss = number(values.get(schema.LOSS))
        if span.name == schema.VALIDATION_LOOP and math.isfinite(loss):
            found.validation_losses[launch_id].append((step, loss))
    return next_step


def _bars(spans: RankSpans) -> list[tuple[int, Bar]]:
    bars = []
    for record, _ in spans.records():
        outer, hidden = record, record.name == schema.CHECKPOINT_WRITE
        while type(outer) is not Iteration and outer.parent is not None:
            outer = outer.parent
            hidden |= outer.name in PAUSES
        if type(outer) is Iteration and not (hidden or outer.validation or outer.failure):
            start_s = max(0, record.start_ns - outer.start_ns) / 1e9
            length_s = (record.end_ns - record.start_ns) / 1e9
            bars.append((outer.step, (record.name, start_s, length_s)))
    return bars


def _loss_strides(run: Run) -> dict[tuple[str, int], int]:
    """Return every how many iterations to read the loss, for a few ranks of each launch."""
    strides = {}
    for launch in run.launches:
        ranks = launch.table.ranks.numbers.tolist()
        # From the end, as in a pipeline only the last stage has a loss.
        for rank in ranks[:: -math.ceil(len(ranks) / MOST_RANKS)]:
            strides[launch.id, rank] = math.ceil(launch.table.steps / MOST_LOSSES)
    return strides


def _losses(spans: Sequence[Span], stride: int) -> list[tuple[int, float]]:
    losses = []
    for span in [span for span in spans if span.name == schema.ITERATION][::stride]:
        values = as_dict(span.attributes)
        step, loss = whole_number(values.get(schema.STEP)), number(values.get(schema.LOSS))
        trains = values.get(schema.MODE) != schema.VALIDATION
        if trains and step is not None and math.isfinite(loss):
            losses.append((step, loss))
    return losses


def _may_hold(spans: Sequence[Span], steps: set[int]) -> bool:
    """Say whether these spans may be of any of the steps. A rank writes its spans in order."""
    first, last = _step(spans[0]), _step(spans[-1])
    return first is None or last is None or last < first or any(first <= s <= last for s in steps)


def _step(span: Span) -> int | None:
    for attribute in span.attributes:
        if attribute.key == schema.STEP:
            value = attribute.value
            return value.int_value if value.HasField("int_value") else None
    return None
