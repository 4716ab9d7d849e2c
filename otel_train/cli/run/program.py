"""Runs a command that is no script for this Python, as a child that gets our signals."""

import os
import signal
import subprocess
import sys

from otel_train.cli.run import launch

_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_FROM_THE_KEYBOARD = ("SIGINT", "SIGQUIT")


def run_program(command: list[str]) -> int:
    """Return its exit status, as a shell would."""
    child = subprocess.Popen(command, close_fds=False)

    def pass_on(number: int, frame: object) -> None:
        if number in (signal.SIGINT, signal.SIGTERM):
            launch.hurry()
        # A terminal sends these to the child too, and many programs take a second one as "kill".
        if signal.Signals(number).name not in _FROM_THE_KEYBOARD or not _has_the_keyboard():
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    before = {number: signal.signal(number, pass_on) for number in numbers}
    status = child.wait()
    for number, handler in before.items():
        signal.signal(number, handler)
    if status == 0 and not launch.has_runs():
        print("otel-train: nothing was traced: no process trained with torch", file=sys.stderr)
    return status if status >= 0 else 128 - status


def _has_the_keyboard() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
