"""Finds out, from inside a process, whether it ends with an error."""

import builtins
import dis
import functools
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from otel_train.base.guard import contained
from otel_train.record.records import NotedExit


class ExitWatch:
    """Python tells its exit handlers of an uncaught exception, but not of the exit status."""

    def __init__(
        self, step: Callable[[], int | None], on_end: Callable[[BaseException | None], None]
    ) -> None:
        self._step, self._on_end = step, on_end
        self._exit: tuple[SystemExit, int | None, FrameType] | None = None

    def install(self) -> None:
        for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
            if hasattr(module, name):
                noting = self._noting(getattr(module, name))
                noting.__module__, noting.__qualname__ = module.__name__, name  # For `pickle`.
                setattr(module, name, noting)

    def _noting(self, original: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
        @functools.wraps(original)
        def exit(*args: Any, **kwargs: Any) -> NoReturn:
            # In an exit handler the main thread counts as ended, and Python ignores the exit.
            if threading.current_thread() is (main := threading.main_thread()) and main.is_alive():
                noted = NotedExit(*args, *kwargs.values())
                with contained("noting an exit"):
                    noted.stack = _stack_text()
                *_, (program, _) = traceback.walk_stack(sys._getframe())
                self._exit = noted, self._step(), program
            original(*args, **kwargs)

        return exit

    def finish(self) -> None:
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if error is None and self._exit is not None:
            noted, step, program = self._exit
            was_caught = step != self._step() or _has_returned(program)
            error = None if was_caught else cause(noted)
        self._on_end(error)


def _has_returned(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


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
