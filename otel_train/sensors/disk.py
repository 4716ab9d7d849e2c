"""A disk may be slow, so it is asked from a thread for which nobody has to wait long."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

from otel_train.base.background import start_thread
from otel_train.base.guard import contained

T = TypeVar("T")

_NAME = "disk"
_MAX_THREADS = 4


class Lookup(Generic[T]):
    """A lookup calls `read` once. Its result is None if that fails, or too many are stuck."""

    def __init__(self, read: Callable[[], T | None]) -> None:
        self.future: Future[T | None] = Future()
        self._read, self._asked_s = read, time.monotonic()
        if _running() < _MAX_THREADS:
            # Python 3.12 starts no thread during exit.
            with contextlib.suppress(RuntimeError):
                start_thread(_NAME, self._run)
                return
        self.future.set_result(None)

    def result(self, within_s: float) -> T | None:
        """Wait until `within_s` after the start at most, so that several waits do not add up."""
        wait([self.future], max(0.0, self._asked_s + within_s - time.monotonic()))
        return self.future.result() if self.future.done() else None

    def _run(self) -> None:
        found = None
        with contained("reading from the disk"), contextlib.suppress(OSError):
            found = self._read()
        self.future.set_result(found)


def _running() -> int:
    return sum(thread.name == f"otel_train-{_NAME}" for thread in threading.enumerate())
