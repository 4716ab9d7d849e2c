"""Lets stalled ranks report to each other through the job's store. Each call may block."""

import secrets
import time
from typing import Any, NamedTuple

from otel_train.base.identity import Identity
from otel_train.runtime.ranks.identity import Seat, seats

PATIENCE_S = 2.5
"""A rank looks for a roll call once a second, and then needs a moment to answer."""
_POLL_S = 0.1


class Answers(NamedTuple):
    by_rank: dict[int, bytes]
    seats: dict[int, Seat]
    """The seats of all ranks that have ever joined this launch."""


class RollCall:
    """The first rank whose watchdog fires calls the roll, and gets the others' answers."""

    def __init__(self, identity: Identity) -> None:
        self.call = ""
        """The name of the open roll call, as of the last look; empty if there is none."""
        self.activity: int | None = None
        """A counter that a rank raises while it does something slow that the others wait for."""
        self.ending = ""
        """The name of the roll call whose ranks are to exit, as of the last look."""
        self._identity, self._prefix = identity, f"{identity.launch_id}/roll"
        self._own = ""

    def listen(self, store: Any) -> None:
        self.activity = store.add(f"{self._prefix}/activity", 0)
        self.call = store.compare_set(self._prefix, "", "").decode()

    def say_busy(self, store: Any) -> None:
        store.add(f"{self._prefix}/activity", 1)

    @property
    def is_own(self) -> bool:
        return self.call == self._own != ""

    def answer(self, store: Any, text: bytes, *, may_open: bool) -> None:
        """Answer the open roll call, if there is one or this rank may open it."""
        proposed, rank = secrets.token_hex(4) * may_open, self._identity.rank
        self.call = store.compare_set(self._prefix, "", proposed).decode()
        if self.call:
            self._own = proposed if self.call == proposed else self._own
            store.set(f"{self._prefix}/{rank}", text)
            store.append(f"{self._prefix}/call/{self.call}", f"{rank} ")

    def gather(self, store: Any) -> Answers:
        end_s, identity = time.monotonic() + PATIENCE_S, self._identity
        while True:
            ranks = sorted(set(map(int, store.get(f"{self._prefix}/call/{self._own}").split())))
            if len(ranks) == identity.world_size or time.monotonic() > end_s:
                break
            time.sleep(_POLL_S)
        texts = store.multi_get([f"{self._prefix}/{rank}" for rank in ranks])
        return Answers(dict(zip(ranks, texts, strict=True)), seats(store, identity))

    def say_stored(self, store: Any) -> None:
        """Tell the rank that has called the roll that this rank's alarm would outlast it."""
        store.add(f"{self._prefix}/stored/{self.call}", 1)

    def end_job(self, store: Any, alarms: int) -> None:
        """Tell all ranks to exit, once that many alarms are stored."""
        if self._own and store.add(f"{self._prefix}/stored/{self._own}", 0) >= alarms:
            store.set(f"{self._prefix}/ending", self._own)

    def listen_for_end(self, store: Any) -> None:
        self.ending = store.compare_set(f"{self._prefix}/ending", "", "").decode()

    def close(self, store: Any) -> None:
        """Close the roll call after the stall, if this rank has opened it."""
        if self._own:
            store.compare_set(self._prefix, self._own, "")
            store.delete_key(f"{self._prefix}/call/{self._own}")
            self._own = ""
