"""Stores each rank's rows in a temporary file, and lines up the rows of all ranks by step."""

import bisect
import math
import struct
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from otel_train.base.phases import PAUSES, STEP_PHASES
from otel_train.diagnose.robust import Flags, Floats, Ints
from otel_train.diagnose.table import rows
from otel_train.diagnose.table.inspections import KeptInspections
from otel_train.diagnose.table.rows import PackedRows
from otel_train.diagnose.table.table import StepTable

Key = tuple[float, float]
"""A row's place among the steps: how often the steps have gone back, and the step."""
NO_KEY: Key = (-1.0, -1.0)

_TIMES = {*STEP_PHASES, *PAUSES, rows.STARTUP, rows.IDLE, rows.OUTSIDE, rows.COMPILE_OUTSIDE}
"""These columns add up to the time that a row covers."""
_IN_MEMORY_BYTES = 8 << 20
_FIRST, _STOP = attrgetter("first"), attrgetter("stop")


class Part(NamedTuple):
    """Consecutive rows of one rank, still packed."""

    place: int
    """The rank's place in the table of steps."""
    first_row: int
    columns: str
    data: bytes


class _Piece(NamedTuple):
    """The rows from number `first` to before `stop`. Row n is at `origin + n * row_bytes`."""

    first: int
    stop: int
    columns: str
    origin: int


class RowFile:
    """A temporary file that holds the rows of all ranks. While it is small, it stays in memory."""

    def __init__(self) -> None:
        self.size = 0
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._at_end = True

    def append(self, data: bytes) -> None:
        # A seek would empty the file's buffer, and so cost a system call for each small part.
        if not self._at_end:
            self._file.seek(self.size)
        self.size, self._at_end = self.size + self._file.write(data), True

    def read(self, offset: int, size: int) -> bytes:
        self._at_end = False
        self._file.seek(offset)
        return self._file.read(size)

    def close(self) -> None:
        self._file.close()


class StoredRows:
    """One rank's rows, which may come in any order, and more than once. All ranks share `file`."""

    def __init__(self, file: RowFile, first: PackedRows) -> None:
        self.start_ns = first.start_ns
        self.latest = first
        """The part that ends last. Its last row is the time since the rank's last step."""
        self.columns: set[str] = set()
        self.first_step: int | None = None
        self.first_step_end_s = 0.0
        self.filled_gaps = 0
        """How many parts have brought rows that were missing before the last row."""
        self.inspections = KeptInspections()
        self._file, self._last_row = file, b""
        self._pieces: list[_Piece] = []
        """In order, and without overlap."""
        self.add(first)

    @property
    def reached(self) -> Key:
        """The key of the last row."""
        return _key(self._last_row) if self._last_row else NO_KEY

    @property
    def lost(self) -> int:
        """The number of rows before the last one that never came."""
        held = sum(piece.stop - piece.first for piece in self._pieces)
        return self._pieces[-1].stop - held if self._pieces else 0

    def since_step_s(self, now_ns: int) -> float:
        """Return the time since the end of the last step. `now_ns` is by the rank's clock."""
        last = self.last_part(0)
        return _length_s(last.columns, last.data) + (now_ns - self.latest.end_ns) / 1e9

    def add(self, packed: PackedRows) -> None:
        self.columns.add(columns := sys.intern(packed.columns))
        self.start_ns = min(self.start_ns, packed.start_ns)
        if packed.inspections:
            self.inspections.add(packed.first_row, packed.inspections)
        if (packed.end_ns, packed.first_row) >= (self.latest.end_ns, self.latest.first_row):
            self.latest = packed
        size = rows.row_bytes(columns)
        if not (data := packed.data[:-size]):
            return
        first, stop = packed.first_row, packed.first_row + len(data) // size
        if (not self._pieces or first < self._pieces[0].first) and (step := _key(data)[1]) >= 0:
            self.first_step = int(step)
            self.first_step_end_s = packed.start_ns / 1e9 + _length_s(columns, data[:size])
        if not self._pieces or stop > self._pieces[-1].stop:
            self._last_row = data[-size:]
        self._insert(_Piece(first, stop, columns, self._file.size - first * size))
        self._file.append(data)

    def read(self, place: int, first_row: int, count: int) -> Iterator[Part]:
        """Yield up to `count` rows, from the number `first_row` on."""
        at = bisect.bisect_right(self._pieces, first_row, key=_STOP)
        while count and at < len(self._pieces):
            piece = self._pieces[at]
            first, size = max(first_row, piece.first), rows.row_bytes(piece.columns)
            taken = min(count, piece.stop - first)
            data = self._file.read(piece.origin + first * size, taken * size)
            yield Part(place, first, piece.columns, data)
            at, count = at + 1, count - taken

    def last_part(self, place: int) -> Part:
        """Return the one row that holds the time since the last step."""
        columns, data = self.latest.columns, self.latest.data
        return Part(place, 0, columns, data[-rows.row_bytes(columns) :])

    def _insert(self, new: _Piece) -> None:
        """Put a piece in the place of those that it overlaps, as a batch does with its parts."""
        pieces = self._pieces
        if not pieces or new.first >= pieces[-1].stop:
            if pieces and pieces[-1][1:] == (new.first, new.columns, new.origin):
                # The two are also neighbours in the file.
                new = new._replace(first=pieces.pop().first)
            pieces.append(new)
            return
        low = bisect.bisect_right(pieces, new.first, key=_STOP)
        high = bisect.bisect_left(pieces, new.stop, key=_FIRST)
        old = pieces[low:high]
        known = sum(min(each.stop, new.stop) - max(each.first, new.first) for each in old)
        self.filled_gaps += known < min(new.stop, pieces[-1].stop) - new.first
        before = [each._replace(stop=new.first) for each in old[:1] if each.first < new.first]
        after = [each._replace(first=new.stop) for each in old[-1:] if each.stop > new.stop]
        pieces[low:high] = [*before, new, *after]


