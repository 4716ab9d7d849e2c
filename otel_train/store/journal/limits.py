"""Refuses stored input that would take far more time or memory than its size suggests."""

from dataclasses import dataclass


class Unreadable(Exception):
    """A path holds no spans that we can read; the message says why."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Expansion:
    """The most that a stretch of `packed_bytes` may unpack to.

    Spans have ids and times that cannot be packed much, so real data stays far below this. The
    limit holds for each stretch, so that a sound beginning earns nothing for the rest of a file.
    """

    packed_bytes: int
    most_bytes: int
    most_values: int
    """Parsing costs time and memory for each value, however short it is."""


class ExpansionCheck:
    """Follows the unpacking of one input. `refusal` is the message for one that expands too far."""

    def __init__(self, limit: Expansion, refusal: str) -> None:
        self._limit, self._refusal = limit, refusal
        self._packed_bytes = self._bytes = self._values = 0

    def add(self, packed_bytes: int, unpacked_bytes: int, values: int) -> None:
        """Count a piece before it is parsed. Raises Unreadable."""
        self._packed_bytes += packed_bytes
        self._bytes += unpacked_bytes
        self._values += values
        if self._bytes > self._limit.most_bytes or self._values > self._limit.most_values:
            raise Unreadable(self._refusal)
        if self._packed_bytes >= self._limit.packed_bytes:
            self._packed_bytes = self._bytes = self._values = 0
