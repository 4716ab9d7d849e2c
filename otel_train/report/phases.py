"""The table of phases by rank, over all launches of a run."""

from dataclasses import dataclass

import numpy as np

from otel_train import schema
from otel_train.diagnose.timings import ITERATION_PHASES, OWN_PHASES, PHASES, Floats
from otel_train.report.launch import Launch
from otel_train.report.tree import PAUSES

ORDER = (
    *(phase for phase in OWN_PHASES if phase in ITERATION_PHASES),
    *(phase for phase in PHASES if phase not in ITERATION_PHASES),
    *schema.WAIT_PHASES,
)
"""Own work, then waits."""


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
        return sum(self.phases.get(phase, 0.0) for phase in OWN_PHASES)


@dataclass(frozen=True, kw_only=True, slots=True)
class Pause:
    count: int
    """On the rank that spent longest in them."""
    mean: float


@dataclass(frozen=True, kw_only=True, slots=True)
class PhaseTable:
    means: dict[str, float]
    """Seconds per iteration over all ranks, for the phases that occur."""
    rows: list[RankRow]
    pauses: dict[str, Pause]

    def step_s(self) -> float:
        return sum(self.means.values())

    def notable_rows(self, named: set[int], most: int) -> list[RankRow]:
        """Return all rows if they fit; else the named ranks and those that work longest."""
        if len(self.rows) <= most:
            return self.rows
        return sorted(self.rows, key=lambda row: (row.rank not in named, -row.own_work_s()))[:most]


def phase_table(launches: list[Launch]) -> PhaseTable:
    ranks = np.unique(np.concatenate([launch.timings.ranks.numbers for launch in launches]))
    totals = np.zeros((len(ranks), len(ORDER)))
    timed, iterations = np.zeros((2, len(ranks)), dtype=int)
    places: dict[int, tuple[str, int]] = {}
    for launch in launches:
        who, seconds = launch.timings.ranks, launch.timings.seconds
        rows = np.searchsorted(ranks, who.numbers)
        present = ~np.isnan(seconds[schema.OTHER])
        counted = present & ~launch.warm_up
        iterations[rows] += present.sum(axis=1)
        timed[rows] += counted.sum(axis=1)
        for column, phase in enumerate(ORDER):
            totals[rows, column] += seconds[phase].sum(axis=1, where=counted)
        stages = who.stages.tolist()
        places.update(zip(who.numbers.tolist(), zip(who.hosts, stages, strict=True), strict=True))

    occurring = np.flatnonzero(totals.any(axis=0))

    def means(sums: Floats, count: int) -> dict[str, float]:
        return {ORDER[column]: float(sums[column] / count) for column in occurring if count}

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
        pauses={name: pause for name in PAUSES if (pause := _pause(launches, name))},
    )


def _pause(launches: list[Launch], name: str) -> Pause | None:
    longest = [
        max((rank.pauses[name][1] for rank in launch.ranks), key=np.sum, default=np.zeros(0))
        for launch in launches
    ]
    lengths = np.concatenate(longest)
    return Pause(count=len(lengths), mean=float(lengths.mean())) if lengths.size else None
