"""The input of the diagnosis: how long each rank spent in each phase, step by step."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from otel_train import schema

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]

BETWEEN = "between_iterations"
"""No span: the time before an iteration that is neither validation, a checkpoint nor a wait."""
ITERATION_PHASES = (*schema.WORK_PHASES, *schema.WAIT_PHASES)
"""These add up to an iteration."""
OWN_PHASES = (*schema.WORK_PHASES, BETWEEN)
"""A rank's own work, as opposed to its waiting for others."""
PHASES = (*ITERATION_PHASES, BETWEEN)
COMPUTE_PHASES = (schema.FORWARD, schema.BACKWARD)


@dataclass(frozen=True, kw_only=True, slots=True)
class Ranks:
    """Who is in each row of a `Timings`, in ascending order of rank."""

    numbers: Ints
    hosts: list[str]
    stages: Ints
    layout_known: bool

    def by_stage(self) -> list[Ints]:
        """Return the rows of each pipeline stage."""
        return [np.flatnonzero(self.stages == stage) for stage in np.unique(self.stages)]


@dataclass(frozen=True, kw_only=True, slots=True)
class Timings:
    """Tables with a row for each rank, and NaN where a rank has no value.

    A column is one step in the report, and one metrics window in the live diagnosis. Either way
    the values are for a single iteration.
    """

    ranks: Ranks
    first_steps: Ints
    last_steps: Ints
    seconds: dict[str, Floats]
    """A table for each of `PHASES`. No phase's time is part of another's."""
    gc_s: Floats
    """Garbage collection and compilation are also part of the phase that they interrupted."""
    compile_s: Floats
    tokens: Floats
    temperature_c: Floats
    throttled: dict[str, Flags]
    """For each reason, where it held the GPU's clocks down."""
    steps_per_column: float = 1.0
    """Above 1 when each value is the median of that many iterations, and so that much surer."""

    @property
    def columns(self) -> int:
        return len(self.first_steps)

    def total(self, phases: tuple[str, ...]) -> Floats:
        """Return the table of these phases' sum."""
        return sum((self.seconds[phase] for phase in phases[1:]), self.seconds[phases[0]])

    def recorded(self, phases: tuple[str, ...]) -> bool:
        """Say whether any rank spent time in any of these phases."""
        return any((self.seconds[phase] > 0).any() for phase in phases)

    def trusted_phases(self) -> tuple[str, ...]:
        """Return the phases that are surely own work. Elsewhere, a wait that has no span of its
        own would pass for work, and get the waiting rank blamed."""
        phases = (schema.DATALOADING, schema.FORWARD, schema.OPTIMIZER_STEP)
        return (*phases, schema.BACKWARD) if self.recorded(schema.WAIT_PHASES) else phases

    def doubtful_phases(self) -> list[tuple[str, ...]]:
        """Return the wider sets of phases that may be all work, depending on where waits hide."""
        if self.recorded(schema.WAIT_PHASES):
            return [OWN_PHASES]
        # Of two ranks, a wait in `other` for a slow backward looks just like the reverse.
        unmarked = (BETWEEN, schema.OTHER) if len(self.ranks.numbers) > 2 else (BETWEEN,)
        return [OWN_PHASES, (*self.trusted_phases(), *unmarked)]

    def select(self, columns: Flags | slice) -> "Timings":
        """Return the same ranks' timings in some columns only."""
        return Timings(
            ranks=self.ranks,
            first_steps=self.first_steps[columns],
            last_steps=self.last_steps[columns],
            seconds={phase: table[:, columns] for phase, table in self.seconds.items()},
            gc_s=self.gc_s[:, columns],
            compile_s=self.compile_s[:, columns],
            tokens=self.tokens[:, columns],
            temperature_c=self.temperature_c[:, columns],
            throttled={reason: table[:, columns] for reason, table in self.throttled.items()},
            steps_per_column=self.steps_per_column,
        )
