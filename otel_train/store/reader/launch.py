"""Builds the table of steps of one launch, and keeps it up to date as the ranks write more."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from otel_train.base import schema
from otel_train.diagnose.failures import endings
from otel_train.diagnose.failures.alarms import Alarm
from otel_train.diagnose.failures.failure import RankFailure
from otel_train.diagnose.failures.progress import FAILED, HEARTBEAT_S, RUNNING, Progress
from otel_train.diagnose.failures.starts import Starts
from otel_train.diagnose.robust import Ints
from otel_train.diagnose.table import goodput, rows
from otel_train.diagnose.table.table import StepTable
from otel_train.diagnose.table.timings import Ranks
from otel_train.sensors.starting import StartNote
from otel_train.store.reader.collect import MOST_RANKS, RankInput
from otel_train.store.reader.rows import NO_KEY, Key, Rows, StoredRows

CELLS, LEAST_COLUMNS = 1 << 18, 128
"""The size of a run's tables together."""
BLOCKS = 4
"""A table takes its steps in blocks, of which this many fill its columns."""
MOST_WAITING_ROWS = 1 << 19
"""With more rows than this ahead of some rank, the kept table goes on without that rank."""
_ALL: Key = (np.inf, np.inf)


@dataclass(frozen=True, slots=True)
class Launch:
    """One start of the job. A run that was resumed has several."""

    id: str
    world_size: int
    table: StepTable
    time: goodput.LaunchTime
    progress: dict[int, Progress]
    alarms: list[Alarm]
    failures: list[RankFailure]
    resources: list[dict[str, Any]]
    """For each rank of the table."""
    starts: Starts


@dataclass(frozen=True, slots=True)
class _Block:
    rows: Rows
    end: Key
    """The last step that belongs to it. A block that is not full ends at `_ALL`."""
    next_rows: Ints
    """For each rank, the number of the first row after the block."""


