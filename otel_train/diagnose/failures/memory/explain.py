"""Finds out whether a rank failed for lack of memory."""

import numpy as np

from otel_train.diagnose.failures.failure import EXCEPTION, VANISHED, RankFailure
from otel_train.diagnose.failures.memory import gpu, host
from otel_train.diagnose.failures.memory.shortage import Shortage
from otel_train.diagnose.findings import Finding
from otel_train.diagnose.table.table import StepTable


def shortage_of(failure: RankFailure, table: StepTable, findings: list[Finding]) -> Shortage | None:
    """Return None unless memory ran out. A rank that has vanished is known to be gone."""
    places = np.flatnonzero(table.ranks.numbers == failure.rank)
    if failure.kind not in (EXCEPTION, VANISHED) or not places.size:
        return None
    message = f"{failure.exception_type}: {failure.whole_message}\n{failure.message}"
    place, killed = int(places[0]), failure.kind == VANISHED
    on_gpu = gpu.explain(message, failure.phase, table, place)
    return on_gpu or host.explain(message, table, place, findings, killed=killed)
