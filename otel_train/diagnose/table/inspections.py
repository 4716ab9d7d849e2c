"""What one rank has learned from an inspected step. docs/journal.md has the format."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from otel_train.base.text import storable
from otel_train.diagnose.table.setup import Setup
from otel_train.sensors.places import Place

MOST_MODULES, MOST_CLASSES, MOST_OTHERS = 1000, 24, 8
KEPT_BYTES, LEAST_KEPT = 48 << 10, 4
LONGEST_TEXT = 300

INDEX = re.compile(r"(?<=[.#])\d+(?=\.|$)|^\d+(?=\.|$)")
"""Finds the numbers in a module's name."""


class ModuleTime(NamedTuple):
    """A module's own time in a step, without the modules and hooks that it calls."""

    name: str
    kind: str
    calls: int
    forward_s: float
    backward_s: float
    recomputed_s: float
    """The part of `backward_s` in which a checkpoint ran its forward pass again."""

    @property
    def seconds(self) -> float:
        return self.forward_s + self.backward_s


class HookTime(NamedTuple):
    name: str
    kind: str
    place: Place | None
    calls: int
    forward_s: float
    backward_s: float

    @property
    def seconds(self) -> float:
        return self.forward_s + self.backward_s


class Loop(NamedTuple):
    """A module, or the code outside all modules, makes many calls in one forward pass."""

    caller: str | None
    callee: str | None
    """The module that it calls, or None if it calls operators."""
    place: Place | None
    """The line that calls the module. For operators, where the caller's function begins."""
    calls: int
    forward_s: float
    backward_s: float

    @property
    def seconds(self) -> float:
        return self.forward_s + self.backward_s


@dataclass(slots=True)
class Inspection:
    step: int
    forward_s: float = 0.0
    backward_s: float = 0.0
    """The two phases without waits and without our own work; 0 if one was not split."""
    modules: list[ModuleTime] = field(default_factory=list)
    hooks: list[HookTime] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    setup: dict[str, Any] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)
    """Where the `forward` of each class begins, except for torch's own."""

    def dumps(self) -> str:
        """Return one line. It keeps the costliest of each kind, so that its size is bounded."""
        roles: dict[tuple[str, str], list[list[Any]]] = defaultdict(list)
        for each in costliest_first(self.modules)[:MOST_MODULES]:
            name = storable(each.name, LONGEST_TEXT)
            times = [*map(_us, each[3:6] if each.recomputed_s else each[3:5])]
            numbers = " ".join(INDEX.findall(name))
            roles[INDEX.sub("\0", name), _plain(each.kind)].append([numbers, each.calls, *times])
        fields = {
            "phases": [_us(self.forward_s), _us(self.backward_s)],
            "modules": [[*role, members] for role, members in roles.items()],
            "hooks": [_plain(each) for each in costliest_first(self.hooks)[:MOST_OTHERS]],
            "loops": [_plain(each) for each in costliest_first(self.loops)[:MOST_OTHERS]],
            "places": _plain(tuple(self.places.items())[:MOST_CLASSES]),
            "skipped": self.skipped,
            "setup": self.setup,
        }
        return orjson.dumps({"step": self.step} | {k: v for k, v in fields.items() if v}).decode()

    @classmethod
    def loads(cls, line: str) -> "Inspection | None":
        """Return None if the line was changed on its way."""
        try:
            fields = orjson.loads(line)
            forward_s, backward_s = map(_seconds, fields["phases"])
            found = cls(int(fields["step"]), forward_s, backward_s)
            for role, kind, members in fields.get("modules", ()):
                pattern = role.replace("%", "%%").replace("\0", "%s")
                for numbers, calls, forward, backward, *again in members:
                    times = map(_seconds, (forward, backward, sum(again)))
                    name = pattern % tuple(numbers.split())
                    found.modules.append(ModuleTime(name, str(kind), int(calls), *times))
            for name, kind, *rest in fields.get("hooks", ()):
                found.hooks.append(HookTime(str(name), str(kind), *_measured(*rest)))
            for caller, callee, *rest in fields.get("loops", ()):
                found.loops.append(Loop(_name(caller), _name(callee), *_measured(*rest)))
            found.places = {str(kind): Place.of(*at) for kind, at in fields.get("places", ())}
            found.skipped = list(map(str, fields.get("skipped", ())))
            found.setup = dict(fields.get("setup", ()))
        except (ValueError, TypeError, LookupError, AttributeError):
            return None
        return found


class KeptInspections:
    """Keeps one rank's inspections. Past its limit it drops those closest to their neighbours."""

    def __init__(self) -> None:
        self._lines: dict[tuple[int, int], str] = {}
        """By the first row of their part, which can come twice, and their place in it."""

    def add(self, first_row: int, text: str) -> None:
        if not text:
            return
        lines = self._lines
        lines.update(((first_row, at), line) for at, line in enumerate(text.split("\n")))
        while len(lines) > LEAST_KEPT and sum(map(len, lines.values())) > KEPT_BYTES:
            keys = sorted(lines)
            # The first two tell how the run began, and the last two how it is now.
            gaps = {keys[at]: keys[at + 1][0] - keys[at - 1][0] for at in range(2, len(keys) - 2)}
            del lines[min(gaps, key=gaps.__getitem__)]

    def __iter__(self) -> Iterator[Inspection]:
        """Yield them in the order in which they were made. They are shared: change none."""
        return filter(None, (_loaded(line) for _, line in sorted(self._lines.items())))

    def setups(self) -> list[Setup]:
        return [Setup.of(each.step, each.setup) for each in self if each.setup]

    def __bool__(self) -> bool:
        return bool(self._lines)


_loaded = functools.lru_cache(128)(Inspection.loads)


def costliest_first(parts: Iterable[Any]) -> list[Any]:
    """Sort modules, hooks, loops or roles by their time."""
    return sorted(parts, key=lambda each: -each.seconds)


def _plain(value: Any) -> Any:
    if isinstance(value, Place):
        return _plain(value[:4])
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if isinstance(value, str):
        return storable(value, LONGEST_TEXT)
    return _us(value) if isinstance(value, float) else value


def _measured(
    place: Any, calls: Any, forward: Any, backward: Any
) -> tuple[Place | None, int, float, float]:
    return Place.of(*place) if place else None, int(calls), _seconds(forward), _seconds(backward)


def _name(value: Any) -> str | None:
    return None if value is None else str(value)


def _us(seconds: float) -> int:
    return round(seconds * 1e6)


def _seconds(us: Any) -> float:
    return min(max(float(us) / 1e6, 0.0), 1e9)
