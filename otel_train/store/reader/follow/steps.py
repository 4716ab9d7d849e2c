"""Lines up the rows that ranks write at different moments, as a table takes whole steps."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from otel_train.diagnose.table import rows
from otel_train.diagnose.table.table import StepTable
from otel_train.diagnose.table.timings import Flags, Floats, Ints
from otel_train.store.reader.follow.rank import Key


class Rows(NamedTuple):
    """Rows of many ranks, as `rows.unpack` gives them."""

    ranks: Ints
    values: Floats
    names: list[str]

    @property
    def size(self) -> int:
        return len(self.ranks)

    def select(self, chosen: Flags) -> "Rows":
        if chosen.all():
            return self
        return Rows(self.ranks[chosen], self.values.compress(chosen, axis=1), self.names)

    def only(self, names: Collection[str]) -> "Rows":
        kept = [name for name in self.names if name in names]
        return Rows(self.ranks, self.values[[0, 1, *(2 + self.names.index(n) for n in kept)]], kept)

    def until(self, key: Key) -> Flags:
        rewinds, steps = self.values[:2]
        chosen: Flags = (rewinds < key[0]) | ((rewinds == key[0]) & (steps <= key[1]))
        return chosen

    def distinct(self) -> list[Key]:
        """Return its distinct steps, in order."""
        rewinds, steps = self.values[:2]
        return [
            (each, step)
            for each in np.unique(rewinds).tolist()
            for step in np.unique(steps[rewinds == each]).tolist()
        ]

    def last(self, steps: int) -> "Rows":
        earlier = self.distinct()[:-steps]
        return self.select(~self.until(earlier[-1])) if earlier else self

    def blocks(self, steps: int) -> Iterator["Rows"]:
        """Yield them that many steps at a time."""
        done = np.zeros(self.size, bool)
        for key in self.distinct()[steps - 1 : -1 : steps]:
            yield self.select((due := self.until(key)) & ~done)
            done = due
        yield self.select(~done)

    def add_to(self, table: StepTable) -> None:
        known = self.select(np.isin(self.ranks, table.ranks.numbers))
        if known.size:
            table.add(np.searchsorted(table.ranks.numbers, known.ranks), known.values, known.names)


NO_ROWS = Rows(np.arange(0), np.zeros((2, 0)), [])


def unpacked(parts: Iterable[tuple[int, str, bytes]]) -> Rows:
    """Take each part's rank, columns and bytes. Those alike are unpacked at once, for speed."""
    by_columns = defaultdict(list)
    for rank, columns, data in parts:
        by_columns[columns].append((rank, data))
    names, found = rows.known_columns(*by_columns), []
    for columns, alike in by_columns.items():
        ranks, datas = zip(*alike, strict=True)
        counts = np.array(list(map(len, datas))) // rows.row_bytes(columns)
        values = rows.unpack(columns, b"".join(datas), names)
        found.append(Rows(np.repeat(ranks, counts), values, names).select(values[1] >= 0))
    return joined(found)


def joined(parts: list[Rows]) -> Rows:
    parts = [each for each in parts if each.size]
    if len(parts) < 2:
        return parts[0] if parts else NO_ROWS
    names = rows.known_columns(*{",".join(each.names) for each in parts})
    values = np.hstack([_widened(each, names) for each in parts])
    return Rows(np.concatenate([each.ranks for each in parts]), values, names)


def _widened(part: Rows, names: list[str]) -> Floats:
    if part.names == names:
        return part.values
    values = np.repeat(rows.unpack("", bytes(rows.row_bytes("")), names), part.size, axis=1)
    values[[0, 1, *(2 + names.index(name) for name in part.names)]] = part.values
    return values
