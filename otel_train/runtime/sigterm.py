"""Keeps the open spans of a process that SIGTERM is about to end.

A Python handler would not do. It cannot run while the main thread sits in a collective, so it would
turn a killable hang into an unkillable one, and code that looks at `signal.getsignal` would act
differently. `faulthandler` installs a C handler that Python does not see, and all it does is write
to a file: here a pipe, which wakes our thread. That saves the spans and sends the signal again.
"""

import ctypes
import faulthandler
import os
import signal
import threading
from collections.abc import Callable

from otel_train.runtime.guard import contained

_CLOSE = b"\0"


class Sigterm:
    """Active only while the default action is in force; the user's own handler replaces it."""

    def __init__(self, save: Callable[[], None]) -> None:
        global _active
        self._save = save
        self._libc = ctypes.PyDLL(None)
        self._reading, self._writing = os.pipe()
        # A full pipe must not stop the thread that happens to run the handler.
        os.set_blocking(self._writing, False)
        self._thread = threading.Thread(target=self._wait, name="otel_train-sigterm", daemon=True)
        self._thread.start()
        faulthandler.register(signal.SIGTERM, self._writing, all_threads=True)
        _active = self

    @staticmethod
    def applies() -> bool:
        default = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        # The kernel spares process 1 of a container the default action, so it would not end.
        return default and hasattr(faulthandler, "register") and os.getpid() != 1 and not _active

    def close(self) -> None:
        self._unregister()
        os.write(self._writing, _CLOSE)
        # If the signal has come, this waits for the end that it would have brought.
        self._thread.join()
        self._close_pipe()

    def _wait(self) -> None:
        if os.read(self._reading, 1) != _CLOSE:
            # Under Slurm a rank gets the signal twice, from Slurm and from torchrun. The second
            # must neither end the saving nor make faulthandler read the stacks of threads that are
            # now busy, which can crash. So it gets a C function that does nothing.
            self._libc.signal(int(signal.SIGTERM), self._libc.getpid)
            with contained("saving the spans on SIGTERM"):
                self._save()
            faulthandler.unregister(signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGTERM)

    def _unregister(self) -> None:
        global _active
        _active = None
        users = signal.getsignal(signal.SIGTERM)
        if users is signal.SIG_DFL:
            faulthandler.unregister(signal.SIGTERM)
        elif threading.current_thread() is threading.main_thread():
            # Unregistering brings back the default action, over the handler that came after ours.
            faulthandler.unregister(signal.SIGTERM)
            signal.signal(signal.SIGTERM, users)

    def _close_pipe(self) -> None:
        os.close(self._reading)
        os.close(self._writing)


_active: Sigterm | None = None
_forking = threading.local()


def _before_fork() -> None:
    # Until the child has dropped our handler, its SIGTERM would go down the parent's pipe.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM}) if _active else None


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    if (inherited := _active) is not None:
        inherited._unregister()
        inherited._close_pipe()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
