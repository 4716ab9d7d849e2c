"""The table of phases by rank, over all launches of a run."""

import math
from dataclasses import dataclass

import numpy as np

from otel_train.base.phases import PAUSES, STEP_PHASES, WAIT_PHASES, WORK_PHASES
from otel_train.diagnose.robust import Floats
from otel_train.diagnose.table.table import Pause, StepTable


@dataclass(frozen=True, slots=True)
class RankRow:
    rank: int
    host: str
    pipeline_stage: int
    iterations: int
    """Warm-up included."""
    phases: dict[str, float]
    """Mean seconds per iteration; empty if all were warm-up."""


class PhaseTable:
    def __init__(self, tables: list[StepTable]) -> None:
        self._ranks = np.unique(np.concatenate([t.ranks.numbers[t.recorded] for t in tables]))
        totals, self._squares = np.zeros((2, len(STEP_PHASES), len(self._ranks)))
        self._timed, iterations = np.zeros((2, len(self._ranks)), dtype=int)
        places: dict[int, tuple[str, int]] = {}
        for table in tables:
            who = table.ranks.of_rows(recorded := table.recorded)
            rows = np.searchsorted(self._ranks, who.numbers)
            iterations[rows] += table.steps_by_rank[recorded]
            self._timed[rows] += table.timed_by_rank[recorded]
            for sums, its in ((totals, table.timed), (self._squares, table.squares)):
                sums[:, rows] += [its[phase][recorded] for phase in STEP_PHASES]
            places |= {row: (who.hosts[at], int(who.stages[at])) for at, row in enumerate(rows)}

        occurred = list(map(np.any, totals))

        def means(sums: Floats, count: int) -> dict[str, float]:
            occurring = zip(STEP_PHASES, sums, occurred, strict=True)
            return {phase: float(s / count) for phase, s, occurs in occurring if occurs and count}

        self.means = means(totals.sum(axis=1), self._timed.sum())
        """Seconds per iteration over all ranks, for the phases that occur."""
        self.step_s = sum(self.means.values())
        self.timed_steps = sum(table.timed_steps for table in tables)
        self.rows = [
            RankRow(
                rank, *places[row], int(iterations[row]), means(totals[:, row], self._timed[row])
            )
            for row, rank in enumerate(self._ranks.tolist())
        ]
        pauses = np.sum([list(table.pauses().values()) for table in tables], axis=0).tolist()
        self.pauses = {p: Pause(int(n), s) for p, (n, s) in zip(PAUSES, pauses, strict=True) if n}

    def notable_rows(self, named: set[int], most: int) -> list[RankRow]:
        """Return all rows if they fit; else the named ranks and those that work longest."""

        def order(row: RankRow) -> tuple[bool, float]:
            return row.rank not in named, -sum(row.phases.get(p, 0) for p in WORK_PHASES)

        return self.rows if len(self.rows) <= most else sorted(self.rows, key=order)[:most]

    def level(self, phase: str) -> tuple[float, float, int | None]:
        """Return a phase's mean where it decides the step's length, its standard error, and the
        rank. Work counts where it is longest. A wait counts where it is shortest: that much is the
        communication itself, and the rest only mirrors some other rank's work."""
        means = {at: row.phases[phase] for at, row in enumerate(self.rows) if phase in row.phases}
        if not means:
            return 0.0, 0.0, None
        at = (min if phase in WAIT_PHASES else max)(means, key=means.__getitem__)
        square = self._squares[STEP_PHASES.index(phase), at] / self._timed[at]
        error = math.sqrt(max(0.0, square - means[at] ** 2) / self._timed[at])
        return means[at], error, self.rows[at].rank
