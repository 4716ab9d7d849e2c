"""Describes one rank's window or validation loop, in a form that merges with other ranks'."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy
import orjson
import pybase64

from otel_train.diagnose.table.rows import PackedRows
from otel_train.views.live import RankRows

MAX_NAMES = 1000
OTHER = "other"

Position = tuple[int, int, int]
"""Where in the run a summary ends: the stretch of rising steps, the step, and 0 for a window or n
for the n-th validation loop there. A rank's positions only rise, and ranks have the same ones."""


class Stats(dict[str, list[float]]):
    """Keeps the total, the weight, the least and the greatest value for each name."""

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

    def pack(self) -> str:
        """Return one string. As lists, a thousand ranks' numbers would cause a full GC."""
        if not self:
            return ""
        numbers = numpy.array(list(self.values()), "<f8").tobytes()
        return f"{pybase64.b64encode_as_string(numbers)} {json.dumps(list(self))}"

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
        """Return the names `group/...`, each with its part after the group."""
        prefix = f"{group}/"
        return [(name, name[len(prefix) :]) for name in self if name.startswith(prefix)]


class DatasetNames:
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
class RankSummary:
    rank: int = 0
    replica: int = 0
    position: Position = (0, 0, 0)
    iteration: int = 0
    """Updates done so far."""
    own: str = ""
    """Packed `Stats` of what each rank counts for itself: times, and its GPU."""
    shared: str = ""
    """Packed `Stats` of the batches, which the ranks of one replica have in common."""
    keys: str = ""
    """In base64, eight bytes for each validation sample's key."""
    rows: RankRows | None = None
    """The window's part of the table of steps."""
    timers: dict[str, Any] | None = None
    """Only in a loop's last summary: the rank's statistics of the whole run."""
    provisional: bool = False
    """A look at a window that is still open."""
    alone: bool = False
    """Rank 0's own remainder at shutdown, for which no other rank is expected."""
    alert: list[str] | None = None
    """A packed alert for rank 0's wandb run. Such a summary has nothing else."""

    def dumps(self) -> bytes:
        fields = {name: value for name in self.__slots__ if (value := getattr(self, name))}
        if (rows := self.rows) is not None:
            data = pybase64.b64encode_as_string(rows.packed.data)
            fields["rows"] = (*rows[:-1], *rows.packed[:4], data, *rows.packed[5:])
        return orjson.dumps(fields)

    @classmethod
    def loads(cls, line: bytes) -> "RankSummary":
        # The standard parser would be a third of rank 0's work for a window.
        fields = orjson.loads(line)
        fields["position"] = tuple(fields["position"])
        if rows := fields.get("rows"):
            rows[8] = pybase64.b64decode(rows[8], validate=True)
            fields["rows"] = RankRows._make((*rows[:4], PackedRows._make(rows[4:])))
        return cls(**fields)


@dataclass(kw_only=True, slots=True)
class Merged:
    """The summaries of all ranks for one position."""

    own: Stats
    shared: Stats
    keys: list[str]
    iteration: int


def merge(summaries: Iterable[RankSummary]) -> Merged:
    """Add up the ranks. Of each shared name, a replica counts its first rank that has it."""
    ordered = sorted(summaries, key=lambda summary: summary.rank)
    shared: list[str] = []
    counted: dict[int, str] = {}
    keys: dict[int, str] = {}
    for summary in ordered:
        replica = summary.replica
        if replica not in counted:
            shared.append(counted.setdefault(replica, summary.shared))
        elif _names(summary.shared) not in ("", _names(counted[replica])):
            known, offered = _add_up([counted[replica]]), _add_up([summary.shared])
            shared.append(Stats({k: v for k, v in offered.items() if k not in known}).pack())
            counted[replica] = Stats(offered | known).pack()
        if summary.keys:
            keys.setdefault(replica, summary.keys)
    return Merged(
        own=_add_up(summary.own for summary in ordered),
        shared=_add_up(shared),
        keys=list(keys.values()),
        iteration=max(summary.iteration for summary in ordered),
    )


def _names(packed: str) -> str:
    return packed.partition(" ")[2]


def _add_up(packed: Iterable[str]) -> Stats:
    """Add up packed statistics. Ranks that have the same names are added as one array."""
    groups: dict[str, list[bytes]] = {}
    for each in filter(None, packed):
        numbers, _, names = each.partition(" ")
        groups.setdefault(names, []).append(pybase64.b64decode(numbers, validate=True))
    stats = Stats()
    for names, rows in groups.items():
        table = numpy.frombuffer(b"".join(rows), "<f8").reshape(len(rows), -1, 4)
        with numpy.errstate(all="ignore"):
            sums = table[:, :, :2].sum(axis=0).T
        columns = numpy.array([*sums, table[:, :, 2].min(axis=0), table[:, :, 3].max(axis=0)])
        for name, stat in zip(json.loads(names), columns.T.tolist(), strict=True):
            stats.put(name, *(int(n) if n.is_integer() and abs(n) < 2**53 else n for n in stat))
    return stats
