"""The table of phases by rank, over all launches of a run."""

from dataclasses import dataclass

import numpy as np

from otel_train import schema
from otel_train.diagnose.table import StepTable
from otel_train.diagnose.timings import Floats


@dataclass(frozen=True, kw_only=True, slots=True)
class RankRow:
    rank: int
    host: str
    pipeline_stage: int
    iterations: int
    """Warm-up included."""
    phases: dict[str, float]
    """Mean seconds per iteration; empty if all were warm-up."""

    def own_work_s(self) -> float:
        return sum(self.phases.get(phase, 0.0) for phase in schema.WORK_PHASES)


@dataclass(frozen=True, kw_only=True, slots=True)
class MeanPause:
    count: int
    """On the rank that spent longest in them."""
    mean: float


@dataclass(frozen=True, kw_only=True, slots=True)
class PhaseTable:
    means: dict[str, float]
    """Seconds per iteration over all ranks, for the phases that occur."""
    rows: list[RankRow]
    pauses: dict[str, MeanPause]

    def step_s(self) -> float:
        return sum(self.means.values())

    def notable_rows(self, named: set[int], most: int) -> list[RankRow]:
        """Return all rows if they fit; else the named ranks and those that work longest."""
        if len(self.rows) <= most:
            return self.rows
        return sorted(self.rows, key=lambda row: (row.rank not in named, -row.own_work_s()))[:most]


def phase_table(tables: list[StepTable]) -> PhaseTable:
    ranks = np.unique(np.concatenate([each.ranks.numbers[each.recorded] for each in tables]))
    totals = np.zeros((len(ranks), len(schema.STEP_PHASES)))
    timed, iterations = np.zeros((2, len(ranks)), dtype=int)
    places: dict[int, tuple[str, int]] = {}
    for table in tables:
        who = table.ranks.of_rows(recorded := table.recorded)
        rows = np.searchsorted(ranks, who.numbers)
        iterations[rows] += table.steps_by_rank[recorded]
        timed[rows] += table.timed_by_rank[recorded]
        totals[rows] += np.transpose([table.timed[phase][recorded] for phase in schema.STEP_PHASES])
        stages = who.stages.tolist()
        places.update(zip(who.numbers.tolist(), zip(who.hosts, stages, strict=True), strict=True))

    occurring = np.flatnonzero(totals.any(axis=0))

    def means(sums: Floats, count: int) -> dict[str, float]:
        return {schema.STEP_PHASES[at]: float(sums[at] / count) for at in occurring if count}

    return PhaseTable(
        means=means(totals.sum(axis=0), timed.sum()),
        rows=[
            RankRow(
                rank=rank,
                host=places[rank][0],
                pipeline_stage=places[rank][1],
                iterations=int(iterations[row]),
                phases=means(totals[row], timed[row]),
            )
            for row, rank in enumerate(ranks.tolist())
        ],
        pauses={name: pause for name in schema.PAUSES if (pause := _mean_pause(tables, name))},
    )


def _mean_pause(tables: list[StepTable], name: str) -> MeanPause | None:
    pauses = [table.pauses()[name] for table in tables]
    count, seconds = sum(each.count for each in pauses), sum(each.seconds for each in pauses)
    return MeanPause(count=count, mean=seconds / count) if count else None
