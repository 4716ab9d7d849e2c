"""A run in Chrome's trace format, which Perfetto opens: a process for each rank, and counters."""

import bisect
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from otel_train.base import schema
from otel_train.base.phases import PHASES
from otel_train.diagnose.table import rows
from otel_train.diagnose.table.notes import Notes
from otel_train.diagnose.table.table import StepTable
from otel_train.diagnose.table.timings import GPU_MEMORY
from otel_train.store.journal.segments import Unreadable
from otel_train.store.otlp import steps as table_spans
from otel_train.store.otlp.attributes import as_dict
from otel_train.store.reader.collect import Sorter
from otel_train.store.reader.run import Run
from otel_train.store.reader.spans import number, whole_number
from otel_train.views.figures.overview import rank_throughputs

MOST_STEPS = 500_000
"""Of all ranks together. That is about 500 MB, and a browser opens little more."""

Event = dict[str, Any]

_LOOP, _AROUND, _STEPS, _BACKGROUND = 1, 2, 3, 4
_TRACKS = {_LOOP: "loop", _AROUND: "around the steps", _STEPS: "steps", _BACKGROUND: "background"}
"""The spans of a track must nest, so those that can overlap a step's edge have their own."""
_ON_STEPS = frozenset({*PHASES, schema.ITERATION, schema.OPTIMIZER_INIT})
_APART = {
    schema.TRAINING_LOOP: _LOOP,
    schema.CHECKPOINT_WRITE: _BACKGROUND,
    schema.HANG: _BACKGROUND,
}
_OF_A_STEP = {schema.LOSS: "loss", schema.GPU_UTILIZATION: "GPU utilization"}
_RATES = {schema.SAMPLES: "samples/s", schema.TOKENS: "tokens/s"}
_MEMORIES = {schema.HOST_MEMORY: "host memory (MB)", GPU_MEMORY: "GPU memory (MB)"}


class _Rates:
    """Each rank's throughput in the steps after the warm-up, by the report's formula."""

    def __init__(self, table: StepTable) -> None:
        timings = table.whole()
        self._places = {rank: at for at, rank in enumerate(timings.ranks.numbers.tolist())}
        self._rates = {label: rank_throughputs(timings, name) for name, label in _RATES.items()}
        self._in_order = np.argsort(timings.first_steps, kind="stable")
        self._first_steps = timings.first_steps[self._in_order].tolist()

    def at(self, rank: int, step: int) -> dict[str, float]:
        before = bisect.bisect_right(self._first_steps, step)
        if not before or rank not in self._places:
            return {}
        cell = self._places[rank], self._in_order[before - 1]
        return {label: float(rates[cell]) for label, rates in self._rates.items()}


