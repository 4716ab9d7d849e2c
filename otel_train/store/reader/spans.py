"""Turns one rank's spans back into records, for input without a table and for the page's steps."""

import math
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from otel_train.base import schema
from otel_train.base.phases import MAY_HIDE_WAITS
from otel_train.diagnose.table.accounting import ATTRIBUTES, Accounting
from otel_train.diagnose.table.rows import PackedRows, RowPacker
from otel_train.diagnose.table.timings import SPAN_READINGS
from otel_train.record.records import Failure, Iteration, Record, Validation, ValidationPart
from otel_train.store.otlp.attributes import as_dict

_UNFINISHED = Failure(message="unfinished")
_FRAMES = (schema.ITERATION, schema.VALIDATION_LOOP)
_WAIT, _BETWEEN_CALLS = schema.WAIT.encode(), schema.BETWEEN_CALLS.encode()
_DEEPEST = 200
_ROWS_AT_ONCE = 1000


class RankSpans:
    """One rank's spans, in any order. A run has millions, so most keep only ids, times and name."""

    def __init__(self) -> None:
        self.repeated = self.invalid = self.orphans = 0
        """What `records` has left out. Orphans are phases whose iteration is not in the input."""
        self._numbers = array("Q")
        """For each span: id, parent's id, start, end, and its name's place in `_names`."""
        self._names = {schema.ITERATION: 0, schema.TRAINING_LOOP: 1}
        self._details: dict[int, tuple[Any, ...]] = {}

    def add(self, spans: Iterable[Span]) -> None:
        numbers, names, as_int = self._numbers, self._names, int.from_bytes
        for span in spans:
            name = span.name
            # Most spans have no attribute that we need, and reading one costs more than this.
            if (
                name in _FRAMES
                or _WAIT in (data := span.SerializeToString())
                or _BETWEEN_CALLS in data
            ):
                self._details[len(numbers) // 5] = _details(span)
            ids = as_int(span.span_id[:8], "big"), as_int(span.parent_span_id[:8], "big")
            times = span.start_time_unix_nano, span.end_time_unix_nano
            numbers.extend((*ids, *times, names.setdefault(name, len(names))))

    def last_windows(self) -> list[int]:
        """Return the ids of the `training_loop` spans that no iteration follows at once."""
        ids, _, starts, ends, names = self._table()
        windows: list[int] = ids[(names == 1) & ~np.isin(ends, starts[names == 0])].tolist()
        return windows

    def rows(self, process_start_ns: int, last_windows: set[int]) -> Iterator[PackedRows]:
        """Yield what the rank would have written of the table. Only one rank of a trace has its
        root, so `last_windows` must be those of all ranks."""
        _, _, starts, ends, _ = self._table()
        if not (valid := _valid(starts, ends)).any():
            self.invalid = len(valid)
            return
        first_ns = int(starts[valid].min())
        start_ns = process_start_ns if 0 < process_start_ns <= first_ns else first_ns
        accounting, packer, window = Accounting(start_ns, complete=False), RowPacker(start_ns), 0
        for record, parent_id in self.records():
            if not isinstance(record, Iteration) or record.validation is not None:
                accounting.add(record)
                continue
            if parent_id != window and window in last_windows:
                accounting.end_loop()
            window, (_, row) = parent_id, accounting.close(record)
            packer.rows += [row] if row else []
            if len(packer.rows) >= _ROWS_AT_ONCE:
                yield accounting.pack(packer)
        yield accounting.pack(packer)

    def records(self) -> Iterator[tuple[Record, int]]:
        """Yield each span once, with its parent's id, in the order in which they ended."""
        ids, parent_ids, starts, ends, codes = self._table()
        distinct, firsts = np.unique(ids, return_index=True)
        valid = _valid(starts, ends)
        kept = firsts[valid[firsts]]
        self.repeated, self.invalid = len(ids) - len(firsts), len(firsts) - len(kept)
        self.orphans = 0
        places = np.minimum(np.searchsorted(distinct, parent_ids), len(distinct) - 1)
        found = (distinct[places] == parent_ids) & (parent_ids != 0) & valid[firsts[places]]
        parents = array("q", np.where(found, firsts[places], -1).tobytes())
        names, numbers = list(self._names), self._numbers
        unended: dict[int, Record] = {}

        def build(index: int, depth: int) -> Record:
            # The limit also cuts spans loose that are their own ancestors.
            at = parents[index] if depth < _DEEPEST else -1
            parent = None if at < 0 else unended.get(at) or build(at, depth + 1)
            own, _, start_ns, end_ns, code = numbers[5 * index : 5 * index + 5]
            details = self._details.get(index)
            record = Record() if details is None else _frame(names[code], parent, *details[2:])
            record.name, record.id, record.parent = names[code], own, parent
            record.start_ns, record.end_ns = start_ns, end_ns
            unended[index] = record
            return record

        for index in array("q", kept[np.lexsort((codes[kept] == 0, ends[kept]))].tobytes()):
            record = unended.get(index) or build(index, 0)
            del unended[index]
            self.orphans += record.parent is None and record.name in MAY_HIDE_WAITS
            if (details := self._details.get(index)) is not None:
                self.invalid += type(record) is Iteration and record.step < 0
                if details[0] > 0:
                    yield _part(record, schema.COLLECTIVE, details[0]), record.id
                if details[1] > 0:
                    record.gaps = (_part(record, schema.OTHER, details[1]),)
            yield record, numbers[5 * index + 1]

    def _table(self) -> Any:
        return np.frombuffer(self._numbers, np.uint64).reshape(-1, 5).T


def number(value: object) -> float:
    """Return an attribute as a number, also if some exporter made it a string; else NaN."""
    try:
        return float(value) if isinstance(value, int | float | str) else math.nan
    except ValueError:
        return math.nan


def whole_number(value: object) -> int | None:
    if isinstance(value, int):
        return value
    return int(number(value)) if abs(number(value)) < 2**53 else None


def _valid(starts: Any, ends: Any) -> Any:
    return (starts > 0) & (starts <= ends) & (ends < 2**63)


def _details(span: Span) -> tuple[Any, ...]:
    values = as_dict(span.attributes)
    cut_short = bool(values.get(schema.INTERRUPTED) or values.get(schema.UNTIMED))
    return (
        number(values.get(schema.WAIT, 0)),
        number(values.get(schema.BETWEEN_CALLS, 0)),
        whole_number(values.get(schema.STEP)),
        values.get(schema.MODE) == schema.VALIDATION or bool(values.get(schema.CONTINUED)),
        cut_short or span.status.code == Status.STATUS_CODE_ERROR,
        *map(values.get, ATTRIBUTES),
    )


def _frame(
    name: str, parent: Record | None, step: int | None, validates: bool, cut: bool, *read: Any
) -> Record:
    if name != schema.ITERATION:
        return ValidationPart() if validates and name == schema.VALIDATION_LOOP else Record()
    iteration = Iteration()
    if validates or (parent is not None and parent.name == schema.VALIDATION_LOOP):
        iteration.validation = Validation()
        return iteration
    iteration.step = step if step is not None and 0 <= step < 2**53 else -1
    iteration.failure = _UNFINISHED if cut or iteration.step < 0 else None
    pairs = zip(ATTRIBUTES, read, strict=True)
    iteration.attributes = {key: number(v) if key in SPAN_READINGS else v for key, v in pairs}
    return iteration


def _part(record: Record, name: str, seconds: float) -> Record:
    """Return a child of `record` for time that is stored as a total, as many collectives are."""
    part = Record()
    part.name, part.parent, part.start_ns = name, record, record.start_ns
    part.end_ns = record.start_ns + round(min(seconds * 1e9, record.end_ns - record.start_ns))
    return part
