"""Checks of what the steps wait for on each machine: data, garbage collection, the GPU's clocks."""

from collections.abc import Iterator

import numpy as np

from otel_train.base import schema
from otel_train.diagnose import robust, wording
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.findings import Finding
from otel_train.diagnose.stragglers.causes import ADVICE
from otel_train.diagnose.table.rows import THROTTLED

INPUT_BOUND_SHARE = 0.15
GC_SHARE = 0.02
THROTTLED_SHARE = 0.2


def input_bound(evidence: Evidence) -> Iterator[Finding]:
    """Find a job in which even the quicker ranks wait long for data."""
    timings, step_s = evidence.timings, evidence.step_s
    means = np.nan_to_num(robust.means_without_outlier(timings[schema.DATALOADING]))
    # Only some pipeline stages load data.
    cost = max(float(np.sort(means[rows])[len(rows) // 4]) for rows in timings.ranks.by_stage())
    if cost < INPUT_BOUND_SHARE * step_s:
        return
    yield Finding(
        kind="input_bound",
        summary="The job is waiting for data.",
        evidence=f"Dataloading takes {evidence.part_of_a_step(cost)}"
        + ("." if evidence.alone else ", or more, on most ranks."),
        advice=ADVICE["input"],
        seconds_per_step=cost,
        phase=schema.DATALOADING,
        code=evidence.places((schema.DATALOADING,), cost),
    )


def gc_pause(evidence: Evidence) -> Iterator[Finding]:
    """Find garbage collection that holds steps up; one rank's pause stops them all."""
    timings, step_s = evidence.timings, evidence.step_s
    # Compiling makes much garbage, and is then the cause.
    collecting = np.where(timings[schema.COMPILE] > timings[schema.GC], 0, timings[schema.GC])
    pauses = np.nan_to_num(robust.column_maxima(collecting))
    # A single collection is a stall, not a pattern.
    if (pauses.sum() - pauses.max()) / timings.columns < GC_SHARE * step_s:
        return
    ranks = timings.ranks.numbers[(timings[schema.GC] > 0).any(axis=1)].tolist()
    yield Finding(
        kind="gc_pause",
        summary="Python's garbage collector is pausing the job.",
        evidence=f"Collections{evidence.on(ranks)} add {wording.duration(pauses.mean())} "
        "to the average step.",
        advice=ADVICE["gc"],
        seconds_per_step=float(pauses.mean()),
        ranks=ranks,
    )


def has_sensors(evidence: Evidence) -> bool:
    return any(map(evidence.timings.known, (schema.GPU_TEMPERATURE, *THROTTLED.values())))


def gpu_throttled(evidence: Evidence) -> Iterator[Finding]:
    """Find GPUs that a fault slows down. A lower power cap on one of them makes a straggler."""
    timings = evidence.timings
    often = {
        reason: robust.row_means(timings[column]) >= THROTTLED_SHARE
        for reason, column in THROTTLED.items()
        if reason in schema.THROTTLE_FAULTS and column in timings.tables
    }
    reasons = sorted(reason for reason, rows in often.items() if rows.any())
    if not reasons:
        return
    rows = np.any([often[reason] for reason in reasons], axis=0)
    ranks = timings.ranks.numbers[rows].tolist()
    hottest = np.fmax.reduce(timings[schema.GPU_TEMPERATURE][rows], axis=None)
    yield Finding(
        kind="gpu_throttled",
        summary=f"GPU clocks are held down{evidence.on(ranks)}.",
        evidence=f"They were throttled ({', '.join(reasons)}) in {THROTTLED_SHARE:.0%} of the "
        "steps or more" + ("." if np.isnan(hottest) else f", at up to {hottest:.0f} C."),
        advice="Check the cooling and the power supply with nvidia-smi -q -d PERFORMANCE. A power "
        "brake is the machine cutting the clocks because it lacks power.",
        seconds_per_step=None,
        ranks=ranks,
    )
