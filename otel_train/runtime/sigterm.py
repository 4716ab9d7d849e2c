"""Keeps the open spans of a process that SIGTERM is about to end.

A Python handler would not do. It cannot run while the main thread sits in a collective, so it would
turn a killable hang into an unkillable one, and code that looks at `signal.getsignal` would act
differently. Ours only leaves a mark. A thread looks for it, saves the spans, and ends the process.
A second signal, as a rank gets under Slurm and torchrun, only leaves the same mark again.
"""

import os
import signal
import threading
from collections.abc import Callable

from otel_train.runtime.background import start_thread
from otel_train.runtime.guard import contained
from otel_train.sensors import termination

PERIOD_S = 0.1
LONGEST_S = 3.0
"""Saving has a shorter limit of its own, but may get stuck on a dead disk or a full pipe."""


class Sigterm:
    """Active only while the default action is in force; the user's own handler replaces it."""

    def __init__(self, handler: termination.Handler, save: Callable[[], None] | None) -> None:
        self._handler, self._save = handler, save
        # A bare lock, as waiting for an Event costs several times more.
        self._open = threading.Lock()
        self._open.acquire()
        self._thread = start_thread("sigterm", self._wait)

    @classmethod
    def watch(cls, save: Callable[[], None]) -> "Sigterm | None":
        """Call `save` before SIGTERM ends the process. None if the signal is not ours to take."""
        global _active
        # The kernel spares process 1 of a container the default action, so it would not end.
        if os.getpid() == 1 or (handler := termination.handler()) is None:
            return None
        if _active is None:
            # The thread comes first: without it, the handler would swallow the signal.
            _active = cls(handler, save)
            if not handler.install():
                _active._end_thread()
        elif _active._save is None:
            _active._save = save
            handler.install()
        else:
            return None
        return _active

    def await_end(self) -> None:
        """If the signal has come, go no further: without us, the process would be dead by now."""
        if self._handler.has_run:
            self._thread.join()

    def close(self) -> None:
        # If the handler can still be reached, the thread stays to end the process.
        if self._handler.remove() or self._handler.has_run:
            self._end_thread()
        self._save = None

    def _end_thread(self) -> None:
        global _active
        _active = None
        self._open.release()
        # If the signal has come, this waits for the end that it would have brought.
        self._thread.join()

    def _wait(self) -> None:
        closed = False
        while not (closed or self._handler.has_run):
            closed = self._open.acquire(timeout=PERIOD_S)
        if self._handler.has_run:
            try:
                if (save := self._save) is not None:
                    _call_within(contained("saving the spans on SIGTERM")(save), LONGEST_S)
            finally:
                self._handler.terminate()


def _call_within(function: Callable[[], None], timeout_s: float) -> None:
    try:
        start_thread("saving", function).join(timeout_s)
    except RuntimeError:
        # Python 3.12 starts no thread during exit.
        function()


class _Forking(threading.local):
    mask: set[int | signal.Signals] | None = None


_active: Sigterm | None = None
_forking = _Forking()


def _before_fork() -> None:
    # Until the child has dropped our handler, nobody there would act on a SIGTERM.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM}) if _active else None


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    global _active
    _active, inherited = None, _active
    try:
        if inherited is not None:
            inherited._handler.clear()
            if not inherited._handler.remove():
                _active = Sigterm(inherited._handler, None)
    finally:
        _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
