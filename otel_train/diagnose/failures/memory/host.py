"""Says whether a host ran out of memory, and who held it."""

import re
from collections.abc import Sequence

import numpy as np

from otel_train.base import schema
from otel_train.diagnose import wording
from otel_train.diagnose.checks.memory import LEAK, WORKERS_LEAK
from otel_train.diagnose.failures.memory import shortage
from otel_train.diagnose.findings import Finding, HostMemoryGrowth
from otel_train.diagnose.robust import Floats
from otel_train.diagnose.table.table import StepTable
from otel_train.sensors.cgroups import LITTLE_BYTES

TORCH_BYTES = 1e9
"""Python and torch take about this much of a rank's memory, whatever the job does."""

_REFUSED = re.compile(r"^(\S*\.)?_?(Array)?MemoryError\b|DefaultCPUAllocator: can't allocate", re.M)
_WORKER_KILLED = re.compile(r"DataLoader worker \(pid.*(exited unexpectedly|signal: Killed)")
_SHARED_IS_FULL = re.compile(
    r"out of shared memory|unable to (allocate shared memory|write to file </torch_)"
)
_HOLDERS = (schema.HOST_MEMORY, schema.HOST_WORKERS_MEMORY, schema.HOST_BATCHES_MEMORY)
_FEWER_BATCHES = (
    "Lower num_workers or prefetch_factor: each worker keeps prefetch_factor batches ready, "
    "besides what it needs to make one."
)
_SMALLER_RANK = (
    "Each rank holds its own copy of what it loads. Map large data from disk, as with np.memmap "
    "or torch.load(mmap=True), or ask for more memory."
)


def explain(
    message: str, table: StepTable, place: int, findings: Sequence[Finding], *, killed: bool
) -> shortage.Shortage | None:
    """Return None without a sign of it. A rank was `killed` if SIGKILL can have ended it."""
    neighbours = np.array(table.ranks.hosts) == table.ranks.hosts[place]
    ranks = set(table.ranks.numbers[neighbours].tolist())
    leaks = [f for f in findings if isinstance(f, HostMemoryGrowth) and ranks & set(f.ranks)]
    free_bytes = table.last_reading(schema.HOST_MEMORY_FREE)[place]
    if _SHARED_IS_FULL.search(message):
        advice = f"Give the container a larger /dev/shm, as with --shm-size. {_FEWER_BATCHES}"
        sign = "The shared memory, through which workers hand over their batches, was full."
        return shortage.Shortage(shortage.HOST_MEMORY, sign, advice)
    worker_killed = _WORKER_KILLED.search(message)
    if _REFUSED.search(message):
        sign = "The host refused to give more memory."
    elif not (killed or worker_killed):
        return None
    elif free_bytes < LITTLE_BYTES:
        sign = f"Only {wording.size(free_bytes)} were left under its memory limit."
    elif leaks:
        sign = "The memory in use had grown steadily."
    else:
        return None
    if worker_killed:
        sign += " So the worker was probably killed for lack of memory."
    held = np.array([np.where(neighbours, table.last_reading(name), 0) for name in _HOLDERS])
    evidence, advice = _holders(table, held, place, leaks=bool(leaks))
    return shortage.Shortage(shortage.HOST_MEMORY, f"{sign} {evidence}".strip(), advice)


def in_start_up(held_bytes: int, free_bytes: int) -> shortage.Shortage:
    """Explain the kill of a rank whose start-up was seen to be running out of memory."""
    evidence = (
        f"Memory was running out: {wording.size(free_bytes)} were left under its limit, and the "
        f"rank held {wording.size(held_bytes)}."
    )
    return shortage.Shortage(shortage.HOST_MEMORY, evidence, _SMALLER_RANK)


def _holders(table: StepTable, held: Floats, place: int, *, leaks: bool) -> tuple[str, str]:
    """Return who held the memory, and the advice for that. `held` has a row for each holder."""
    if np.isnan(held[:, place]).any():
        # Older runs counted the pages that workers share once for each.
        return "", LEAK if leaks else "The system's log (dmesg) says which process held it."
    held = np.nan_to_num(held)
    # The kernel may kill a rank for what another one holds.
    totals = held.sum(axis=0)
    most = int(totals.argmax()) if totals.max() > 1.5 * totals[place] else place
    own, workers, batches = held[:, most].tolist()
    count = round(np.nan_to_num(table.last_reading(schema.HOST_WORKERS)[most]))
    who = "The rank" if most == place else f"On that host, rank {table.ranks.numbers[most]}"
    evidence = f"{who} held {wording.size(own)}"
    if count:
        evidence += (
            f", its {wording.count(count, 'worker')} {wording.size(workers)} more, and their "
            f"queued batches {wording.size(batches)}"
        )
    if not count or workers + batches < own - TORCH_BYTES:
        return f"{evidence}.", LEAK if leaks else _SMALLER_RANK
    return f"{evidence}.", WORKERS_LEAK if leaks and workers > batches else _FEWER_BATCHES
