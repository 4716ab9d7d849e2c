"""A file in the journal's folder gets what a process can still say when none of our code runs.

After a native crash, `faulthandler` writes the signal and the stacks there. At an ordinary exit
the C library writes one byte, the exit status, which Python does not tell its exit handlers.
"""

import contextlib
import ctypes
import faulthandler
import os
import re
import signal
import threading
from pathlib import Path
from typing import NamedTuple

from otel_train.store.journal.descriptor import Descriptor

NAME = "last-words"
_MOST_BYTES = 1 << 20
_HIGH_DESCRIPTOR = 200
"""A program that closes all its files, as a daemon does, gives the low numbers to new ones."""
_LEFT = b"os._exit(0)"
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating": "SIGFPE",
    "Illegal instruction": "SIGILL",
}
CRASH_SIGNALS = tuple(_SIGNALS.values())
_CRASH = re.compile(rf"Fatal Python error: ({'|'.join(_SIGNALS)})")

_descriptor: Descriptor | None = None
"""Both writers keep this for good. It leads to the latest run's file, or to nowhere."""


class LastWords(NamedTuple):
    status: int
    """The exit status; negative for a signal."""
    stack: str
    """The frames of the thread that crashed, the outermost first."""
    native_thread: bool
    """That thread ran no Python, so `stack` is the main thread's."""
    changed_s: float
    abrupt: bool = False
    """It has ended well, but without shutting down."""


def prepare() -> None:
    """Set up both writers, once in a process. That touches no disk."""
    global _descriptor
    # faulthandler gives only the calling thread the spare stack that a stack overflow needs.
    in_main = threading.current_thread() is threading.main_thread()
    if _descriptor is not None or not in_main or os.name != "posix":
        return
    import fcntl

    try:
        with open(os.devnull, "wb") as nowhere:
            number = fcntl.fcntl(nowhere, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
    except OSError:  # `ulimit -n` allows no such number.
        return
    _descriptor = Descriptor(number)
    os.register_at_fork(after_in_child=release)
    if not faulthandler.is_enabled() and not _crashes_are_handled():
        faulthandler.enable(number)
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        # glibc calls `fputc(status, stream)`, and then flushes. Python is gone by that time.
        libc.fdopen.restype = ctypes.c_void_p
        if stream := libc.fdopen(number, b"w"):
            libc.on_exit(libc.fputc, ctypes.c_void_p(stream))


def keep_in(folder: Path) -> None:
    """Send this process's last words to that journal, or raise OSError."""
    _redirect(folder / NAME)


def release() -> None:
    """What happens to this process from now on is no part of a run."""
    with contextlib.suppress(OSError):
        _redirect(os.devnull)


def say_left() -> None:
    """The process is about to call `os._exit(0)`, which the C library does not see."""
    with contextlib.suppress(OSError):
        if _descriptor is not None and _descriptor.is_ours:
            os.write(_descriptor.number, _LEFT)


def read(folder: Path) -> LastWords | None:
    try:
        with open(folder / NAME, "rb") as file:
            data, changed_s = file.read(_MOST_BYTES), os.fstat(file.fileno()).st_mtime
    except OSError:
        return None
    if data == _LEFT:
        return LastWords(0, "", False, changed_s, abrupt=True)
    if len(data) == 1:
        return LastWords(data[0], "", False, changed_s)
    if (crash := _CRASH.match(text := data.decode(errors="replace"))) is None:
        return None
    threads = [each for each in text.split("\n\n") if "\n  File " in each]
    current = [each for each in threads if each.lstrip().startswith("Current thread")]
    # The newest thread is first, and so is each thread's innermost frame.
    lines = "".join((current or threads)[-1:]).splitlines()[::-1]
    stack = "\n".join(line for line in lines if line.startswith("  File "))
    return LastWords(-getattr(signal, _SIGNALS[crash[1]]), stack, not current, changed_s)


def _redirect(path: Path | str) -> None:
    global _descriptor
    if _descriptor is not None and _descriptor.is_ours:
        with open(path, "ab", buffering=0) as file:
            _descriptor = Descriptor(os.dup2(file.fileno(), _descriptor.number, inheritable=False))


def _crashes_are_handled() -> bool:
    """Say whether other code has a handler. A JVM, for one, needs its own to run at all."""
    numbers = [getattr(signal, name) for name in CRASH_SIGNALS]
    with contextlib.suppress(OSError):
        # Python does not know of the handlers that native code has set.
        if caught := re.search(rb"SigCgt:\s*(\w+)", Path("/proc/self/status").read_bytes()):
            return any(int(caught[1], 16) >> (number - 1) & 1 for number in numbers)
    return any(signal.getsignal(number) != signal.SIG_DFL for number in numbers)
