"""Describes each run below a folder, from the same report that `otel-train report` shows."""

import contextlib
import math
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from datetime import datetime
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from otel_train.base.background import signals_blocked, start_thread
from otel_train.diagnose.failures import progress
from otel_train.diagnose.failures.hangs import find_hangs
from otel_train.diagnose.table.goodput import USEFUL
from otel_train.store.journal.locations import later_runs
from otel_train.store.journal.reader import by_run, folders_below
from otel_train.store.journal.segments import Unreadable
from otel_train.store.reader.run import Reader
from otel_train.store.reader.stored import Input
from otel_train.views import verdict
from otel_train.views.fleet.cache import Cache, journals_key
from otel_train.views.fleet.hosts import blames_by_host
from otel_train.views.summary import RunReport

MOST_WAITING = 64
"""This many runs wait together for a sign of life. Each holds a file open."""
MOST_WORKERS, RUNS_PER_WORKER = 8, 16
"""With fewer runs for each, a process costs more than it saves."""
_UNREADABLE = {
    "state": progress.UNKNOWN,
    **dict.fromkeys(("run_name", "start", "seconds", "world_size", "iterations", "launches")),
    **dict.fromkeys(("status", "headline", "step_seconds", "lost_device_hours", "hosts")),
}

Fields = dict[str, Any]
Warn = Callable[[Unreadable], None]


def list_runs(path: Path, warn: Warn) -> list[Fields]:
    """Return the runs below `path`, the newest first. A run brings those of its later models."""
    paths = [path, *later_runs(path)]
    found = by_run(folder for each in paths for folder in folders_below(each))
    cache = Cache(path)
    before = cache.read()
    # The keys come first, so that a file that changes while it is read gets another key next time.
    keys = {run_id: journals_key(journals) for run_id, journals in found.items()}
    kept = {key: before[key] for key in keys.values() if key and key in before}
    try:
        new = {run_id: found[run_id] for run_id, key in keys.items() if key and key not in kept}
        kept.update((keys[run_id] or "", fields) for run_id, fields in _in_parallel(new) if fields)
        described = {run_id: kept[key] for run_id, key in keys.items() if key and key in kept}
        unread = {run_id: each for run_id, each in found.items() if run_id not in described}
        for run_id, reader in _readers(unread, warn):
            try:
                described[run_id] = _describe(RunReport(reader.settled_run()))
                if reader.is_final and (key := keys[run_id]):
                    kept[key] = described[run_id]
            except Unreadable as error:
                warn(error)
            finally:
                reader.close()
    finally:
        if kept.keys() != before.keys():
            cache.write(kept)
    return [_listed(k, v[0].parent, described.get(k, _UNREADABLE)) for k, v in found.items()]


def _in_parallel(found: dict[str, list[Path]]) -> Iterator[tuple[str, Fields | None]]:
    """Describe the runs that have ended, on all cores. What this leaves out is read afterwards."""
    # Only Linux has this call, and only there is a fork safe.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    if (workers := min(cores, MOST_WORKERS, len(found) // RUNS_PER_WORKER)) < 2:
        return
    fork = multiprocessing.get_context("fork")
    theirs, ours = fork.Pipe(duplex=False)
    # A container may have no semaphores, and a worker may run out of memory.
    with (
        contextlib.suppress(OSError, NotImplementedError, BrokenExecutor),
        theirs,
        ProcessPoolExecutor(workers, fork, _start_worker, (theirs, ours)) as pool,
        ours,
    ):
        # The workers start here. One that took Ctrl-C would print a traceback.
        with signals_blocked([signal.SIGINT]):
            results = {run_id: pool.submit(_if_final, run_id, found[run_id]) for run_id in found}
        yield from ((run_id, result.result()) for run_id, result in results.items())


def _start_worker(own_end: Connection, commands_end: Connection) -> None:
    """Make the worker end when the command closes its end of the pipe, or dies."""

    def follow_command() -> None:
        own_end.poll(None)
        os._exit(0)

    commands_end.close()
    start_thread("command", follow_command)


def _if_final(run_id: str, journals: list[Path]) -> Fields | None:
    reader = Reader(Input(str(journals[0].parent), journals), run_id)
    with contextlib.suppress(Unreadable), contextlib.closing(reader):
        reader.read()
        if reader.is_final:
            return _describe(RunReport(reader.settled_run()))
    return None


def _readers(found: dict[str, list[Path]], warn: Warn) -> Iterator[tuple[str, Reader]]:
    """Yield a reader for each run. Those that must wait come last, so their waits overlap."""
    waiting: deque[tuple[str, Reader]] = deque()
    for run_id, journals in found.items():
        reader = Reader(Input(str(journals[0].parent), journals), run_id)
        try:
            reader.read()
        except Unreadable as error:
            warn(error)
            reader.close()
            continue
        if reader.waiting:
            waiting.append((run_id, reader))
        else:
            yield run_id, reader
        if len(waiting) > MOST_WAITING:
            yield waiting.popleft()
    yield from waiting


def _describe(summary: RunReport) -> Fields:
    launches, said = summary.run.launches, verdict.statements(summary)
    hangs = [find_hangs(each.alarms, each.progress, each.world_size) for each in launches]
    start_s, end_s, lost_s = min(each.time.start_s for each in launches), -math.inf, 0.0
    for launch, own in zip(launches, hangs, strict=True):
        # One process may hold several launches. Between launches, the devices may have been free.
        since_s, end_s = max(launch.time.start_s, end_s), max(launch.time.end_s, end_s)
        if not all(hang.ended for hang in own):
            # The table ends with the last step, and the job held its devices for longer.
            end_s = max(end_s, *(each.written_s for each in launch.progress.values()))
        lost_s += launch.world_size * max(0.0, end_s - since_s - launch.time.parts.get(USEFUL, 0))
    return {
        "state": summary.state,
        "run_name": summary.run.name,
        "start": start_s,
        "seconds": end_s - start_s,
        "world_size": summary.world_size,
        "iterations": summary.iterations,
        "launches": len(launches),
        "status": verdict.status(said),
        "headline": said[0].headline,
        "step_seconds": summary.table.step_s if summary.table.means else None,
        "lost_device_hours": lost_s / 3600,
        "hosts": blames_by_host(summary, hangs),
    }


def _listed(run_id: str, folder: Path, fields: Fields) -> Fields:
    """Add what can change while the journals stay the same: the owner and the time zone."""
    listed = {"run_id": run_id, "path": str(folder), "owner": _owner(folder), **fields}
    if fields["start"] is not None:
        start = datetime.fromtimestamp(fields["start"]).astimezone()
        listed["start"] = start.isoformat(timespec="seconds")
    return listed


def _owner(folder: Path) -> str | None:
    with contextlib.suppress(OSError):
        try:
            return folder.owner()
        except KeyError:  # A container's user may have no name.
            return str(folder.stat().st_uid)
    return None
