"""Keeps a rank's connection to the job's store, and replaces it after an error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from otel_train.base.guard import warn_once
from otel_train.runtime.ranks import store as stores

WARN_AFTER_S = 20.0
"""The warning waits, as the store also goes when rank 0 ends a moment before the others."""
_LONGEST_PAUSE_S = 5.0
MUTE_S = 2.0
"""Nobody waits for a store that has not answered for this long."""


class Connection:
    """A connection belongs to one thread. Others may call `is_mute` and `interrupt`."""

    def __init__(self, store: Any, reconnect: Callable[[], Any]) -> None:
        self.store: Any = None
        """None from an error until `restore` succeeds, and after `close`."""
        self._reconnect: Callable[[], Any] | None = reconnect
        self._socket: int | None = None
        self._asked_s: float | None = None
        self._lost_s = self._retry_s = 0.0
        self._use(store)

    @property
    def retry_in_s(self) -> float | None:
        """When `restore` should be called; None if there is nothing to restore."""
        if self.store is not None or self._reconnect is None:
            return None
        return max(0.0, self._retry_s - time.monotonic())

    def is_mute(self) -> bool:
        """Whether the store has not answered for so long that nobody should wait for it."""
        return (asked_s := self._asked_s) is not None and time.monotonic() - asked_s > MUTE_S

    @contextmanager
    def asking(self) -> Iterator[None]:
        """Use `store` in this block. An error of the store ends the block, and is not raised."""
        self._asked_s = time.monotonic()
        try:
            yield
            self._lost_s = 0.0
        except RuntimeError:
            self.store = None
            self._plan_retry()
        finally:
            self._asked_s = None

    def drop_if_dead(self) -> None:
        """Asking a store that has gone would make torch print a stack trace in the user's log."""
        if self.store is not None and self._socket is not None and stores.has_hung_up(self._socket):
            self.store = None
            self._plan_retry()

    def restore(self) -> None:
        """Connect again, if the connection is lost and the time for the next try has come."""
        if (reconnect := self._reconnect) is None or self.retry_in_s != 0:
            return
        self._asked_s = time.monotonic()
        store, self._asked_s = reconnect(), None
        if store is not None:
            self._use(store)
            return
        self._plan_retry()
        if time.monotonic() - self._lost_s >= WARN_AFTER_S:
            warn_once(
                "lost store",
                "the job's store does not answer. Until it does, the merged metrics lack this "
                "rank, and only the report has the verdict on a hang",
            )

    def interrupt(self) -> None:
        """Make a request that waits raise, and never connect again."""
        self._reconnect = None
        held = self.store  # The socket stays ours while we hold the connection.
        if held is not None and self._socket is not None:
            stores.interrupt(self._socket)

    def close(self) -> None:
        self.store = self._reconnect = None

    def _use(self, store: Any) -> None:
        self._socket = stores.socket_of(store)
        self.store = store

    def _plan_retry(self) -> None:
        """The first try comes at once. Each pause is as long as the store has been lost."""
        now_s = time.monotonic()
        self._lost_s = self._lost_s or now_s
        pause_s = now_s - self._lost_s
        self._retry_s = now_s + (pause_s and min(max(pause_s, 0.1), _LONGEST_PAUSE_S))
