"""Checks whether memory grows as the run goes on."""

from collections.abc import Iterator

import numpy as np

from otel_train.base import schema
from otel_train.diagnose import robust, wording
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.findings import Finding, HostMemoryGrowth
from otel_train.diagnose.robust import Floats
from otel_train.diagnose.table.timings import GPU_MEMORY, Timings

MIN_READINGS = 8
MIN_GROWTH_BYTES = 200e6
HORIZON_S = 30 * 86_400
_MEMORIES = {
    schema.HOST_MEMORY: "Host memory",
    schema.HOST_WORKERS_MEMORY: "The memory of the loader's workers",
    GPU_MEMORY: "GPU memory",
}
LEAK = (
    "Look for tensors that outlive their step, as in `total += loss` or a list of outputs: each "
    "keeps its whole graph. Store loss.detach() or loss.item(), and put a limit on any cache."
)
WORKERS_LEAK = (
    "A worker copies each Python object of the dataset that it reads, until it has them all. Keep "
    "the records in one numpy array, tensor or Arrow table instead of a list or dict. Also look "
    "for a cache in the dataset that has no limit."
)


def has_memory_readings(evidence: Evidence) -> bool:
    return any(_enough_readings(_readings(evidence.timings, column)) for column in _MEMORIES)


def memory_growth(evidence: Evidence) -> Iterator[Finding]:
    """Find memory that has grown in each quarter of the stretch, or of its second half."""
    timings = evidence.timings
    for column, subject in _MEMORIES.items():
        if column not in timings.tables:
            continue
        halves = (timings, timings.select(slice(timings.columns // 2, None)))
        rates, part = max(((_growth(h, column), h) for h in halves), key=lambda r: r[0].any())
        if not rates.any():
            continue
        row, hosts = int(rates.argmax()), np.array(timings.ranks.hosts)
        together = rates[row] if column == GPU_MEMORY else rates[hosts == hosts[row]].sum()
        room = timings.gpu_room() if column == GPU_MEMORY else timings[schema.HOST_MEMORY_FREE]
        steps_left = _latest(room[row, :-1]) / together
        if steps_left * evidence.step_s > HORIZON_S:
            continue
        ranks = timings.ranks.numbers[rates > 0].tolist()
        text = (
            f"It grows by {wording.size(rates[row])} a step, and has reached "
            f"{wording.size(_latest(_readings(timings, column)[row]))}"
            f"{evidence.on([int(timings.ranks.numbers[row])])}."
        )
        if np.isfinite(steps_left):
            text += (
                f" At step {timings.last_steps[-1]:,} there was room for about {steps_left:,.0f} "
                f"more steps, or {wording.duration(steps_left * evidence.step_s)}."
            )
        finding_class = Finding if column == GPU_MEMORY else HostMemoryGrowth
        yield finding_class(
            kind="memory_growth",
            summary=f"{subject} grows steadily{evidence.on(ranks)}.",
            evidence=text,
            advice=WORKERS_LEAK if column == schema.HOST_WORKERS_MEMORY else LEAK,
            seconds_per_step=None,
            ranks=ranks,
            first_step=int(part.first_steps[0]),
            last_step=int(part.last_steps[-1]),
        )


def _growth(timings: Timings, column: str) -> Floats:
    """Return each rank's bytes a step, or 0 unless they are steady and add up to much."""
    table = _readings(timings, column)
    if not _enough_readings(table):
        return np.zeros(len(table))
    quarters = np.array_split(np.arange(table.shape[1]), 4)
    # The least of each quarter, as what is freed again is no leak.
    floors = np.array([np.fmin.reduce(table[:, at], axis=1) for at in quarters], dtype=float)
    grown = floors[-1] - floors[0]
    in_last = robust.last_known(table) - floors[-1]
    steady = (np.diff(floors, axis=0) >= grown / 9).all(axis=0) & (in_last >= grown / 9)
    steps = quarters[-1][0] * timings.steps_per_column
    return np.where(steady & (grown + in_last >= MIN_GROWTH_BYTES), grown / steps, 0.0)


def _readings(timings: Timings, column: str) -> Floats:
    """Without the last step's, which may be from after the function has freed what it held."""
    return timings[column][:, :-1]


def _enough_readings(table: Floats) -> bool:
    return bool(np.count_nonzero(~np.isnan(table)) >= MIN_READINGS * len(table))


def _latest(series: Floats) -> float:
    return float(robust.last_known(series[None, :])[0])
