"""Settles this process's identity as late as it can, as the group may be made inside the loop."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from otel_train.base.background import Deadline
from otel_train.base.guard import warn_once
from otel_train.base.identity import Identity
from otel_train.base.settings import Settings
from otel_train.runtime.ranks import identity, store
from otel_train.runtime.ranks.meeting import Meeting

if TYPE_CHECKING:
    from otel_train.runtime.start import Start

Join = Callable[[Callable[[], tuple[Identity, Any]], Callable[[], Any]], None]
"""Calls its first argument in a thread that may block, and its second to replace the connection."""

_TURN_SHARE, _TURN_S = 16, 0.1
_CROWDED = (
    "with a limit of {:,} open files, the job's store has no room for our {:,} connections. So the "
    "metrics are rank 0's alone, and only the report compares ranks. Start with `ulimit -n {}`."
)


class Membership:
    """Fixes this process's rank in `begin`, and then agrees on the ids in the background."""

    def __init__(
        self,
        settings: Settings,
        ordinal: int,
        join: Join,
        on_settled: Callable[[Identity], None],
        start: "Start | None",
    ) -> None:
        """`ordinal` counts the runs that this process has had before."""
        self.proposed: Identity | None = None
        """`begin` sets this. Its ranks are final, but not its ids."""
        self.identity: Identity | None = None
        self.address: store.StoreAddress | None = None
        self.crowded = False
        """The store has no room for a lasting connection of ours."""
        self._settings, self._ordinal = settings, ordinal
        self._join, self._on_settled = join, on_settled
        self._start = start
        self._meeting: Meeting | None = None
        self._keeps_ids = False
        self._lock = threading.RLock()

    @property
    def rank(self) -> int:
        return (self.proposed or self._of_start() or identity.propose(self._settings)).rank

    def begin(self) -> Identity:
        """Fix the ranks, and the ids too if there is no store to ask."""
        with self._lock:
            if self.proposed is not None:
                return self.proposed
            self.address = address = store.find()
            self.proposed = self._propose()
            if address is None:
                self._settle_alone()
            self._join(self._agree, self._reconnect)
            return self.proposed

    def settle_within(self, timeout_s: float) -> None:
        """Have the ids by then, if need be without the other ranks."""
        self.begin()
        if not Deadline(timeout_s).wait_for(lambda: self.identity):
            self._settle_alone()

    def stand_in(self) -> Identity | None:
        """Return an identity for a rank that is stuck before it has met the others. None if the
        journal of its start-up tells that already."""
        if self._start is not None and not self._start.over:
            return None
        own = identity.propose(self._settings)
        if (meeting := Meeting.find(own, -1)) is not None:
            # A launch of its own, as it may get stuck twice. The reader joins those.
            own = replace(own, run_id=meeting.join(own, self._settings).run_id)
        return identity.from_scheduler(own, self._settings, -1)

    def end_launch(self, connection: Any) -> None:
        if self.identity is not None:
            identity.end_launch(self.identity, self._ordinal, connection)

    def _of_start(self) -> Identity | None:
        return self._start.adapt(self._settings) if self._start else None

    def _propose(self) -> Identity:
        """Keep the ids of the start-up, under which a peer may have died already."""
        if self._start is not None and (own := self._of_start()) is not None:
            self._keeps_ids = not self._start.over
            return own
        own = identity.propose(self._settings)
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "False":
            # Each launch has a store of its own, which cannot tell it the run.
            self._meeting = Meeting.of_torchrun(self._ordinal)
        return self._meeting.join(own, self._settings) if self._meeting else own

    def _agree(self) -> tuple[Identity, Any]:
        """Settle through the store, and return the connection too. It blocks."""
        connection = None
        if self.identity is None and self.address is not None and (proposed := self.proposed):
            needed, limit = store.files_needed(proposed.world_size), store.file_limit()
            self.crowded = needed > limit and self.address.shared is None
            if self.crowded:
                # We take turns to learn the ids, and then hang up.
                time.sleep(proposed.rank // max(1, limit // _TURN_SHARE) * _TURN_S)
                if proposed.rank == 0:
                    warn_once("alone", _CROWDED.format(limit, proposed.world_size, needed))
            try:
                connection = self._take_seat(self.address, proposed)
                connection = None if self.crowded else connection
            except RuntimeError:
                connection = None
                warn_once("store", "cannot reach the job's store, so this rank is traced alone")
        return self._settle_alone(), connection

    def _take_seat(self, address: store.StoreAddress, proposed: Identity) -> Any:
        """Settle the ids, with a second try if the first connection breaks, and return that."""
        try:
            connection = address.connect()
            agreed = identity.from_store(proposed, self._settings, self._ordinal, connection)
        except RuntimeError:
            if (connection := address.reconnect()) is None:
                raise
            agreed = identity.from_store(proposed, self._settings, self._ordinal, connection)
        self._settle(agreed)
        if self._meeting is not None:
            self._meeting.remember(agreed, self._settings)
        return connection

    def _reconnect(self) -> Any:
        """Return a new connection, or None. Another job's store may have taken the port."""
        if self.address is None or (own := self.identity) is None:
            return None
        return self.address.reconnect(lambda connection: identity.has_seat(connection, own))

    def _settle_alone(self) -> Identity:
        assert self.proposed is not None
        if self._keeps_ids:
            return self._settle(self.proposed)
        return self._settle(identity.from_scheduler(self.proposed, self._settings, self._ordinal))

    def _settle(self, settled: Identity) -> Identity:
        with self._lock:
            if self.identity is None:
                self._on_settled(settled)
                self.identity = settled
            return self.identity
