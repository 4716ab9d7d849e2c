"""What one rank has to say about one window or validation loop, in a form that merges."""

import base64
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

MAX_NAMES = 1000
OTHER = "other"

Position = tuple[int, int, int]
"""Where in the run a summary ends: the stretch of rising steps, the step, and 0 for a window or n
for the n-th validation loop there. A rank's positions only rise, and ranks have the same ones."""


class Stats(dict[str, list[float]]):
    """For each name: total, weight, least and greatest."""

    def add(self, name: str, value: float, weight: float = 1) -> None:
        self.put(name, value * weight, weight, value, value)

    def put(self, name: str, total: float, weight: float, least: float, most: float) -> None:
        stat = self.get(name)
        if stat is None:
            self[name] = [total, weight, least, most]
        else:
            stat[0] += total
            stat[1] += weight
            if least < stat[2]:
                stat[2] = least
            if most > stat[3]:
                stat[3] = most

    def merge(self, other: dict[str, list[float]]) -> None:
        for name, stat in other.items():
            self.put(name, *stat)

    def total(self, name: str) -> float | None:
        return self[name][0] if name in self else None

    def weight(self, name: str) -> float:
        return self[name][1] if name in self else 0

    def mean(self, name: str) -> float | None:
        return self[name][0] / self[name][1] if self.weight(name) else None

    def least(self, name: str) -> float | None:
        return self[name][2] if name in self else None

    def most(self, name: str) -> float | None:
        return self[name][3] if name in self else None

    def under(self, group: str) -> list[tuple[str, str]]:
        """The names `group/...`, each with its part after the group."""
        prefix = f"{group}/"
        return [(name, name[len(prefix) :]) for name in self if name.startswith(prefix)]


class Names:
    """Admits the first names that it sees, and calls the rest "other"."""

    def __init__(self) -> None:
        self._known: set[str] = set()

    def admit(self, name: str) -> str:
        if name not in self._known:
            if len(self._known) >= MAX_NAMES:
                return OTHER
            self._known.add(name)
        return name


@dataclass(kw_only=True, slots=True)
class Summary:
    rank: int = 0
    replica: int = 0
    position: Position = (0, 0, 0)
    iteration: int = 0
    """Updates done so far."""
    own: Stats = field(default_factory=Stats)
    """What each rank counts for itself: times, and its GPU."""
    shared: Stats = field(default_factory=Stats)
    """What the ranks of one replica have in common: all about the batches."""
    keys: bytes = b""
    """Eight bytes for each validation sample's key."""
    window: dict[str, Any] | None = None
    """The fields of a `RankWindow`."""
    timers: dict[str, Any] | None = None
    """Only in a loop's last summary: the rank's statistics of the whole run."""
    provisional: bool = False
    """A look at a window that is still open."""
    alone: bool = False
    """Rank 0's own remainder at shutdown, for which no other rank is expected."""

    def dumps(self) -> bytes:
        fields = {name: getattr(self, name) for name in self.__slots__}
        fields["keys"] = base64.b64encode(self.keys).decode()
        return json.dumps({k: v for k, v in fields.items() if v}, separators=(",", ":")).encode()

    @classmethod
    def loads(cls, line: bytes) -> "Summary":
        fields = json.loads(line)
        fields["position"] = tuple(fields["position"])
        fields["keys"] = base64.b64decode(fields.get("keys", ""))
        for name in ("own", "shared"):
            fields[name] = Stats(fields.get(name, ()))
        return cls(**fields)


@dataclass(kw_only=True, slots=True)
class Merged:
    """The summaries of all ranks for one position."""

    own: Stats
    shared: Stats
    keys: list[bytes]
    iteration: int


def merge(summaries: Iterable[Summary]) -> Merged:
    """Add up the ranks. Of each shared name, a replica counts its first rank that has it."""
    merged = Merged(own=Stats(), shared=Stats(), keys=[], iteration=0)
    counted: dict[int, set[str]] = {}
    keyed: set[int] = set()
    for summary in sorted(summaries, key=lambda summary: summary.rank):
        merged.iteration = max(merged.iteration, summary.iteration)
        merged.own.merge(summary.own)
        names = counted.setdefault(summary.replica, set())
        for name, stat in summary.shared.items():
            if name not in names:
                merged.shared.put(name, *stat)
        names.update(summary.shared)
        if summary.keys and summary.replica not in keyed:
            keyed.add(summary.replica)
            merged.keys.append(summary.keys)
    return merged
