"""Builds the table of steps of each launch of a run, from what its ranks have written."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from otel_train.base import schema
from otel_train.diagnose.failures.alarms import Alarm
from otel_train.diagnose.failures.deaths import RankFailure
from otel_train.diagnose.failures.progress import Progress
from otel_train.diagnose.table import goodput, rows
from otel_train.diagnose.table.table import StepTable
from otel_train.diagnose.table.timings import Ranks
from otel_train.store.reader import resumes, spool
from otel_train.store.reader.collect import MOST_RANKS, RankInput
from otel_train.store.reader.spool import SpooledRows

CELLS, LEAST_COLUMNS = 1 << 18, 128
"""The size of a run's tables together."""
BLOCKS = 4
"""A table takes its steps in blocks, of which this many fill its columns."""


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


def assemble(
    by_launch: dict[str, list[RankInput]], offsets_s: dict[str, float], notes: list[str]
) -> list[Launch]:
    """Take and return the launches oldest first. All their ranks have rows."""
    launches: list[Launch] = []
    resumed_at, cells = np.inf, CELLS // max(1, len(by_launch))
    in_order, unplaced = list(by_launch.values()), False
    for number, launch_id in reversed(list(enumerate(by_launch))):
        inputs = sorted(in_order[number], key=lambda each: each.rank)
        launches.append(_launch(launch_id, inputs, cells, resumed_at, offsets_s))
        if not number or resumes.knows_its_step(inputs, in_order[:number]):
            resumed_at = min([resumed_at, *launches[-1].table.first.first_steps])
        else:
            unplaced = True
    notes += [resumes.UNPLACED] if unplaced else []
    return launches[::-1]


def _launch(
    launch_id: str,
    inputs: list[RankInput],
    cells: int,
    resumed_at: float,
    offsets_s: dict[str, float],
) -> Launch:
    columns, names = table_columns(cells, len(inputs)), _names(inputs)
    table = empty_table(inputs, columns, resumed_at)
    for places, block in spool.blocks(_spooled(inputs), names, columns // BLOCKS):
        table.add(places, block, names)
    return completed(launch_id, inputs, table, offsets_s)


def table_columns(cells: int, ranks: int) -> int:
    return max(cells // ranks, LEAST_COLUMNS)


def empty_table(inputs: list[RankInput], columns: int, resumed_at: float = np.inf) -> StepTable:
    """Take a launch's ranks in ascending order."""
    first_step, recorded_from = _first_steps(inputs)
    warm_up_steps = inputs[0].setting(schema.SKIP_FIRST_STEPS, 1) - (recorded_from - first_step)
    return StepTable(
        _ranks(inputs), columns=columns, warm_up_steps=warm_up_steps, repeated_from=resumed_at
    )


def _ranks(inputs: list[RankInput]) -> Ranks:
    stages = np.array([each.setting(schema.PIPELINE_STAGE, 0) for each in inputs])
    hosts = [each.host for each in inputs]
    told = any(each.resource.get(schema.LAYOUT_KNOWN) is True for each in inputs)
    missing = max((str(each.resource.get(schema.MISSING_HOOKS, "")) for each in inputs), key=len)
    numbers = np.array([each.rank for each in inputs])
    return Ranks(numbers, hosts, stages, told or any(stages), missing)


def completed(
    launch_id: str, inputs: list[RankInput], table: StepTable, offsets_s: dict[str, float]
) -> Launch:
    """Take a table that has all steps of these ranks, and add to it what has followed them."""
    spooled, names = _spooled(inputs), _names(inputs)
    # A rank may learn its place in the layout after its first steps.
    table.ranks = _ranks(inputs)
    table.code.notes = {each.rank: each.notes for each in inputs if each.notes}
    rest = spool.rests(spooled, names)
    for place, (each, kept) in enumerate(zip(inputs, spooled, strict=True)):
        born_ns = each.setting(schema.PROCESS_START, 0)
        born_ns = born_ns if 0 < born_ns < kept.start_ns else kept.start_ns
        table.starts_s[place] = born_ns / 1e9 - offsets_s[each.host]
        table.ends_s[place] = kept.latest.end_ns / 1e9 - offsets_s[each.host]
        # The journal's size cap may have removed the first rows.
        rest[2 + names.index(rows.STARTUP), place] += (kept.start_ns - born_ns) / 1e9
    table.add(np.arange(len(inputs)), rest, names)

    world_size = max(max(each.setting(schema.WORLD_SIZE, 1), each.rank + 1) for each in inputs)
    last_steps = zip(inputs, table.last_steps.tolist(), strict=True)
    progress = {each.rank: _progress(each, last, offsets_s[each.host]) for each, last in last_steps}
    alarms = [alarm for each in inputs for alarm in each.alarms.values()]
    failures = [each.failure for each in inputs if each.failure]
    time = goodput.launch_time(table, _first_steps(inputs)[0])
    world_size, resources = min(world_size, MOST_RANKS), [each.resource for each in inputs]
    return Launch(launch_id, world_size, table, time, progress, alarms, failures, resources)


def _progress(each: RankInput, last_step: int, offset_s: float) -> Progress:
    return Progress(
        host=each.host,
        last_step=None if last_step < 0 else last_step,
        on_gpu=str(each.resource.get(schema.DEVICE, "cpu")) != "cpu",
        loop_end_s=each.loop_end_s,
        state=each.state,
        written_s=each.written_ns / 1e9 - offset_s,
        silent=each.silent,
        exists=each.exists,
        pid=each.setting(schema.PROCESS_PID, 0),
        stack=each.stack,
    )


def _spooled(inputs: list[RankInput]) -> list[SpooledRows]:
    return [each.rows for each in inputs if each.rows]


def _names(inputs: list[RankInput]) -> list[str]:
    columns = set().union(*(each.columns for each in _spooled(inputs)))
    return rows.known_columns(rows.STARTUP, *columns)


def _first_steps(inputs: list[RankInput]) -> tuple[int, int]:
    """Return the launch's first step, and the first that the input still has."""
    recorded = min(each.first_step for each in _spooled(inputs))
    return min(recorded, *(each.setting(schema.FIRST_STEP, 2**53) for each in inputs)), recorded
