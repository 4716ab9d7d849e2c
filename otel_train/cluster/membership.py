"""Settles who this process is, as late as it can: people make the process group inside the loop."""

import threading
from collections.abc import Callable
from typing import Any

from otel_train.cluster import identity, store
from otel_train.cluster.identity import Identity
from otel_train.runtime.guard import warn_once
from otel_train.settings import Settings


class Membership:
    def __init__(
        self, settings: Settings, ordinal: int, on_settled: Callable[[Identity], None]
    ) -> None:
        """`ordinal` counts the runs that this process has had before."""
        self.proposed: Identity | None = None
        """Set by `begin`. Its ranks are final, but not its ids."""
        self.identity: Identity | None = None
        self.address: store.StoreAddress | None = None
        self._settings = settings
        self._ordinal = ordinal
        self._on_settled = on_settled
        self._lock = threading.RLock()

    def begin(self) -> bool:
        """Fix the ranks, and the ids too if there is no store to ask. False the second time."""
        with self._lock:
            if self.proposed is not None:
                return False
            self.address = store.find()
            self.proposed = identity.propose(self._settings)
            if self.address is None:
                self.settle_alone()
            return True

    def agree(self) -> tuple[Identity, Any]:
        """Settle through the store, and return the connection too. It blocks."""
        connection = None
        if self.identity is None and self.address is not None and self.proposed is not None:
            try:
                connection = self.address.connect()
                agreed = identity.from_store(
                    self.proposed, self._settings, self._ordinal, connection
                )
                self._settle(agreed)
            except RuntimeError:
                connection = None
                warn_once("store", "cannot reach the job's store, so this rank is traced alone")
        return self.settle_alone(), connection

    def settle_alone(self) -> Identity:
        proposed = self.proposed or identity.propose(self._settings)
        return self._settle(identity.from_scheduler(proposed, self._settings, self._ordinal))

    def _settle(self, settled: Identity) -> Identity:
        with self._lock:
            if self.identity is None:
                self._on_settled(settled)
                self.identity = settled
            return self.identity