class Timeline:
    def __init__(self, run: Run, steps: range | None) -> None:
        """Raises Unreadable if those steps are none of the run's, or too many."""
        self.spans = 0
        self._run, self._steps = run, steps
        self._start_ns = round(min(each.time.start_s for each in run.launches) * 1e9)
        self._named: set[tuple[int, int]] = set()
        self._logs_loss: set[int] = set()
        self._seen: set[tuple[bytes, bytes]] = set()
        self._rates = {each.id: _Rates(each.table) for each in run.launches}
        self._check_size()

    def events(self) -> Iterator[Event]:
        sorter = Sorter()
        for request in self._run.read_again():
            for (run_id, launch_id, rank), resource, scope in sorter.ours(request):
                host = str(resource.get(schema.HOST_NAME, ""))
                zero_ns = self._start_ns + round(self._run.offsets_s.get(host, 0) * 1e9)
                of_table = scope.scope.name == schema.STEPS_SCOPE
                convert = self._readings if of_table else partial(self._span, launch_id)
                for span in scope.spans if run_id == self._run.id else ():
                    for event in convert(span, rank, zero_ns):
                        yield from self._names(rank, host, event.get("tid", _STEPS))
                        # Perfetto takes process 0 for the kernel's idle task.
                        yield event | {"pid": rank + 1}

    def _check_size(self) -> None:
        wanted, count, last = self._steps or range(2**62), 0, 0
        for table in (each.table for each in self._run.launches if each.table.steps):
            firsts, lasts = table.first_steps[table.recorded], table.last_steps[table.recorded]
            spanned = np.minimum(lasts + 1, wanted.stop) - np.maximum(firsts, wanted.start)
            count += int(np.minimum(spanned.clip(0), table.steps_by_rank[table.recorded]).sum())
            last = max(last, int(lasts.max()))
        if self._steps is not None and not count:
            raise Unreadable(f"The run has none of those steps. Its last is step {last:,}.")
        if count > MOST_STEPS:
            raise Unreadable(
                f"The ranks have {count:,} steps together, and a timeline takes {MOST_STEPS:,}. "
                "Choose some with --steps A:B."
            )

    def _span(self, launch_id: str, span: Span, rank: int, zero_ns: int) -> Iterator[Event]:
        values = as_dict(span.attributes)
        step, length_ns = whole_number(values.get(schema.STEP)), _length_ns(span)
        key = span.trace_id, span.span_id
        if not self._wants(step) or length_ns is None or key in self._seen:
            return
        self._seen.add(key)
        self.spans += 1
        track = _STEPS if span.name in _ON_STEPS or step is not None else _AROUND
        at = {"ts": (span.start_time_unix_nano - zero_ns) / 1e3}
        values |= {"error": span.status.message} if span.status.message else {}
        yield at | {
            "ph": "X",
            "name": span.name,
            "tid": _APART.get(span.name, track),
            "dur": length_ns / 1e3,
            "args": {k: v if isinstance(v, int | float) else str(v) for k, v in values.items()},
        }
        if span.name == schema.ITERATION and values.get(schema.MODE) != schema.VALIDATION:
            counts = {label: number(values.get(key)) for key, label in _OF_A_STEP.items()}
            counts["step time (ms)"] = length_ns / 1e6
            if launch_id in self._rates and step is not None:
                counts |= self._rates[launch_id].at(rank, step)
            self._logs_loss |= {rank} if schema.LOSS in values else set()
            yield from _counters(counts, at)

    def _readings(self, span: Span, rank: int, zero_ns: int) -> Iterator[Event]:
        """Yield the counters that only the table has: memory, and a loss that was not logged."""
        if (packed := table_spans.decode(span)) is None:
            return
        table = rows.unpack(packed.columns, packed.data, list(_MEMORIES))[:, :-1]
        table = table[:, [self._wants(int(step)) for step in table[1]]]
        if table.size:
            most = np.fmax.reduce(table[2:], axis=1) / 1e6
            counts = dict(zip(_MEMORIES.values(), most.tolist(), strict=True))
            notes = Notes.loads(packed.notes)
            if notes and notes.losses and rank not in self._logs_loss:
                counts["loss"] = notes.losses[-1]
            if self._wants(int(rows.unpack(packed.columns, packed.data, [])[1].max())):
                yield from _counters(counts, {"ts": (packed.end_ns - zero_ns) / 1e3})

    def _wants(self, step: int | None) -> bool:
        return self._steps is None or (step is not None and step in self._steps)

    def _names(self, rank: int, host: str, track: int) -> Iterator[Event]:
        about = {"ph": "M", "pid": rank + 1, "tid": track}
        if (rank, 0) not in self._named:
            yield about | {"name": "process_name", "args": {"name": f"rank {rank} on {host}"}}
            yield about | {"name": "process_sort_index", "args": {"sort_index": rank}}
        if (rank, track) not in self._named:
            yield about | {"name": "thread_name", "args": {"name": _TRACKS[track]}}
            self._named |= {(rank, 0), (rank, track)}


def _length_ns(span: Span) -> int | None:
    start_ns, end_ns = span.start_time_unix_nano, span.end_time_unix_nano
    return end_ns - start_ns if 0 < start_ns <= end_ns else None


def _counters(counts: dict[str, float], at: Event) -> Iterator[Event]:
    for name, value in counts.items():
        if math.isfinite(value):
            yield at | {"ph": "C", "name": name, "args": {"": value}}
