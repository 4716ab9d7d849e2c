"""Finds out, from inside a process, whether it ends with an error."""

import functools
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from otel_train.base.guard import contained
from otel_train.record.records import NotedExit


class ExitWatch:
    """Python tells its exit handlers of an uncaught exception, but not of the exit status."""

    def __init__(
        self, step: Callable[[], int | None], on_end: Callable[[BaseException | None], None]
    ) -> None:
        self._step, self._on_end = step, on_end
        self._exit: tuple[SystemExit, int | None] | None = None

    def noting(self, original: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
        @functools.wraps(original)
        def exit(*args: Any) -> NoReturn:
            if threading.current_thread() is threading.main_thread():
                noted = NotedExit(*args)
                with contained("noting an exit"):
                    noted.stack = _stack_text()
                self._exit = noted, self._step()
            original(*args)

        return exit

    def finish(self) -> None:
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        # If training went on after `sys.exit`, that was caught.
        if error is None and self._exit is not None and self._exit[1] == self._step():
            error = cause(self._exit[0])
        self._on_end(error)


def _stack_text() -> str:
    """Return the stack as a traceback would show it, after the exception that is being handled."""
    handled = traceback.format_exc() if sys.exc_info()[1] else ""
    return "".join([handled, "Traceback (most recent call last):\n", *traceback.format_stack()])


def cause(error: BaseException) -> BaseException | None:
    if not isinstance(error, SystemExit):
        return error
    if error.code in (0, None):
        return None
    # mp.spawn catches a rank's exception, hands it to the launcher, and exits.
    return error.__context__ if isinstance(error.__context__, Exception) else error
