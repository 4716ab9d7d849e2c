"""The input of the diagnosis: how long each rank spent in each phase, step by step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import (
    COMPUTING_PHASES,
    MARKED_PHASES,
    SPARSE_PHASES,
    STEP_PHASES,
    WAIT_PHASES,
    WORK_PHASES,
)
from otel_train.diagnose import robust
from otel_train.diagnose.robust import Flags, Floats, Ints

SPAN_READINGS = (
    schema.TOKENS,
    schema.SAMPLES,
    schema.GPU_TEMPERATURE,
    schema.GPU_UTILIZATION,
    schema.UNTIMED_DEVICE,
)
"""An iteration's span has these readings too."""
NONFINITE = "train.nonfinite_steps"
"""For how many steps in a row, up to this one, the loss has been NaN or infinite."""
GPU_MEMORY, GPU_MEMORY_FREE = "gpu.memory.allocated", "gpu.memory.free"
GPU_MEMORY_RESERVED, GPU_MEMORY_RETRIES = "gpu.memory.reserved", "gpu.memory.retries"
GPU_MEMORIES = (
    GPU_MEMORY,
    schema.GPU_MEMORY_PEAK,
    GPU_MEMORY_RESERVED,
    GPU_MEMORY_FREE,
    GPU_MEMORY_RETRIES,
)
READINGS = (*SPAN_READINGS, NONFINITE, *GPU_MEMORIES, *schema.HOST_READINGS)
"""The values of a step that may be unknown. Any other is zero where it does not occur."""
HIDDEN_WAITS = {name: f"{schema.HIDDEN_WAITS}/{name}" for name in WORK_PHASES}
"""1 where the phase may hold waits for other ranks that have no span."""
SHARED_WAIT = "shared_wait"
"""Only pooled steps have this table: see `Timings.shared_wait`."""
COMPUTE_PHASES = tuple(name for name in COMPUTING_PHASES if name not in SPARSE_PHASES)


@dataclass(slots=True)
class Ranks:
    """Who is in each row of a `Timings`, in ascending order of rank."""

    numbers: Ints
    hosts: list[str]
    stages: Ints
    layout_known: bool
    missing_hooks: str = ""
    """What some rank could not hook, as its version of torch or of another package lacks it."""
    from_later_version: bool = False
    """The rows have columns that this version does not know, and leaves out."""
    model_changes: tuple[int, ...] = ()
    """The steps from which other weights were trained, with or without the earlier ones."""
    several_models: bool = False
    """Some of those weights may be another model."""

    def note_models(self, resource: Mapping[str, Any]) -> None:
        steps = str(resource.get(schema.MODEL_CHANGES, "")).split()
        self.model_changes = tuple(int(each[:18]) for each in steps if each.isdecimal())
        self.several_models = resource.get(schema.SEVERAL_MODELS) is True

    def of_rows(self, rows: Ints) -> "Ranks":
        hosts = [self.hosts[row] for row in rows.tolist()]
        return replace(self, numbers=self.numbers[rows], hosts=hosts, stages=self.stages[rows])

    def by_stage(self) -> list[Ints]:
        """Return the rows of each pipeline stage."""
        return [np.flatnonzero(self.stages == stage) for stage in np.unique(self.stages)]


