"""Checks of what grows as the run goes on: the time of a step, and memory."""

from collections.abc import Iterator

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import WAIT_PHASES, WORK_PHASES
from otel_train.diagnose import robust, wording
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.findings import Finding, HostMemoryGrowth
from otel_train.diagnose.robust import Floats
from otel_train.diagnose.stragglers import cores
from otel_train.diagnose.table import sparse
from otel_train.diagnose.table.timings import GPU_MEMORY, GPU_MEMORY_FREE, Timings

MIN_COLUMNS = 30
END_SHARE, END_COLUMNS = 0.15, 10
"""The start and the end that are compared: of the steps, and at least."""
SLOWER, SLOWER_IF_LONG, LONG_S = 1.5, 1.2, 60.0
"""A shared machine's speed changes by tens of percent for seconds, but less over a minute."""
MIN_SLOWER_S, MIN_END_S = 0.003, 0.5

MIN_READINGS = 8
MIN_GROWTH_BYTES = 200e6
HORIZON_S = 30 * 86_400
_MEMORIES = {
    schema.HOST_MEMORY: ("Host memory", schema.HOST_MEMORY_FREE),
    schema.HOST_WORKERS_MEMORY: ("The memory of the loader's workers", schema.HOST_MEMORY_FREE),
    GPU_MEMORY: ("GPU memory", GPU_MEMORY_FREE),
}
_LEAK = (
    "Look for tensors that outlive their step, as in `total += loss` or a list of outputs: each "
    "keeps its whole graph. Store loss.detach() or loss.item(), and put a limit on any cache."
)
_WORKERS_LEAK = (
    "Look for a cache in the dataset that has no limit. Without persistent_workers, each epoch "
    "frees the workers' memory."
)


def long_enough(evidence: Evidence) -> bool:
    return evidence.timings.columns >= MIN_COLUMNS


def has_memory_readings(evidence: Evidence) -> bool:
    return any(_enough_readings(_readings(evidence.timings, column)) for column in _MEMORIES)


def slowdown(evidence: Evidence) -> Iterator[Finding]:
    """Find a job whose last steps are slower than its first, on the typical rank."""
    timings = sparse.levelled(evidence.timings)
    if not long_enough(evidence):
        return
    size = max(END_COLUMNS, round(END_SHARE * timings.columns))
    healthy = timings.of_rows(evidence.healthy_rows)
    waits = np.fmin.reduce(timings.total(WAIT_PHASES), axis=0)
    length = _typical(healthy.total(WORK_PHASES) - healthy[schema.COMPILE]) + waits
    early, late = np.nan_to_num(length[:size]), np.nan_to_num(length[-size:])
    before_s, now_s = robust.median(early), robust.median(late)
    end_s = float(late.sum()) * timings.steps_per_column
    if_short = 1 + cores.SWING if cores.is_cpu_training(timings) else SLOWER
    needed = (SLOWER_IF_LONG if end_s >= LONG_S else if_short) * _more_data(healthy, size)
    apart = np.quantile(late, 0.25) > np.quantile(early, 0.75)
    if not (
        apart and end_s >= MIN_END_S and now_s >= max(needed * before_s, before_s + MIN_SLOWER_S)
    ):
        return

    series = {name: _typical(healthy[name]) for name in WORK_PHASES}
    series |= {name: np.fmin.reduce(timings[name], axis=0) for name in WAIT_PHASES}
    grown = {name: robust.median(s[-size:]) - robust.median(s[:size]) for name, s in series.items()}
    phase = max(grown, key=grown.__getitem__)
    if evidence.suspects and phase not in (*timings.trusted_phases(), *WAIT_PHASES):
        return  # The others may only be waiting for a straggler there.
    start, sudden = _onset(np.clip(np.nan_to_num(length), before_s, now_s) - before_s)
    first_step, steps = int(timings.first_steps[start]), timings.first_steps
    yield Finding(
        kind="slowdown",
        summary=f"The steps have got slower, in {phase}.",
        evidence=f"They took {wording.duration(before_s)} at first, and take "
        f"{wording.duration(now_s)} now, of which {phase} has added "
        f"{wording.duration(grown[phase])}. "
        + (
            f"It came at once, at step {first_step:,}."
            if sudden
            else f"It crept in from about step {first_step:,}."
        ),
        advice="Look at what changed at that step: the data, a schedule, or the machine's load."
        if sudden
        else "Look for what grows with each step: a list, a cache, a graph that is kept, or hooks "
        "that are added again.",
        seconds_per_step=robust.mean(np.clip(length, before_s, now_s)) - before_s,
        phase=phase,
        first_step=first_step,
        code=evidence.places(
            (phase,),
            grown[phase],
            steps=range(steps[-size], timings.last_steps[-1] + 1),
            less=range(steps[0], steps[size]),
        ),
    )


