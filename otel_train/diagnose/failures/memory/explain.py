"""Finds out whether a rank failed for lack of memory."""

import numpy as np

from otel_train.diagnose.failures.failure import EXCEPTION, STARTUP, VANISHED, RankFailure
from otel_train.diagnose.failures.memory import gpu, host
from otel_train.diagnose.failures.memory.shortage import Shortage
from otel_train.diagnose.failures.progress import Progress
from otel_train.diagnose.findings import Finding
from otel_train.diagnose.table.table import StepTable


def shortage_of(
    failure: RankFailure, known: Progress, table: StepTable, findings: list[Finding]
) -> Shortage | None:
    """Return None unless memory ran out. A rank that has vanished is known to be gone."""
    if failure.kind == VANISHED and failure.phase == STARTUP and known.starting_memory:
        return host.in_start_up(*known.starting_memory)
    places = np.flatnonzero(table.ranks.numbers == failure.rank)
    if failure.kind not in (EXCEPTION, VANISHED) or not places.size:
        return None
    message = f"{failure.exception_type}: {failure.whole_message}\n{failure.message}"
    place, killed = int(places[0]), failure.kind == VANISHED
    on_gpu = gpu.explain(message, failure.phase, table, place)
    return on_gpu or host.explain(message, table, place, findings, killed=killed)