@dataclass(frozen=True, slots=True)
class Timings:
    """Tables with a row for each rank and a column for each step; NaN where a rank has no step.

    In a long run a column is the mean of several neighbouring steps.
    """

    ranks: Ranks
    first_steps: Ints
    last_steps: Ints
    tables: dict[str, Floats]
    """Each column of `rows.COLUMNS` that occurs has a table of seconds. `other` always has one."""
    steps_per_column: int = 1

    def __getitem__(self, name: str) -> Floats:
        if name in self.tables:
            return self.tables[name]
        return self.tables[schema.OTHER] * (np.nan if name in READINGS else 0)

    @property
    def columns(self) -> int:
        return len(self.first_steps)

    @property
    def steps(self) -> int:
        """How many steps the columns stand for."""
        return self.columns * self.steps_per_column

    def stretch(self) -> range:
        """Return the step numbers from the lowest to the highest."""
        return range(self.first_steps.min(), self.last_steps.max() + 1)

    def mean_step_s(self) -> float:
        """Return the mean wall time from the end of one step to the next's, without pauses."""
        return robust.mean(self.total(STEP_PHASES))

    def total(self, names: tuple[str, ...]) -> Floats:
        """Return the table of their sum."""
        first, *rest = [name for name in names if name in self.tables] or [""]
        return sum((self.tables[name] for name in rest), self[first])

    def recorded(self, phases: tuple[str, ...]) -> bool:
        """Say whether any rank spent time in any of these phases."""
        return any((self.tables[phase] > 0).any() for phase in phases if phase in self.tables)

    def known(self, name: str) -> bool:
        """Say whether a reading was ever taken, or another column was ever above zero."""
        if name in READINGS and name in self.tables:
            return not np.isnan(self.tables[name]).all()
        return self.recorded((name,))

    def shared_wait(self) -> Floats:
        """Return the wait that even the last rank sat through; NaN where a rank has no step.

        In the mean of several steps every rank has waited, so pooled steps bring their own.
        """
        if SHARED_WAIT in self.tables:
            return robust.column_maxima(self.tables[SHARED_WAIT])
        least: Floats = self.total(WAIT_PHASES).min(axis=0)
        return least

    def gpu_room(self) -> Floats:
        """Return by how much the tensors could grow: into the cache, and into what is free."""
        # Older runs have no cache, and their free memory is already that above the peak.
        cache = np.nan_to_num(self[GPU_MEMORY_RESERVED] - self[schema.GPU_MEMORY_PEAK])
        room: Floats = np.maximum(self[GPU_MEMORY_FREE] + cache, 0)
        return room

    def hidden_phases(self) -> tuple[str, ...]:
        """Return the phases in which some rank is known to wait without a span."""
        return tuple(name for name, column in HIDDEN_WAITS.items() if self.recorded((column,)))

    def visible(self, phases: tuple[str, ...]) -> tuple[str, ...]:
        hidden = self.hidden_phases()
        return tuple(name for name in phases if name not in hidden)

    def trusted_phases(self) -> tuple[str, ...]:
        """Return the phases that are surely own work. Elsewhere, a wait that has no span of its
        own would pass for work, and get the waiting rank blamed."""
        waits_known = self.recorded(WAIT_PHASES)
        return self.visible(tuple(n for n in MARKED_PHASES if waits_known or n != schema.BACKWARD))

    def doubtful_phases(self) -> list[tuple[str, ...]]:
        """Return the wider sets of phases that may be all work, depending on where waits hide."""
        widest = self.visible(WORK_PHASES)
        if self.recorded(WAIT_PHASES):
            return [widest]
        # Of two ranks, a wait in `other` for a slow backward looks just like the reverse.
        unmarked = (schema.BETWEEN, schema.OTHER)[: 1 + (len(self.ranks.numbers) > 2)]
        return [widest, self.visible((*self.trusted_phases(), *unmarked))]

    def select(self, columns: Flags | Ints | slice) -> "Timings":
        """Return the same ranks' timings in some columns only."""
        tables = {name: table[:, columns] for name, table in self.tables.items()}
        first, last = self.first_steps[columns], self.last_steps[columns]
        return replace(self, first_steps=first, last_steps=last, tables=tables)

    def then(self, later: "Timings") -> "Timings":
        """Return these single steps, followed by the `later` ones."""
        steps = np.concatenate([self.first_steps, later.first_steps])
        tables = {name: np.hstack([self[name], later[name]]) for name in self.tables | later.tables}
        return Timings(later.ranks, steps, steps, tables)

    def of_rows(self, rows: Ints) -> "Timings":
        """Return the timings of some ranks only."""
        if len(rows) == len(self.ranks.numbers):
            return self
        tables = {name: table[rows] for name, table in self.tables.items()}
        return replace(self, ranks=self.ranks.of_rows(rows), tables=tables)
