"""Carries lines of text from every rank to rank 0 through the job's store, never waiting.

Each rank has one slot. Its owner fills it only when it is empty and rank 0 only empties full ones,
so there is no race, the store holds a bounded amount, and a poll of all ranks is two requests.

Any request may fail after the store has carried it out. So chunks are numbered: after a failure,
both ends can be given a new connection as their `store`, and no line is lost or comes twice.
"""

from collections.abc import Iterator
from typing import Any

from otel_train.base.background import Backlog

CHUNK_BYTES = 1 << 20
"""TCPStore refuses values over 8 MiB, so longer lines go in pieces."""
_BACKLOG_BYTES = 64 << 20


def _slot(launch_id: str, rank: int) -> str:
    return f"{launch_id}/{rank}"


class Sender:
    def __init__(self, store: Any, launch_id: str, rank: int) -> None:
        self.reader_left = False
        self.store = store
        self._slot = _slot(launch_id, rank)
        self._lines: Backlog[bytes] = Backlog(_BACKLOG_BYTES, len)
        self._unsent = memoryview(b"")
        self.reader_seen = False
        self._chunks = 0

    @property
    def idle(self) -> bool:
        return not self._unsent and not self._lines

    def put(self, line: bytes) -> None:
        self._lines.put(line + b"\n")

    def send(self) -> None:
        """Fill the slot, if there is something to send and room for it."""
        if self.idle or self.reader_left:
            return
        # Rank 0 makes and deletes the slots: without a reader, we would leave a key behind.
        if not self.store.check([self._slot]):
            self.reader_left = self.reader_seen
            return
        self.reader_seen = True
        if not self._unsent:
            self._unsent = memoryview(b"".join(self._lines.drain()))
        chunk = b"%d " % self._chunks + self._unsent[:CHUNK_BYTES]
        if self.store.compare_set(self._slot, b"", chunk) == chunk:
            self._unsent = self._unsent[CHUNK_BYTES:]
            self._chunks += 1


class Receiver:
    def __init__(self, store: Any, launch_id: str, world_size: int) -> None:
        self.store = store
        self._slots = [_slot(launch_id, rank) for rank in range(1, world_size)]
        self._partial: dict[str, list[bytes]] = {}
        self._last_numbers: dict[str, bytes] = {}
        store.multi_set(self._slots, [b""] * len(self._slots))

    @property
    def in_mid_line(self) -> bool:
        return bool(self._partial)

    def receive(self) -> Iterator[bytes]:
        """Yield the lines that are whole, and then empty the slots."""
        chunks = self.store.multi_get(self._slots)
        full = {slot: chunk for slot, chunk in zip(self._slots, chunks, strict=True) if chunk}
        for slot, chunk in full.items():
            number, _, data = chunk.partition(b" ")
            if number == self._last_numbers.get(slot):
                continue
            self._last_numbers[slot] = number
            *whole, rest = data.split(b"\n")
            if whole:
                whole[0] = b"".join([*self._partial.pop(slot, ()), whole[0]])
            if rest:
                self._partial.setdefault(slot, []).append(rest)
            yield from whole
        if full:
            self.store.multi_set(list(full), [b""] * len(full))

    def close(self) -> None:
        for slot in self._slots:
            self.store.delete_key(slot)
