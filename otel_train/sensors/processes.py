"""These functions look at this process's threads, and at other processes of this machine."""

import contextlib
import hashlib
import multiprocessing.process
import os
import shutil
import socket
import subprocess
import sysconfig
import threading
import time
import traceback
from pathlib import Path
from types import FrameType

import orjson
import psutil

from otel_train.base.background import is_ours
from otel_train.sensors.autograd import calls_engine
from otel_train.sensors.frames import current_frames
from otel_train.sensors.places import MOST_FRAMES, frames_of, is_our_file

_SPY_S = 1.5


def mark(pid: int) -> str:
    """Return a name that no other process of any machine has, or has had. Its first word is the
    same for processes that can see each other. Without Linux's /proc it is empty."""
    with contextlib.suppress(OSError, psutil.Error, ValueError, OverflowError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        words = f"{boot} {os.readlink('/proc/self/ns/pid')} {socket.gethostname()}"
        machine, process = hashlib.sha256(words.encode()).hexdigest()[:12], psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return f"{machine} {process.create_time() - psutil.boot_time():.2f}"
    return ""


def exists(pid: int, its_mark: str) -> bool | None:
    """Return whether that process is still there, or None if it cannot be seen from here."""
    if not its_mark or its_mark.partition(" ")[0] != mark(os.getpid()).partition(" ")[0]:
        return None
    return mark(pid) == its_mark


def age_s() -> float:
    """Return this process's age. The system's own date of its start is rounded to a second."""
    if not hasattr(time, "CLOCK_BOOTTIME"):
        return max(0.0, time.time() - psutil.Process().create_time())
    after_boot_s = psutil.Process().create_time() - psutil.boot_time()
    return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - after_boot_s)


def children() -> list[int]:
    """Return the ids of the processes that `multiprocessing` has started: a loader's workers."""
    found = []
    # The public `active_children` would reap them, and psutil's would read every process's file.
    for child in multiprocessing.process._children.copy():  # type: ignore[attr-defined]
        with contextlib.suppress(ValueError):
            found.append(child.pid)
    return list(filter(None, found))


def own_stacks(first: threading.Thread) -> str:
    """Return the stacks of the user's threads. Autograd's leads, if `first` waits for it."""
    frames = current_frames()
    threads = [thread for thread in threading.enumerate() if not is_ours(thread)]
    threads.sort(key=lambda thread: thread is not first)
    named = [(thread.name, frames.get(thread.ident or 0)) for thread in threads]
    if (autograd := autograd_frame(frames.get(first.ident or 0))) is not None:
        named = [("autograd", autograd), *(each for each in named if each[1] is not autograd)]
    return "\n".join(f"Thread {name}:\n{formatted(frames_of(at))}" for name, at in named if at)


def autograd_frame(waiting: FrameType | None) -> FrameType | None:
    """Return where autograd's own thread stands, if `waiting` is a call of its engine.

    On a GPU that thread runs the hooks, custom functions and recomputation. Python has not
    started it, so `threading` knows it at most as a dummy.
    """
    if waiting is None or not calls_engine(waiting):
        return None
    started = {each.ident for each in threading.enumerate() if not each.name.startswith("Dummy-")}
    native = [frame for ident, frame in current_frames().items() if ident not in started]
    return min(native, key=calls_engine, default=None)


def cpu_s(thread: threading.Thread) -> float:
    """Return the processor time that a thread has used, or 0 if the system does not tell."""
    with contextlib.suppress(psutil.Error):
        found = (each for each in psutil.Process().threads() if each.id == thread.native_id)
        return float(sum(each.user_time + each.system_time for each in found))
    return 0.0


def stack_of(pid: int) -> str:
    """Return another process's main stack, without stopping it; "" without the right to read it."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if (spy := shutil.which("py-spy", path=folders)) is None:
        return ""
    command = [spy, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError):
        threads = orjson.loads(subprocess.run(command, capture_output=True, timeout=_SPY_S).stdout)
        # Without stopping the process, py-spy may not learn the system's ids. The oldest is last.
        main = next((each for each in threads if each["os_thread_id"] == pid), None)
        frames = (main or threads[-1])["frames"][:MOST_FRAMES][::-1] if threads else []
        return formatted([(each["filename"], each["line"], each["name"]) for each in frames])
    return ""


def formatted(frames: list[tuple[str, int, str]]) -> str:
    """Take file, line and function, the outermost first. The source is left out, as it may hold
    a credential."""
    theirs = [(*frame, "") for frame in frames if not is_our_file(frame[0])]
    return "".join(traceback.format_list(theirs))
