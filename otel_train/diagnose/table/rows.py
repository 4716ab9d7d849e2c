"""Packs one rank's part of the table of steps. docs/journal.md describes the bytes."""

import math
from typing import Any, NamedTuple

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import PAUSES, PHASES, WORK_PHASES
from otel_train.diagnose.robust import Floats
from otel_train.diagnose.table.notes import Notes
from otel_train.diagnose.table.timings import HIDDEN_WAITS, READINGS

STARTUP = "startup"
"""From the start of the process to the first step."""
IDLE = "idle"
"""From one training loop's last step to the next loop's first."""
OUTSIDE = "outside_steps"
"""Waits for other ranks between two steps, unfinished steps, and the time after the last."""
COMPILE_OUTSIDE = "compile_outside_steps"
NEW_EPOCH = "new_epoch"
"""1 in a step whose epoch is not that of the step before."""
SET_ASIDE = "set_aside"
"""1 in a step that we have made longer by looking into it. The timing checks leave it out."""
PROFILED = "profiled"
"""1 in a step that a profile has disturbed. One rank's word is enough to leave it out."""
COUNTS = {pause: f"{pause}/count" for pause in PAUSES}
THROTTLED = {reason: f"{schema.GPU_THROTTLED}/{reason}" for reason in schema.THROTTLE_REASONS}
CAUGHT_UP = {name: f"gpu.caught_up/{name}" for name in WORK_PHASES if name != schema.BETWEEN}
"""The part of a phase in which the GPU had caught up with the host."""
ON_HOST = {name: f"host/{name}" for name in CAUGHT_UP}
"""The host's time in a phase whose own column has the GPU's."""
COLUMNS = (
    *PHASES,
    *(STARTUP, IDLE, OUTSIDE, COMPILE_OUTSIDE, NEW_EPOCH),
    *COUNTS.values(),
    *READINGS,
    *THROTTLED.values(),
    *CAUGHT_UP.values(),
    *ON_HOST.values(),
    *HIDDEN_WAITS.values(),
    SET_ASIDE,
    PROFILED,
)

_PLACES = {name: 2 + index for index, name in enumerate(COLUMNS)}
_BLANKS = {name: math.nan if name in READINGS else 0.0 for name in COLUMNS}
_BLANK_ROW = np.array([[0, 0, *_BLANKS.values()]])

NO_STEP = -1
Row = tuple[int, int, dict[str, float]]
"""How often the steps have gone back, the step, and the values by column."""


class PackedRows(NamedTuple):
    """Consecutive rows. The last has NO_STEP: it is the time since the last step, so far."""

    columns: str
    """The columns' names, with commas between."""
    first_row: int
    """How many rows of this rank and launch came before."""
    start_ns: int
    """Unix time. A row reaches from the end of the step before it to the end of its own."""
    end_ns: int
    data: bytes
    notes: str = ""
    inspections: str = ""
    """A line for each inspected step."""


class RowBlock:
    """Holds consecutive rows as one array, from which they are packed and added up."""

    def __init__(self, rows: list[Row]) -> None:
        self.names = [*_PLACES.keys() & set().union(*[values for _, _, values in rows])]
        """The columns that some row has."""
        names, blanks = self.names, [_BLANKS[name] for name in self.names]
        cells: list[float] = []
        for rewinds, step, values in rows:
            cells += rewinds, step
            cells += map(values.get, names, blanks)
        self._present = np.array(cells, float).reshape(len(rows), 2 + len(names))
        self.table: Floats = _BLANK_ROW.repeat(len(rows), axis=0)
        """The two numbers of a row's key, and then all of COLUMNS."""
        self.table[:, [0, 1, *map(_PLACES.__getitem__, names)]] = self._present

    def totals(self) -> dict[str, tuple[float, int]]:
        """Return each column's sum, and the number of rows in which its value is known."""
        values = self._present[:, 2:]
        known = ~np.isnan(values)
        sums, counts = values.sum(axis=0, where=known).tolist(), known.sum(axis=0).tolist()
        return dict(zip(self.names, zip(sums, counts, strict=True), strict=True))


class RowPacker:
    """Collects one rank's rows, and hands them on in parts."""

    def __init__(self, start_ns: int, *, brief: bool = False) -> None:
        """`brief` parts are so short that most have no reading of the host."""
        self._passing = set(schema.HOST_READINGS if brief else ())
        self.blocks: list[RowBlock] = []
        self.rows: list[Row] = []
        """Single rows, which come after the blocks."""
        self.notes = Notes()
        self.inspections: list[str] = []
        self._taken = 0
        self._start_ns = start_ns
        self._columns = {schema.OTHER}

    def take(self, rest: dict[str, float], last_step_end_ns: int, end_ns: int) -> PackedRows:
        """Return the rows since the last call, and the `rest` that has followed them."""
        blocks = [*self.blocks, RowBlock([*self.rows, (0, NO_STEP, rest)])]
        self.blocks, self.rows = [], []
        # A column stays once it has occurred, so that a reader can join most parts as they are.
        self._columns.update(*(block.names for block in blocks))
        names = sorted(self._columns, key=_PLACES.__getitem__)
        self._columns -= self._passing
        table = np.concatenate([block.table for block in blocks])
        rows = np.empty(len(table), _row_type(len(names)))
        rows["key"], rows["values"] = table[:, :2], table[:, [_PLACES[name] for name in names]]
        notes, self.notes = self.notes.dumps(), Notes()
        inspections, self.inspections = "\n".join(self.inspections), []
        contents = rows.tobytes(), notes, inspections
        packed = PackedRows(",".join(names), self._taken, self._start_ns, end_ns, *contents)
        self._taken, self._start_ns = self._taken + len(rows) - 1, last_step_end_ns
        return packed


def row_bytes(columns: str) -> int:
    return 16 + 4 * (columns.count(",") + 1)


def known_columns(*columns: str) -> list[str]:
    """Return the names in any of `columns`, but not those that only a later version knows."""
    present = {schema.OTHER, *",".join(columns).split(",")}
    return [name for name in COLUMNS if name in present]


def unpack(columns: str, data: bytes, names: list[str]) -> Floats:
    """Return a column for each row: how often the steps have gone back, the step, then `names`."""
    stored = columns.split(",")
    rows = np.frombuffer(data, _row_type(len(stored)))
    table = np.empty((2 + len(names), len(rows)))
    with np.errstate(invalid="ignore"):
        # The input may be damaged, and nothing that is built from it may be infinite or NaN.
        table[:2] = np.fmin(np.fmax(rows["key"].T, NO_STEP), 2**53)
        for values, name in zip(table[2:], names, strict=True):
            values[:] = rows["values"][:, stored.index(name)] if name in stored else _BLANKS[name]
            (np.maximum if name in READINGS else np.fmax)(values, 0, out=values)
            np.minimum(values, 1e12, out=values)
    return table


def _row_type(columns: int) -> np.dtype[Any]:
    return np.dtype([("key", "<f8", (2,)), ("values", "<f4", (columns,))])
