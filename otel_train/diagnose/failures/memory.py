"""Finds out whether a rank failed for lack of memory."""

from typing import NamedTuple

import numpy as np

from otel_train.base import schema
from otel_train.diagnose import wording
from otel_train.diagnose.failures.failure import VANISHED, RankFailure
from otel_train.diagnose.findings import Finding, HostMemoryGrowth
from otel_train.diagnose.table.table import StepTable

GPU_MEMORY, HOST_MEMORY = "gpu_memory", "host_memory"
LITTLE_MEMORY_BYTES = 500e6


class Shortage(NamedTuple):
    cause: str
    evidence: str
    advice: str = ""
    """If there is any, it replaces the general advice."""


def shortage(failure: RankFailure, table: StepTable, findings: list[Finding]) -> Shortage | None:
    """Return None unless memory ran out. A rank that has vanished is known to be gone."""
    if failure.kind != VANISHED or table.steps <= table.warm_up.columns:
        return None
    timings = table.recent()
    rows = timings.ranks.numbers == failure.rank
    free = timings[schema.HOST_MEMORY_FREE][rows]
    free = free[~np.isnan(free)]
    growing = (each for each in findings if isinstance(each, HostMemoryGrowth))
    if free.size and free[-1] < LITTLE_MEMORY_BYTES:
        sign = f"Only {wording.size(free[-1])} were left under its memory limit"
    elif any(failure.rank in finding.ranks for finding in growing):
        held = timings.total((schema.HOST_MEMORY, schema.HOST_WORKERS_MEMORY))[rows]
        sign = f"Its memory had grown steadily, to {wording.size(np.nanmax(held))}"
    else:
        return None
    return Shortage(HOST_MEMORY, f"{sign}, so it was probably killed for lack of memory.")
