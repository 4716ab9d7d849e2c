"""Measures the memory of a loader's workers, and of the batches that they have made ahead.

A forked worker shares its parent's pages, and copies each one that it touches. Its resident size
counts both alike, so it hides the copies. Its private size shows them, but to find it the kernel
goes through all of the worker's pages. So the workers are measured in turn, as time allows.
"""

import contextlib
import os
import re
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import psutil

from otel_train.base import schema
from otel_train.base.background import yield_gil

FIRST_CREDIT_S, SHARE_OF_A_CORE = 1.0, 0.002
"""The CPU time that measuring may take: at the start, and then as the run goes on."""
LONGEST_TURN_S = 0.05

_BATCH_FILE = re.compile(r"/dev/shm/torch_(\d+)_")
"""torch hands over a tensor in such a file, which has the id of the process that made it."""


class _Held(NamedTuple):
    private_bytes: int
    batches_bytes: int


class WorkerMemory:
    def __init__(self) -> None:
        self._held: dict[int, _Held] = {}
        """By process id, starting with the one that was measured longest ago."""
        self._credit_s, self._read_s = FIRST_CREDIT_S, time.monotonic()

    def read(self, workers: Collection[int], *, urgent: bool = False) -> dict[str, float]:
        """Return the sums, or nothing while a worker has never been measured."""
        before_s, self._read_s = self._read_s, time.monotonic()
        earned_s = (self._read_s - before_s) * SHARE_OF_A_CORE
        self._credit_s = min(self._credit_s + earned_s, FIRST_CREDIT_S)
        # The rank holds the batches that have arrived before their turn.
        pids = {*workers, os.getpid()} if workers else set()
        self._held = held = {pid: each for pid, each in self._held.items() if pid in pids}
        started_s = time.thread_time()
        allowed_s = LONGEST_TURN_S if urgent else min(self._credit_s, LONGEST_TURN_S)
        for pid in [*pids - held.keys(), *held]:
            if time.thread_time() - started_s >= allowed_s:
                break
            held.pop(pid, None)
            with contextlib.suppress(psutil.AccessDenied):
                private_bytes = _private_bytes(pid) if pid in workers else 0
                held[pid] = _Held(private_bytes, _batches_bytes(pid, workers))
        self._credit_s -= time.thread_time() - started_s
        if len(held) < len(pids):
            return {}
        return {
            schema.HOST_WORKERS_MEMORY: sum(each.private_bytes for each in held.values()),
            schema.HOST_BATCHES_MEMORY: sum(each.batches_bytes for each in held.values()),
        }


def _private_bytes(pid: int) -> int:
    try:
        return int(psutil.Process(pid).memory_full_info().uss)
    except psutil.NoSuchProcess:
        return 0


def _batches_bytes(holder: int, workers: Collection[int]) -> int:
    """Return the size of the workers' tensors that this process holds. Only Linux says."""
    sizes = {}
    # With the sharing strategy `file_system`, the files keep their names and are not held open.
    named = Path("/dev/shm").glob(f"torch_{holder}_*")
    with contextlib.suppress(OSError):
        for file in (*Path(f"/proc/{holder}/fd").iterdir(), *named):
            yield_gil()
            with contextlib.suppress(OSError):
                name = os.readlink(file) if file.name.isdigit() else str(file)
                if (found := _BATCH_FILE.match(name)) and int(found[1]) in workers:
                    sizes[name] = file.stat().st_size
    return sum(sizes.values())
