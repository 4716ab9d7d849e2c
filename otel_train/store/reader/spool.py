"""Keeps the ranks' rows in a temporary file: they come by rank, and are needed by step."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import IO

import numpy as np

from otel_train.diagnose.table import rows
from otel_train.diagnose.table.rows import PackedRows
from otel_train.diagnose.table.timings import Floats, Ints

_PIECE_BYTES = 16 << 10


class SpooledRows:
    """One rank's rows, which may come in any order, and more than once."""

    def __init__(self, file: IO[bytes], first: PackedRows) -> None:
        self.start_ns = first.start_ns
        self.latest = first
        self.columns: set[str] = set()
        self.lost = 0
        """Rows that never came. `read` counts them."""
        self._file = file
        self._pieces: list[tuple[int, str, int, int]] = []
        """The first row, the columns, and the place and size in the file."""
        self._buffer = bytearray()
        self._first_row = self._next_row = 0
        self._columns = ""
        self.add(first)

    @property
    def has_steps(self) -> bool:
        return bool(self._pieces or self._buffer)

    def add(self, packed: PackedRows) -> None:
        joins = packed.first_row == self._next_row and packed.columns == self._columns
        if not joins or len(self._buffer) >= _PIECE_BYTES:
            self._write()
            self._first_row, self._columns = packed.first_row, packed.columns
            self.columns.add(packed.columns)
            self.start_ns = min(self.start_ns, packed.start_ns)
        size = rows.row_bytes(packed.columns)
        self._buffer += packed.data[:-size]
        self._next_row = packed.first_row + len(packed.data) // size - 1
        if (packed.end_ns, packed.first_row) >= (self.latest.end_ns, self.latest.first_row):
            self.latest = packed

    def read(self, names: list[str]) -> Iterator[Floats]:
        """Yield the rows of the steps, in order and each once, as `rows.unpack` gives them."""
        self._write()
        self.lost = next_row = 0
        for first_row, columns, place, size in sorted(self._pieces):
            self._file.seek(place)
            piece = rows.unpack(columns, self._file.read(size), names)
            seen = min(max(0, next_row - first_row), piece.shape[1])
            self.lost += max(0, first_row - next_row)
            next_row = max(next_row, first_row + piece.shape[1])
            yield piece[:, seen:][:, piece[1, seen:] >= 0]

    @property
    def first_step(self) -> int:
        """Of the first row that came; without one, more than any step."""
        return next((int(piece[1, 0]) for piece in self.read([]) if piece.size), 2**53)

    def _write(self) -> None:
        if self._buffer:
            place = self._file.seek(0, os.SEEK_END)
            self._pieces.append((self._first_row, self._columns, place, len(self._buffer)))
            self._file.write(self._buffer)
            self._buffer = bytearray()


def rests(ranks: list[SpooledRows], names: list[str]) -> Floats:
    """Return each rank's row of the time since its last step."""
    places: dict[str, list[int]] = defaultdict(list)
    for place, each in enumerate(ranks):
        places[each.latest.columns].append(place)
    unpacked = np.empty((2 + len(names), len(ranks)))
    for columns, alike in places.items():
        data = b"".join(ranks[place].latest.data[-rows.row_bytes(columns) :] for place in alike)
        unpacked[:, alike] = rows.unpack(columns, data, names)
    unpacked[1] = rows.NO_STEP
    return unpacked


def blocks(ranks: list[SpooledRows], names: list[str], steps: int) -> Iterator[tuple[Ints, Floats]]:
    """Yield all ranks' rows for about that many `steps` at a time, with each row's rank's place."""
    readers = [rank.read(names) for rank in ranks]
    waiting: list[Floats] = [np.zeros((2 + len(names), 0)) for _ in ranks]
    while True:
        for place, reader in enumerate(readers):
            pieces, count = [waiting[place]], waiting[place].shape[1]
            while count < steps and (piece := next(reader, None)) is not None:
                pieces.append(piece)
                count += piece.shape[1]
            waiting[place] = np.hstack(pieces) if pieces[1:] else pieces[0]
        if not any(each.size for each in waiting):
            return
        # No rank may get ahead of one that has more rows to come.
        ends = [tuple(each[:2, steps - 1]) for each in waiting if each.shape[1] >= steps]
        rewinds, step = min(ends, default=(np.inf, np.inf))
        due = [(w[0] < rewinds) | ((w[0] == rewinds) & (w[1] <= step)) for w in waiting]
        taken = [each[:, chosen] for each, chosen in zip(waiting, due, strict=True)]
        waiting = [each[:, ~chosen] for each, chosen in zip(waiting, due, strict=True)]
        yield np.repeat(np.arange(len(ranks)), [t.shape[1] for t in taken]), np.hstack(taken)