def _key(row: bytes) -> Key:
    rewinds, step = struct.unpack_from("<dd", row)
    # The bounds are those of `rows.unpack`. In this order, NaN becomes the lower one.
    return min(max(-1.0, rewinds), 2.0**53), min(max(-1.0, step), 2.0**53)


def _length_s(columns: str, row: bytes) -> float:
    names = columns.split(",")
    values = zip(names, struct.unpack_from(f"<{len(names)}f", row, 16), strict=True)
    return sum(value for name, value in values if name in _TIMES and 0 < value < math.inf)


class Rows(NamedTuple):
    """Unpacked rows of many ranks. Every table of steps is filled with these."""

    places: Ints
    numbers: Ints
    """Each row's number among those of its rank."""
    values: Floats
    """As `rows.unpack` gives them."""
    names: list[str]

    @classmethod
    def unpack(cls, parts: Iterable[Part], names: list[str]) -> "Rows":
        """Unpack the columns `names`. Parts with the same columns are done at once, for speed."""
        alike: dict[str, list[Part]] = defaultdict(list)
        for part in parts:
            alike[part.columns].append(part)
        places, numbers, values = [np.arange(0)], [np.arange(0)], []
        # A running rank's columns only grow in number, so its latest rows come last.
        for columns in sorted(alike, key=len):
            owners, firsts, _, datas = zip(*alike[columns], strict=True)
            counts = np.array(list(map(len, datas))) // rows.row_bytes(columns)
            places.append(np.repeat(owners, counts))
            starts = np.cumsum(counts) - counts
            numbers.append(np.repeat(firsts - starts, counts) + np.arange(counts.sum()))
            values.append(rows.unpack(columns, b"".join(datas), names))
        values = values or [np.zeros((2 + len(names), 0))]
        joined = np.hstack(values) if values[1:] else values[0]
        return cls(np.concatenate(places), np.concatenate(numbers), joined, names)

    def select(self, chosen: Flags) -> "Rows":
        if chosen.all():
            return self
        values = self.values.compress(chosen, axis=1)
        return Rows(self.places[chosen], self.numbers[chosen], values, self.names)

    def until(self, key: Key) -> Flags:
        """Say for each row whether it belongs to the step `key` or to an earlier one."""
        rewinds, steps = self.values[:2]
        chosen: Flags = (rewinds < key[0]) | ((rewinds == key[0]) & (steps <= key[1]))
        return chosen

    def last_numbers(self, ranks: int) -> Ints:
        """Return the number of the last row at each place, or -1."""
        last = np.full(ranks, -1)
        np.maximum.at(last, self.places, self.numbers)
        return last

    def add_to(self, table: StepTable) -> None:
        table.add(self.places, self.values, self.names)
