"""Runs a command that is no script for this Python, as a child that gets our signals."""

import contextlib
import errno
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections import deque

from otel_train.base.background import signals_blocked
from otel_train.cli.run import launch

_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_POLL_S = 0.05


def run_program(command: list[str]) -> int:
    """Return its exit status, or die of the signal that it has died of."""
    numbers = [getattr(signal, name) for name in _PASSED_ON]
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    idle_child, received = _IdleChild(numbers), deque[int]()
    before = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    try:
        child = _start(command)
        while (status := child.poll()) is None:
            time.sleep(_POLL_S)
            # Many programs take a second signal as "stop at once".
            if received and not idle_child.also_got(number := received.popleft()):
                child.send_signal(number)
    finally:
        idle_child.close()
        for number, handler in before.items():
            signal.signal(number, handler)
    launch.note_command_exit(child.pid, status)
    if status == 0 and not launch.has_runs():
        print("otel-train: nothing was traced: no process trained with torch", file=sys.stderr)
    launch.conclude()
    if -status in (signal.SIGINT, signal.SIGTERM):
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status if status >= 0 else 128 - status


def _start(command: list[str]) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(command, close_fds=False)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        # As a shell does with a script that has no `#!` line.
        return subprocess.Popen(["/bin/sh", *command], close_fds=False)


class _IdleChild:
    """An idle child that shows whether a signal was sent to the whole job.

    A terminal or a scheduler does that. The command then has the signal already.
    """

    def __init__(self, numbers: list[int]) -> None:
        self._line, theirs = multiprocessing.Pipe()
        with signals_blocked(numbers):
            self._pid = os.fork()
            if not self._pid:
                self._line.close()
                with contextlib.suppress(EOFError, OSError):
                    while number := theirs.recv():
                        time.sleep(_POLL_S)
                        theirs.send(number in signal.sigpending() and signal.sigwait([number]))
                os._exit(0)
        theirs.close()

    def also_got(self, number: int) -> bool:
        with contextlib.suppress(EOFError, OSError):
            self._line.send(number)
            return bool(self._line.recv())
        return False

    def close(self) -> None:
        self._line.close()
        os.waitpid(self._pid, 0)
