"""Finds the child processes that a stuck thread waits for, and reads their stacks if it may."""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

import psutil

from otel_train.base.background import Deadline
from otel_train.sensors import processes
from otel_train.sensors.places import Place

MOST_CHILDREN = 4
_READING_S = 0.7
"""No further stack is read after this time, as the other ranks wait for this rank's answer."""
_WAITERS = ("threading.py", "selectors.py")
_IN_POOL = re.compile(r"[/\\](multiprocessing|concurrent[/\\]futures)[/\\]")
_IDLE = re.compile(r'multiprocessing[/\\]queues\.py", line \d+, in (\w+\.)?get\n|serve_forever\n')
_HELPERS = re.compile(r"multiprocessing\.(resource_tracker|forkserver)|wandb-core|compile_worker")


class Awaited(NamedTuple):
    children: tuple[tuple[int, str], ...] = ()
    """The id and the program's name of each. Its arguments could hold a credential."""
    stack: str = ""
    place: Place | None = None
    busy: bool = False
    """Whether it is known to be at work."""


def awaited(files: list[str], thread_id: int | None, workers: set[int]) -> Awaited:
    """Take the files of a thread's stack, the innermost last, and the loaders' `workers`."""
    pooled = processes.children()
    caller = next((each for each in reversed(files) if Path(each).name not in _WAITERS), "")
    if _IN_POOL.search(caller):
        return read([pid for pid in sorted(pooled, reverse=True) if pid not in workers])
    if Path(caller).name == "subprocess.py" or _waits_in_kernel(thread_id):
        return read(_newest_command(pooled))
    return Awaited()


def read(pids: list[int], having: str = "") -> Awaited:
    """Return the first of these processes that has work, and `having` in its stack. If there is
    none, return those whose stacks cannot be read."""
    unread, deadline = [], Deadline(_READING_S)
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            if (process := psutil.Process(pid)).status() == psutil.STATUS_ZOMBIE:
                continue
            stack = processes.stack_of(pid) if deadline.left_s else ""
            if not stack:
                unread.append((pid, process.name()))
            elif having in stack and not _IDLE.search(stack):
                return Awaited(((pid, process.name()),), stack)
    return Awaited(tuple(unread[:MOST_CHILDREN]))


def kill(pids: list[int]) -> None:
    """Kill those of these processes that are still descendants of this one."""
    for child in psutil.Process().children(recursive=True) if pids else ():
        if child.pid in pids:
            with contextlib.suppress(psutil.Error):
                child.kill()


def _waits_in_kernel(thread_id: int | None) -> bool:
    """`os.system`, `os.wait` and a read from a pipe have no frames, but Linux names the wait."""
    with contextlib.suppress(OSError):
        wait = Path(f"/proc/self/task/{thread_id}/wchan").read_text()
        return wait == "do_wait" or wait.endswith("pipe_read")
    return False


def _newest_command(pooled: list[int]) -> list[int]:
    """Return the child that was started last and its descendants, the newest first: a shell or
    a build tool only waits for those."""
    with contextlib.suppress(psutil.Error):
        for child in sorted(psutil.Process().children(), key=_birth, reverse=True):
            if child.pid in pooled or child.status() == psutil.STATUS_ZOMBIE:
                continue
            if not _HELPERS.search(" ".join(child.cmdline())):
                family = sorted([child, *child.children(recursive=True)], key=_birth, reverse=True)
                return [each.pid for each in family]
    return []


def _birth(process: psutil.Process) -> tuple[float, int]:
    return process.create_time(), process.pid
