"""Reads the memory and the CPU of a rank and its workers, in the background."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from otel_train.base import schema
from otel_train.base.background import Background, JobThread, is_ours, yield_gil
from otel_train.sensors import processes
from otel_train.sensors.cgroups import LITTLE_BYTES, Limits
from otel_train.sensors.worker_memory import WorkerMemory

SHORTEST_PERIOD_S, LONGEST_PERIOD_S = 0.25, 5.0
READINGS_PER_AGE = 20
_BUSY_SHARE = 0.1
_STEEP_FALL = 0.25
_CLOSER = 3
"""Near the limit of memory, the readings come this many times as often."""


@dataclass(frozen=True, slots=True)
class HostReading:
    since_ns: int
    taken_ns: int
    values: dict[str, float]
    """By the names of `schema.HOST_READINGS`. One that this system does not have is absent."""
    runs_out: bool = False
    """The free memory has just fallen steeply, so this may be the last reading before a kill."""


class HostSensors(Background):
    """Reads often in a young run and seldom in an old one, once `watch` has been called."""

    def __init__(self, thread: JobThread, on_reading: Callable[[HostReading], None]) -> None:
        self._on_reading = on_reading
        self._training_thread: int | None = None
        self._born_s = self._cpu_s = 0.0
        self._limits: Limits | None = None
        self._process = psutil.Process()
        self._worker_memory = WorkerMemory()
        self._read_ns = self._free_bytes = 0
        self._threads: dict[tuple[int, int], tuple[int, int]] = {}
        super().__init__(thread, self._sample)

    def watch(self, native_thread_id: int | None) -> None:
        """Start reading, for the training thread with this id. Later calls do nothing."""
        if self._training_thread is None:
            self._training_thread, self._born_s = native_thread_id, time.monotonic()
            self.wake()

    def _sample(self) -> None:
        age_s = time.monotonic() - self._born_s
        self._limits = limits = self._limits or Limits()
        free_before, self._free_bytes = self._free_bytes, limits.free_bytes()
        is_steep = self._free_bytes < (1 - _STEEP_FALL) * free_before
        runs_out = is_steep or self._free_bytes < LITTLE_BYTES <= free_before
        if runs_out:
            # First, as the kill may come before the rest is read.
            now_ns = time.perf_counter_ns()
            free = {schema.HOST_MEMORY_FREE: float(self._free_bytes)}
            self._on_reading(HostReading(now_ns, now_ns, free, runs_out))
        period_s = 0 if runs_out else age_s / READINGS_PER_AGE
        self.period_s = min(max(period_s, SHORTEST_PERIOD_S), LONGEST_PERIOD_S)
        if self._free_bytes < 2 * LITTLE_BYTES:
            self.period_s /= _CLOSER
        workers, own = _workers(), self._process
        since_ns, self._read_ns = self._read_ns, time.perf_counter_ns()
        values = self._cpu(own.pid, workers, self._read_ns - since_ns) | {
            schema.HOST_MEMORY: own.memory_info().rss,
            schema.HOST_MEMORY_FREE: self._free_bytes,
            schema.HOST_WORKERS: len(workers),
            schema.HOST_CORES: limits.cores(),
        }
        values |= self._worker_memory.read(workers, urgent=runs_out)
        if since_ns:
            self._on_reading(HostReading(since_ns, self._read_ns, values, runs_out))

    def _cpu(self, own: int, workers: list[int], elapsed_ns: int) -> dict[str, float]:
        # Our threads run only for moments, but on a crowded host they wait for long.
        ours = {thread.native_id for thread in threading.enumerate() if is_ours(thread)}
        before, self._threads = self._threads, _scheduled_ns([own, *workers], without=ours)
        before_s, self._cpu_s = self._cpu_s, time.process_time()
        own_cores = (self._cpu_s - before_s) * 1e9 / elapsed_ns
        if not self._threads:
            return {schema.HOST_CPU: own_cores}
        ran, waited = {}, {}
        for key, (ran_ns, waited_ns) in self._threads.items():
            ran_before_ns, waited_before_ns = before.get(key, (0, 0))
            ran[key] = max(0, ran_ns - ran_before_ns) / elapsed_ns
            waited[key] = max(0, waited_ns - waited_before_ns) / elapsed_ns
        workers_ran = sum(share for (pid, _), share in ran.items() if pid != own)
        workers_waited = sum(share for (pid, _), share in waited.items() if pid != own)
        busy = sum(ran[key] + waited[key] >= _BUSY_SHARE for key in ran)
        return {
            schema.HOST_CPU: own_cores + workers_ran,
            schema.HOST_CPU_WAIT: min(1.0, waited.get((own, self._training_thread or 0), 0.0)),
            schema.HOST_WORKERS_WAIT: min(1.0, workers_waited / max(1, len(workers))),
            schema.HOST_THREADS: busy,
        }


def _workers() -> list[int]:
    """Return the ids of the living children that `multiprocessing` has started."""
    found = []
    for pid in processes.children():
        with contextlib.suppress(psutil.Error):
            if psutil.Process(pid).memory_info().rss:
                found.append(pid)
    return found


def _scheduled_ns(
    pids: list[int], without: set[int | None]
) -> dict[tuple[int, int], tuple[int, int]]:
    """Return how long each thread has run, and has waited for a core. Only Linux says."""
    found = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            for thread in set(map(int, os.listdir(f"/proc/{pid}/task"))) - without:
                yield_gil()
                path = f"/proc/{pid}/task/{thread}/schedstat"
                with contextlib.suppress(OSError, ValueError), open(path, "rb", 0) as file:
                    ran_ns, waited_ns, _ = file.read(100).split()
                    found[pid, thread] = int(ran_ns), int(waited_ns)
    return found
