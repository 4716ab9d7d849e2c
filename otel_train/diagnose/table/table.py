"""The table of steps: every rank's rows of one launch, lined up, in bounded memory."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import PAUSES, SPARSE_PHASES, STEP_PHASES
from otel_train.diagnose import robust
from otel_train.diagnose.robust import Floats, Ints
from otel_train.diagnose.table import losses, rows
from otel_train.diagnose.table.code import Code
from otel_train.diagnose.table.inspections import KeptInspections
from otel_train.diagnose.table.pool import Pool
from otel_train.diagnose.table.spells import Spell, find_spells
from otel_train.diagnose.table.timings import NONFINITE, READINGS, Ranks, Timings

RECENT_STEPS = 500
LONGEST_STEPS = 32
"""Of the steps before the recent ones, this many stay as they were."""


class Pause(NamedTuple):
    """All pauses of one kind, on the rank that spent longest in them."""

    number: int
    seconds: float


class StepTable:
    """The steps of one launch. Add rows in the order of their steps; totals are always exact."""

    def __init__(
        self, ranks: Ranks, *, columns: int, warm_up_steps: int, repeated_from: float = np.inf
    ) -> None:
        """Past `columns` steps, neighbours share a column. A later launch ran the steps from
        `repeated_from` again."""
        size = len(ranks.numbers)
        self.ranks = ranks
        self.repeated_from = repeated_from
        self.code = Code()
        self.inspections: dict[int, KeptInspections] = {}
        """By rank."""
        self.steps = self.timed_steps = 0
        """The timed ones are without the warm-up, and without those that are set aside."""
        self.last_step = rows.NO_STEP
        """The step that came last, which after a rollback is not the highest."""
        self.steps_by_rank, self.timed_by_rank = np.zeros((2, size), dtype=int)
        self.first_steps, self.last_steps = np.full(size, 2**53), np.full(size, rows.NO_STEP)
        self.first_nonfinite, self.last_nonfinite = np.full((2, size), np.nan)
        """The steps in which each rank's loss was first and last NaN or infinite."""
        self.nonfinite_since = np.full(size, np.nan)
        """The step from which it has been so without a break. NaN if it is finite now."""
        self.starts_s, self.ends_s = np.full((2, size), np.nan)
        """What each rank's rows cover, in its own Unix time. Whoever adds rows sets them."""
        self.timed: dict[str, Floats] = defaultdict(lambda: np.zeros(size))
        """Each rank's sums: of the columns in the timed steps, and of `losses.split` in all steps
        after the warm-up."""
        self._aside: dict[str, Floats] = defaultdict(lambda: np.zeros(size))
        self.squares: dict[str, Floats] = defaultdict(lambda: np.zeros(size))
        empty = np.zeros((size, 0), np.float32)
        none = Timings(ranks, np.arange(0), np.arange(0), {schema.OTHER: empty})
        self.first = self.warm_up = self._latest = self._longest = none
        """The first step, whose row has all that came before it, and the steps of the warm-up."""
        self._rest: dict[str, Floats] = defaultdict(lambda: np.zeros(size))
        self._newest: dict[str, Floats] = defaultdict(lambda: np.full(size, np.nan))
        self._warm_up_steps = warm_up_steps
        self._pool = Pool(size, columns)
        self._recent_steps = min(RECENT_STEPS, columns // 2)
        self._spells: dict[tuple[int, ...], list[Spell]] = {}

    def add(self, places: Ints, unpacked: Floats, names: list[str]) -> None:
        """Take rows from `rows.unpack`; `places` says where each one's rank is in `ranks`."""
        self._spells.clear()
        last = unpacked[1] < 0
        for name in self._rest.keys() & READINGS:
            self._rest[name][places[last]] = np.nan
        for name, values in zip(names, unpacked[2:, last], strict=True):
            if name in READINGS:
                self._rest.setdefault(name, np.full(len(self.steps_by_rank), np.nan))
            self._rest[name][places[last]] = values
        if last.all():
            return
        block = self._block(places, unpacked, names, np.flatnonzero(~last))
        present = ~np.isnan(block[schema.OTHER])
        self.first = self.first if self.steps else block.select(np.arange(1))
        warm_up = max(0, self._warm_up_steps - self.steps)
        self.steps, self.last_step = self.steps + block.columns, int(block.last_steps[-1])
        self.steps_by_rank += present.sum(axis=1)
        begun = np.where(present, block.first_steps, 2**53).min(axis=1)
        self.first_steps = np.minimum(self.first_steps, begun)
        reached = np.where(present, block.last_steps, rows.NO_STEP).max(axis=1)
        self.last_steps = np.maximum(self.last_steps, reached)
        for name in block.tables.keys() & READINGS:
            self._newest[name] = robust.last_known(np.c_[self._newest[name], block[name]])
        if NONFINITE in block.tables:
            self._add_nonfinite(block[NONFINITE], block.first_steps)
        if warm_up:
            self.warm_up = self.warm_up.then(block.select(slice(warm_up)))
        if warm_up < block.columns:
            timed = self._set_aside(self._without_profiled(block.select(slice(warm_up, None))))
            if timed.columns:
                self._add_timed(timed)

    @property
    def recorded(self) -> Ints:
        """The places of the ranks that have a step."""
        return np.flatnonzero(self.steps_by_rank)

    @property
    def steps_per_column(self) -> int:
        """How many steps share a column of `whole`."""
        return self._pool.width

    def whole(self) -> Timings:
        """Return all steps after the warm-up, of the recorded ranks."""
        return self._pool.means(self.ranks, self.recorded)

    def spells(self, rows: Ints) -> list[Spell]:
        """Return the slow spells of those rows of `whole`. They are shared: change none.

        The slowdown check and the goodput both ask, and without a straggler for the same rows.
        """
        if (key := tuple(rows.tolist())) not in self._spells:
            self._spells[key] = find_spells(self.whole(), rows)
        return self._spells[key]

    def recent(self) -> Timings:
        return self._latest.select(slice(-self._recent_steps, None)).of_rows(self.recorded)

    def latest_and_longest(self) -> Timings:
        return self._longest.then(self._latest).of_rows(self.recorded)

    def readings(self, name: str, place: int) -> tuple[Floats, Ints]:
        """Return one rank's known values of a reading, from the first step on, and their steps."""
        pooled = self._pool.means(self.ranks, np.array([place]))
        values = np.concatenate([self.warm_up[name][place], pooled[name][0]])
        known = ~np.isnan(values)
        return values[known], np.concatenate([self.warm_up.last_steps, pooled.last_steps])[known]

    def last_reading(self, name: str) -> Floats:
        """Return each rank's newest value of a reading, which may be from after its last step."""
        rest = self._rest.get(name, np.nan)
        return np.where(np.isnan(rest), self._newest[name], rest)

    def sums(self, name: str) -> Floats:
        """Return each rank's sum of a column, from the start of its process until now."""
        sums: Floats = self.timed[name] + np.nansum(self.warm_up[name], axis=1) + self._rest[name]
        return sums + self._aside[name]

    def steps_s(self) -> float:
        """Return the time in steps of the rank with the least, which waits for no other's pause."""
        seconds = sum(map(self.sums, STEP_PHASES), -self.sums(schema.COMPILE))
        return float(seconds[self.steps_by_rank == self.steps_by_rank.max()].min())

    def usual_s(self, place: int) -> float:
        """Return one rank's typical step without sparse phases, or infinity if all were warm-up."""
        timings = self._pool.means(self.ranks, np.array([place]))
        seconds = timings.total(STEP_PHASES) - timings.total(SPARSE_PHASES)
        return float(np.nan_to_num(robust.median(seconds), nan=np.inf))

    def pauses(self) -> dict[str, Pause]:
        found = {}
        for name in PAUSES:
            seconds = self.sums(name)
            count = self.sums(rows.COUNTS[name])[seconds.argmax()]
            found[name] = Pause(round(count), float(seconds.max()))
        return found

    def stalled_s(self) -> Floats:
        """Return each rank's time that `losses.split` took for useful, and that was a stall."""
        stalled: Floats = self.timed[losses.STALLS] + losses.stalled(self._latest).sum(axis=1)
        return stalled

    def _block(self, places: Ints, unpacked: Floats, names: list[str], chosen: Ints) -> Timings:
        # Steps that go back, after a rollback or in a second loop, get columns of their own.
        rewinds, steps = unpacked[:2].take(chosen, axis=1)
        keys = (rewinds - rewinds.min()) * (steps.max() + 1) + steps
        distinct = np.unique(keys)
        columns = np.searchsorted(distinct, keys)
        numbers = np.zeros(len(distinct), dtype=np.int64)
        numbers[columns] = steps
        tables, cells = {}, places[chosen] * len(distinct) + columns
        for name, row in zip(names, unpacked[2:], strict=True):
            values = row.take(chosen).astype(np.float32)
            if name == schema.OTHER or name in READINGS or values.any():
                tables[name] = np.full((len(self.steps_by_rank), len(distinct)), np.nan, np.float32)
                tables[name].ravel()[cells] = values
        return Timings(self.ranks, numbers, numbers, tables)

    def _add_nonfinite(self, in_a_row: Floats, numbers: Ints) -> None:
        steps = np.where(in_a_row > 0, numbers, np.nan)
        since = steps - in_a_row + 1
        self.first_nonfinite = np.fmin(self.first_nonfinite, np.fmin.reduce(since, axis=1))
        self.last_nonfinite = np.fmax(self.last_nonfinite, np.fmax.reduce(steps, axis=1))
        passed = np.logical_or.accumulate(in_a_row[:, ::-1] == 0, axis=1)[:, ::-1]
        since[passed] = self.nonfinite_since[passed[:, 0]] = np.nan
        self.nonfinite_since = np.fmin(self.nonfinite_since, np.fmin.reduce(since, axis=1))

    def _without_profiled(self, block: Timings) -> Timings:
        """Return the other steps. What a profiled one takes beyond the usual is profiling."""
        if rows.PROFILED not in block.tables:
            return block
        profiled = robust.column_maxima(block[rows.PROFILED]) > 0
        profiled[0] &= self.timed_steps > 0  # A table needs one timed step.
        tables = {name: table for name, table in block.tables.items() if name != rows.PROFILED}
        steps, others = block.select(profiled), replace(block, tables=tables).select(~profiled)
        near = self._latest.select(slice(-RECENT_STEPS // 10, None)).then(others)
        usual_s = robust.row_medians(near.total(STEP_PHASES) - near.total(SPARSE_PHASES))
        whole = steps.total(STEP_PHASES) - steps[schema.COMPILE]
        added = np.fmax(whole - steps.total(SPARSE_PHASES) - usual_s[:, None], 0)
        self.timed[losses.PROFILING] += added.sum(axis=1)
        self.timed[losses.USEFUL] += np.nansum(whole - added, axis=1)
        self._add_aside(steps)
        self._aside[schema.BETWEEN] -= added.sum(axis=1)  # So that it is not in `steps_s`.
        return others

    def _set_aside(self, block: Timings) -> Timings:
        """Keep only the sums of the steps that every rank has set aside, and return the others."""
        if rows.SET_ASIDE not in block.tables or not block.columns:
            return block
        aside = ~(block[rows.SET_ASIDE] == 0).any(axis=0)
        aside[0] &= self.timed_steps > 0  # A table needs one timed step.
        if aside.any():
            steps = block.select(aside)
            self._add_aside(steps)
            for name, table in losses.split(steps, self.repeated_from).items():
                self.timed[name] += np.nansum(table, axis=1)
        tables = {name: table for name, table in block.tables.items() if name != rows.SET_ASIDE}
        return replace(block, tables=tables).select(~aside)

    def _add_aside(self, steps: Timings) -> None:
        for name in steps.tables.keys() - {*READINGS}:
            self._aside[name] += np.nansum(steps[name], axis=1)

    def _add_timed(self, block: Timings) -> None:
        self.timed_steps += block.columns
        self.timed_by_rank += np.count_nonzero(~np.isnan(block[schema.OTHER]), axis=1)
        self._pool.add(block, self.recorded)
        parts = losses.split(block, self.repeated_from)
        for name, table in (block.tables | parts).items():
            if name in READINGS:
                continue
            known = np.fmax(table, 0, dtype=float)
            self.timed[name] += known.sum(axis=1)
            if name in STEP_PHASES:
                self.squares[name] += np.einsum("ij,ij->i", known, known)
        useful = {losses.USEFUL: parts[losses.USEFUL]}
        self._latest = latest = self._latest.then(replace(block, tables=block.tables | useful))
        # Not at once, so that a step is judged beside those that came after it too.
        if latest.columns > 2 * self._recent_steps:
            leaving = latest.columns - self._recent_steps
            self.timed[losses.STALLS] += losses.stalled(latest)[:, :leaving].sum(axis=1)
            length = losses.length(latest)
            usual = robust.local_medians(length)
            long = np.flatnonzero((length - usual >= losses.least_stall_s(usual))[:leaving])
            kept = self._longest.then(latest.select(long))
            self._longest = kept.select(np.sort(np.argsort(-losses.length(kept))[:LONGEST_STEPS]))
            self._latest = latest.select(np.arange(leaving, latest.columns))