def memory_growth(evidence: Evidence) -> Iterator[Finding]:
    """Find memory that has grown in each quarter of the stretch, or of its second half."""
    timings = evidence.timings
    for column, (subject, free_column) in _MEMORIES.items():
        if column not in timings.tables:
            continue
        halves = (timings, timings.select(slice(timings.columns // 2, None)))
        rates, part = max(((_growth(h, column), h) for h in halves), key=lambda r: r[0].any())
        if not rates.any():
            continue
        row, hosts = int(rates.argmax()), np.array(timings.ranks.hosts)
        together = rates[row] if column == GPU_MEMORY else rates[hosts == hosts[row]].sum()
        steps_left = _latest(_readings(timings, free_column)[row]) / together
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
                f" At that rate it reaches the limit in about {steps_left:,.0f} steps, or "
                f"{wording.duration(steps_left * evidence.step_s)}."
            )
        finding_class = Finding if column == GPU_MEMORY else HostMemoryGrowth
        yield finding_class(
            kind="memory_growth",
            summary=f"{subject} grows steadily{evidence.on(ranks)}.",
            evidence=text,
            advice=_WORKERS_LEAK if column == schema.HOST_WORKERS_MEMORY else _LEAK,
            seconds_per_step=None,
            ranks=ranks,
            first_step=int(part.first_steps[0]),
        )


def _typical(table: Floats) -> Floats:
    return robust.row_medians(table[:: len(table) // 64 + 1].T)


def _more_data(timings: Timings, size: int) -> float:
    """Return by what factor the batches have grown, which is a reason for longer steps."""
    for column in (schema.TOKENS, schema.SAMPLES):
        before = robust.median(timings[column][:, :size])
        if before > 0:
            return float(np.fmax(1.0, robust.median(timings[column][:, -size:]) / before))
    return 1.0


def _onset(extra: Floats) -> tuple[int, bool]:
    """Return the column from which a jump or a ramp fits best, and whether it is the jump."""
    count = len(extra)
    after, sums = count - np.arange(count), np.cumsum(extra[::-1])[::-1]
    jumps = sums**2 / after
    ramps = np.cumsum(sums[::-1])[::-1] ** 2 / (after * (after + 1.0) * (2 * after + 1) / 6)
    sudden = bool(jumps.max() >= ramps.max())
    return int((jumps if sudden else ramps).argmax()), sudden


def _growth(timings: Timings, column: str) -> Floats:
    """Return each rank's bytes a step, or 0 unless they are steady and add up to much."""
    table = _readings(timings, column)
    if not _enough_readings(table):
        return np.zeros(len(table))
    quarters = np.array_split(np.arange(table.shape[1]), 4)
    # The least of each quarter, as what is freed again is no leak.
    floors = np.array([np.fmin.reduce(table[:, at], axis=1) for at in quarters], dtype=float)
    grown = floors[-1] - floors[0]
    in_last = _latest_rows(table) - floors[-1]
    steady = (np.diff(floors, axis=0) >= grown / 9).all(axis=0) & (in_last >= grown / 9)
    steps = quarters[-1][0] * timings.steps_per_column
    return np.where(steady & (grown + in_last >= MIN_GROWTH_BYTES), grown / steps, 0.0)


def _readings(timings: Timings, column: str) -> Floats:
    """Without the last step's, which may be from after the function has freed what it held."""
    return timings[column][:, :-1]


def _enough_readings(table: Floats) -> bool:
    return bool(np.count_nonzero(~np.isnan(table)) >= MIN_READINGS * len(table))


def _latest_rows(table: Floats) -> Floats:
    last = table.shape[1] - 1 - (~np.isnan(table))[:, ::-1].argmax(axis=1)
    latest: Floats = table[np.arange(len(table)), last]
    return latest


def _latest(series: Floats) -> float:
    return float(_latest_rows(series[None, :])[0])