class LaunchBuilder:
    """Gives the same launch however its rows were divided between the calls of `build`.

    It keeps a table of the full blocks that all ranks have written. Each call adds the steps after
    those to a copy, so its cost does not depend on the length of the run. If new input changes
    what the kept table should have been, that table is built again from the stored rows.
    """

    def __init__(self, launch_id: str) -> None:
        self._id = launch_id
        self._plan: object = None
        """All that the kept table depends on, other than the rows after its end."""
        self._table: StepTable
        self._end = NO_KEY
        self._next_rows: Ints = np.arange(0)
        self._built: tuple[object, Launch] | None = None

    def build(
        self, inputs: list[RankInput], cells: int, resumed_at: float, offsets_s: dict[str, float]
    ) -> Launch:
        """Take the ranks in ascending order; all have rows. A later launch began at the step
        `resumed_at`. If nothing has changed, this returns the same object as before."""
        news = [(e.requests, e.state, e.silent, e.exists, e.stack) for e in inputs]
        state = news, cells, resumed_at, [offsets_s[each.host] for each in inputs]
        if self._built is None or self._built[0] != state:
            table = self._filled_table(inputs, max(cells // len(inputs), LEAST_COLUMNS), resumed_at)
            self._built = state, _completed(self._id, inputs, table, offsets_s)
        return self._built[1]

    def _filled_table(self, inputs: list[RankInput], columns: int, resumed_at: float) -> StepTable:
        stored, ranks, horizon = _stored(inputs), _ranks(inputs), _horizon(inputs)
        names, steps = _names(stored), columns // BLOCKS
        first_step, recorded_from = _first_steps(inputs)
        skipped = inputs[0].setting(schema.SKIP_FIRST_STEPS, 1)
        warm_up = max(0, skipped - (recorded_from - first_step))
        sources = [(each, each.filled_gaps) for each in stored]
        plan = sources, ranks.stages.tolist(), columns, warm_up, resumed_at
        if plan != self._plan or self._has_passed(stored, horizon):
            self._table = StepTable(
                ranks, columns=columns, warm_up_steps=warm_up, repeated_from=resumed_at
            )
            self._plan, self._end, self._next_rows = plan, NO_KEY, np.zeros(len(stored), int)

        slowest, furthest = min(e.reached for e in stored), max(e.reached for e in stored)
        overtaken = furthest[0], furthest[1] - MOST_WAITING_ROWS // len(stored)
        kept_until = min(max(slowest, overtaken), horizon)
        block = _next_block(stored, self._next_rows, names, steps, horizon)
        while block.end <= kept_until:
            block.rows.add_to(self._table)
            self._end, self._next_rows = block.end, block.next_rows
            block = _next_block(stored, block.next_rows, names, steps, horizon)

        table = copy.deepcopy(self._table)
        # A rank may learn its place in the layout after its first steps.
        table.ranks = ranks
        block.rows.add_to(table)
        while block.end != _ALL:
            block = _next_block(stored, block.next_rows, names, steps, horizon)
            block.rows.add_to(table)
        return table

    def _has_passed(self, stored: list[StoredRows], horizon: Key) -> bool:
        """Say whether the kept table has gone past the horizon, or past rows that came late."""
        following = _read(stored, self._next_rows, 1, [])
        return horizon < self._end or bool(following.until(self._end).any())


def _read(stored: list[StoredRows], first_rows: Ints, count: int, names: list[str]) -> Rows:
    starts = enumerate(zip(stored, first_rows.tolist(), strict=True))
    parts = (part for place, (each, first) in starts for part in each.read(place, first, count))
    return Rows.unpack(parts, names)


def _next_block(
    stored: list[StoredRows], first_rows: Ints, names: list[str], steps: int, horizon: Key
) -> _Block:
    """Return about that many steps of all ranks, but none after the horizon."""
    read = _read(stored, first_rows, steps, names)
    # No rank may get ahead of one that has more rows to come.
    full = np.bincount(read.places, minlength=len(stored)) == steps
    ends = full[read.places] & (read.numbers == read.last_numbers(len(stored))[read.places])
    end: Key = min(map(tuple, read.values[:2, ends].T.tolist()), default=_ALL)
    last = read.select(read.until(min(end, horizon))).last_numbers(len(stored))
    # Only damaged rows have no step, or are out of order.
    taken = read.select((read.numbers <= last[read.places]) & (read.values[1] >= 0))
    return _Block(taken, end if end <= horizon else _ALL, np.maximum(first_rows, last + 1))


def _horizon(inputs: list[RankInput]) -> Key:
    """Return the last step that has been written by all the ranks that are still making steps.

    Ranks write at different moments. A step that only some have written would be misjudged.
    A rank whose count is below another's first step counts differently, and must not hide that one.
    """
    all_begun: Key = (0, max(_stored_first_steps(inputs), default=0))
    reached = (
        each.rows.reached
        for each in inputs
        if each.rows and each.has_steps and each.state == RUNNING and not each.silent
        if each.rows.since_step_s(each.written_ns) < HEARTBEAT_S / 2
    )
    return min((key for key in reached if key >= all_begun), default=(2**53, 2**53))


def _completed(
    launch_id: str, inputs: list[RankInput], table: StepTable, offsets_s: dict[str, float]
) -> Launch:
    """Take a table that has the steps of these ranks, and add to it what has followed them."""
    stored = _stored(inputs)
    names = _names(stored)
    table.code.notes = {each.rank: each.notes for each in inputs if each.notes}
    table.inspections = {e.rank: kept.inspections for e, kept in zip(inputs, stored, strict=True)}
    unrecorded_s = np.zeros(len(inputs))
    for place, (each, kept) in enumerate(zip(inputs, stored, strict=True)):
        born_ns = each.setting(schema.PROCESS_START, 0)
        born_ns = born_ns if 0 < born_ns < kept.start_ns else kept.start_ns
        table.starts_s[place] = born_ns / 1e9 - offsets_s[each.host]
        table.ends_s[place] = kept.latest.end_ns / 1e9 - offsets_s[each.host]
        # The journal's size cap may have removed the first rows.
        unrecorded_s[place] = (kept.start_ns - born_ns) / 1e9
    rest = Rows.unpack((each.last_part(place) for place, each in enumerate(stored)), names)
    rest.values[1] = rows.NO_STEP
    rest.values[2 + names.index(rows.STARTUP)] += unrecorded_s[rest.places]
    rest.add_to(table)

    world_size = max(max(each.setting(schema.WORLD_SIZE, 1), each.rank + 1) for each in inputs)
    # A rank may have written steps that are after the horizon.
    last_steps = np.maximum(table.last_steps, [int(each.reached[1]) for each in stored]).tolist()
    progress = {
        each.rank: _progress(each, last_step, offsets_s[each.host])
        for each, last_step in zip(inputs, last_steps, strict=True)
    }
    starts = _starts(inputs, progress)
    progress = starts.progress | {
        rank: replace(
            starts.progress[rank],
            starting_at=starts.place_of(rank),
            starting_memory=starts.notes[rank].last_memory,
        )
        for rank in starts.notes
    }
    raised = [replace(a, heard_s=e.written_ns / 1e9) for e in inputs for a in e.alarms.values()]
    alarms = starts.alarms(raised)
    failures = [found for each in inputs if (found := _failure(each, progress[each.rank]))]
    time = goodput.launch_time(table, _first_steps(inputs)[0])
    world_size, resources = min(world_size, MOST_RANKS), [each.resource for each in inputs]
    return Launch(launch_id, world_size, table, time, progress, alarms, failures, resources, starts)


def _starts(inputs: list[RankInput], progress: dict[int, Progress]) -> Starts:
    read = {each: StartNote.loads(each.startup.startup) for each in inputs if each.startup}
    notes = {each: note for each, note in read.items() if note}
    unready = {each.rank for each in notes if each.heartbeat is each.startup and not each.has_steps}
    return Starts({each.rank: note for each, note in notes.items()}, unready, progress)


def _ranks(inputs: list[RankInput]) -> Ranks:
    stages = np.array([each.setting(schema.PIPELINE_STAGE, 0) for each in inputs])
    hosts = [each.host for each in inputs]
    told = any(each.resource.get(schema.LAYOUT_KNOWN) is True for each in inputs)
    missing = max((str(each.resource.get(schema.MISSING_HOOKS, "")) for each in inputs), key=len)
    numbers = np.array([each.rank for each in inputs])
    later = not _columns(_stored(inputs)) <= set(rows.COLUMNS)
    ranks = Ranks(numbers, hosts, stages, told or any(stages), missing, later)
    ranks.note_models(inputs[0].resource)
    return ranks


def _progress(each: RankInput, last_step: int, offset_s: float) -> Progress:
    written_s = each.written_ns / 1e9 - offset_s
    return Progress(
        host=each.host,
        last_step=None if last_step < 0 else last_step,
        on_gpu=str(each.resource.get(schema.DEVICE, "cpu")) != "cpu",
        loop_end_s=each.loop_end_s,
        state=each.state,
        written_s=written_s,
        silent=each.silent,
        exists=each.exists,
        pid=each.setting(schema.PROCESS_PID, 0),
        stack=each.stack,
        own_state=each.own_state,
        last_step_s=written_s - (each.rows.since_step_s(each.written_ns) if each.rows else 0),
        world_size=each.setting(schema.WORLD_SIZE, 1),
    )


def _failure(each: RankInput, known: Progress) -> RankFailure | None:
    offset_s = each.written_ns / 1e9 - known.written_s

    def aligned(failure: RankFailure) -> RankFailure:
        return replace(failure, time_s=(failure.time_s or 0) - offset_s)

    raised, seen = each.failed.raised, each.failed.exit
    if each.own_state == FAILED and not (raised or (seen and seen.signal)):
        raised = (each.failed.untold(each.rank, each.written_ns / 1e9),)
    return endings.fatal_one(list(map(aligned, raised)), seen and aligned(seen), known)


def _stored(inputs: list[RankInput]) -> list[StoredRows]:
    return [each.rows for each in inputs if each.rows]


def _columns(stored: list[StoredRows]) -> set[str]:
    return set(",".join(set().union(*(each.columns for each in stored))).split(","))


def _names(stored: list[StoredRows]) -> list[str]:
    return rows.known_columns(rows.STARTUP, *_columns(stored))


def _stored_first_steps(inputs: list[RankInput]) -> list[int]:
    return [each.first_step for each in _stored(inputs) if each.first_step is not None]


def _first_steps(inputs: list[RankInput]) -> tuple[int, int]:
    """Return the launch's first step, and the first that the input still has."""
    recorded = min(_stored_first_steps(inputs), default=2**53)
    return min(recorded, *(each.setting(schema.FIRST_STEP, 2**53) for each in inputs)), recorded
