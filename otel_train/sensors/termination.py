"""A handler for SIGTERM that only leaves a mark, and that Python does not know of.

A handler may interrupt any code, so it must take no lock and read no stack. That rules out a ctypes
callback, which takes the GIL, and `faulthandler`, which the user may also want for this signal. The
C library's `l64a` fits: it spells the number that it is given, here the signal's, into a static
buffer, and does nothing else. The mark also outlasts a handler that chains to ours and then puts
itself back, as `faulthandler`'s does.
"""

import ctypes
import functools
import os
import signal

_SIGTERM = int(signal.SIGTERM)
_MARK = b"D"
"""15, in the digits that POSIX gives `l64a`."""
_ACTION_WORDS = 64
"""More than any system's `struct sigaction`, whose first word is the handler."""


class Handler:
    def __init__(self, libc: ctypes.CDLL) -> None:
        self._libc = libc
        libc.l64a.argtypes, libc.l64a.restype = [ctypes.c_long], ctypes.c_void_p
        libc.signal.argtypes = [ctypes.c_int, ctypes.c_void_p]
        self._address = ctypes.cast(libc.l64a, ctypes.c_void_p).value
        self._buffer = (ctypes.c_char * (len(_MARK) + 1)).from_address(libc.l64a(1))

    @property
    def has_run(self) -> bool:
        return self._buffer.value == _MARK

    def clear(self) -> None:
        # Not 0, for which some C libraries leave the buffer alone.
        self._libc.l64a(1)

    def install(self) -> bool:
        """Take the place of the default action, and of nothing else. Return whether it has it."""
        if self._current() is None:
            self._libc.signal(_SIGTERM, self._address)
        return self._current() == self._address

    def remove(self) -> bool:
        """Return False if a handler in C has replaced ours: it may call ours, or put it back."""
        if self._current() == self._address:
            self._libc.signal(_SIGTERM, None)
        return self._current() is None or signal.getsignal(_SIGTERM) is not signal.SIG_DFL

    def terminate(self) -> None:
        """Die of the signal, as the process would have without us."""
        self._libc.signal(_SIGTERM, None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {_SIGTERM})
        signal.raise_signal(_SIGTERM)

    def _current(self) -> int | None:
        """The address of the handler in force; None for the default action."""
        action = (ctypes.c_void_p * _ACTION_WORDS)()
        self._libc.sigaction(_SIGTERM, None, action)
        address: int | None = action[0]
        return address


@functools.cache
def handler() -> Handler | None:
    """The process's one handler, which is not yet installed. None on a system without it."""
    if os.name != "posix" or not hasattr(libc := ctypes.PyDLL(None), "l64a"):
        return None
    return Handler(libc)


def has_come() -> bool:
    """Whether the process has had a SIGTERM, of which it is about to die."""
    return (ours := handler()) is not None and ours.has_run
