"""Checks whether the steps get slower as the run goes on."""

from collections.abc import Iterator

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import WAIT_PHASES, WORK_PHASES
from otel_train.diagnose import robust, wording
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.findings import Finding
from otel_train.diagnose.robust import Floats
from otel_train.diagnose.stragglers import cores
from otel_train.diagnose.table import sparse
from otel_train.diagnose.table.timings import Timings

MIN_COLUMNS = 30
END_SHARE, END_COLUMNS = 0.15, 10
"""The start and the end that are compared: of the steps, and at least."""
SLOWER, SLOWER_IF_LONG, LONG_S = 1.5, 1.2, 60.0
"""A shared machine's speed changes by tens of percent for seconds, but less over a minute."""
MIN_SLOWER_S, MIN_END_S = 0.003, 0.5


def long_enough(evidence: Evidence) -> bool:
    return evidence.timings.columns >= MIN_COLUMNS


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
