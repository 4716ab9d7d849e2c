"""Keeps any number of steps in a fixed number of columns, by letting neighbours share one."""

import numpy as np

from otel_train.base import schema
from otel_train.diagnose.robust import Floats, Ints
from otel_train.diagnose.table.timings import READINGS, SHARED_WAIT, Ranks, Timings


class Pool:
    """The sums of steps in a fixed number of columns. When those are full, each two become one."""

    def __init__(self, ranks: int, columns: int) -> None:
        self.width = 1
        """How many steps share a column."""
        self._steps = 0
        self._most_columns = columns + columns % 2
        self._bounds = np.zeros((2, 1), dtype=np.int64)
        """The first and the last step of each column."""
        self._sums: dict[str, Floats] = {schema.OTHER: np.zeros((ranks, 1), np.float32)}
        self._counts: dict[str, Floats] = {schema.OTHER: np.zeros((ranks, 1), np.float32)}
        """For each of the readings, and under `other` for all the rest."""

    def add(self, block: Timings, recorded: Ints) -> None:
        """`recorded` are the rows of the ranks that have any step."""
        self._make_room(self._steps + block.columns)
        while self._steps + block.columns > self.width * self._bounds.shape[1]:
            self._halve()
        positions = self._steps + np.arange(block.columns)
        self._steps += block.columns
        opening = positions % self.width == 0
        self._bounds[0, positions[opening] // self.width] = block.first_steps[opening]
        self._bounds[1, positions // self.width] = block.last_steps
        starts = np.union1d([0], np.flatnonzero(opening))
        columns = slice(positions[0] // self.width, positions[-1] // self.width + 1)
        shared = np.broadcast_to(block.of_rows(recorded).shared_wait(), block[schema.OTHER].shape)
        for name, table in (block.tables | {SHARED_WAIT: shared}).items():
            sums = np.add.reduceat(np.fmax(table, 0), starts, axis=1)
            _table(self._sums, name)[:, columns] += sums
            if name in (schema.OTHER, SHARED_WAIT) or name in READINGS:
                known = (~np.isnan(table)).astype(np.float32)
                _table(self._counts, name)[:, columns] += np.add.reduceat(known, starts, axis=1)

    def means(self, ranks: Ranks, rows: Ints) -> Timings:
        """Return the mean step of each column, for those `rows` of `ranks`."""
        # The last column takes in the steps that fill no other: a few alone would be noisier.
        used = -(-self._steps // self.width)
        full = self._steps // self.width

        def joined(table: Floats) -> Floats:
            result = table[rows, :full]
            if used > full:
                result[:, -1] += table[rows, full]
            return result

        counts = {name: joined(self._counts[name]) for name in {schema.OTHER, *self._counts}}
        counts = {name: np.where(count > 0, count, np.nan) for name, count in counts.items()}
        last_steps = self._bounds[1, :full].copy()
        last_steps[-1:] = self._bounds[1, used - 1]
        names = {schema.OTHER, *self._sums}
        tables: dict[str, Floats]
        tables = {n: joined(self._sums[n]) / counts.get(n, counts[schema.OTHER]) for n in names}
        first_steps = self._bounds[0, :full].copy()
        return Timings(ranks.of_rows(rows), first_steps, last_steps, tables, self.width)

    def _make_room(self, steps: int) -> None:
        """Take memory as the steps come: most runs need few of the columns."""
        if (have := self._bounds.shape[1]) < min(steps, self._most_columns):
            more = min(max(steps, 2 * have), self._most_columns) - have
            self._bounds = np.pad(self._bounds, ((0, 0), (0, more)))
            for tables in (self._sums, self._counts):
                tables |= {name: np.pad(each, ((0, 0), (0, more))) for name, each in tables.items()}

    def _halve(self) -> None:
        half, used = self._bounds.shape[1] // 2, -(-self._steps // self.width)
        self.width *= 2
        for table in (*self._sums.values(), *self._counts.values()):
            table[:, :half] = table[:, 0::2] + table[:, 1::2]
            table[:, half:] = 0
        self._bounds[1, used:] = self._bounds[1, used - 1]
        self._bounds[:, :half] = self._bounds[0, 0::2].copy(), self._bounds[1, 1::2].copy()


def _table(tables: dict[str, Floats], name: str) -> Floats:
    if name not in tables:
        tables[name] = np.zeros_like(tables[schema.OTHER])
    return tables[name]
