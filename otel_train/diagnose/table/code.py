"""Keeps all ranks' notes in bounded memory, and says where in the code some steps' time went."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import TypeVar

from otel_train.base import schema
from otel_train.diagnose import wording
from otel_train.diagnose.table.notes import SEVERAL_LOSSES, WORKERS, Notes
from otel_train.sensors.paths import Call, CallPath, names_of
from otel_train.sensors.places import Place

T = TypeVar("T")

MOST_PLACES = 5
MOST_RANKS = 8
"""A question about many ranks is answered from this many."""
LEAST_SHARE = 0.05
"""A place is shown only if it has this share of the time that is to be explained."""
_FETCHES = ("DataLoaderIter.__next__", "__next__", "_next_data", "_try_get_data", "__iter__")
_WORKER = Call("loader workers")

Costs = dict[Place, float]
"""Seconds in a step."""
Steps = range | frozenset[int]


@dataclass(frozen=True, slots=True)
class CodePlace:
    file: str
    line: int
    function: str
    calls: str | None
    seconds_per_step: float
    qualified_name: str | None = None
    """The function with its class, as `GPT2MLP.forward`. Only places from samples have it."""
    cell: int | None = None
    """The notebook's cell that the file holds."""

    def __str__(self) -> str:
        calls = f", in {self.calls}" if self.calls else ""
        at = position("/".join(PurePath(self.file).parts[-2:]), self.line, self.cell)
        return f"{self.qualified_name or self.function} ({at}){calls}"


def some_of(by_rank: list[T]) -> list[T]:
    """Return at most MOST_RANKS of the ranks' values, spread evenly."""
    return by_rank[:: math.ceil(len(by_rank) / MOST_RANKS) or 1]


def code_at(place: Place | None, seconds: float) -> list[CodePlace]:
    """Return a finding's `code` for a place that no sample has given, if the place is known."""
    return [CodePlace(place.file, place.line, place.function, None, seconds)] if place else []


def position(file: str, line: int, cell: int | None) -> str:
    return f"{file}:{line}" if cell is None else f"cell {cell}, line {line}"


class KeptNotes:
    """Keeps one rank's notes. Past its limit it keeps every second part, then every fourth."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._parts: dict[int, str] = {}
        """The parts are keyed by their first row, because a part can come twice."""
        self._bytes, self._every, self._count = 0, 1, 0
        self._latest: tuple[int, str] = (-1, "")

    def add(self, first_row: int, text: str) -> None:
        if not text or first_row in self._parts:
            return
        self._latest = max(self._latest, (first_row, text))
        if self._count % self._every == 0:
            self._parts[first_row] = text
            self._bytes += len(text)
        self._count += 1
        if self._bytes > self._most_bytes and len(self._parts) > 1:
            self._parts, self._every = dict(list(self._parts.items())[::2]), 2 * self._every
            self._bytes = sum(map(len, self._parts.values()))

    def __iter__(self) -> Iterator[Notes]:
        parts = sorted((self._parts | dict([self._latest])).items())
        loaded = list(filter(None, (_loaded(text) for _, text in parts if text)))
        # The first losses were noted before the second optimizer showed itself.
        mixed = any(SEVERAL_LOSSES in each.remarks for each in loaded)
        return (replace(each, losses=[]) if mixed else each for each in loaded)

    def __bool__(self) -> bool:
        return bool(self._parts)


_loaded = functools.lru_cache(512)(Notes.loads)


class Code:
    """The notes of one launch, by rank."""

    def __init__(self) -> None:
        self.notes: dict[int, KeptNotes] = {}

    def of(self, ranks: Iterable[int]) -> list[KeptNotes]:
        """Return the notes of some of those ranks, spread evenly."""
        return some_of([notes for rank in ranks if (notes := self.notes.get(rank))])

    def by_phase(self, ranks: Iterable[int], steps: Steps) -> dict[str, Costs]:
        """Return the mean step's places. A wait for a loader's workers goes to their places."""
        seconds: dict[str, Costs] = defaultdict(lambda: defaultdict(float))
        covered = 0.0
        for notes in (notes for kept in self.of(ranks) for notes in kept):
            share = _overlap(notes, steps)
            covered += share * notes.steps
            for (step, phase, place), spent_s in notes.samples.items() if share else ():
                if step is None and isinstance(steps, range):
                    seconds[phase][place] += spent_s * share
                elif step is not None and step in steps:
                    seconds[phase][place] += spent_s
        if workers := seconds.pop(WORKERS, None):
            _pass_on(seconds[schema.DATALOADING], workers)
        return {
            phase: {place: spent_s / covered for place, spent_s in places.items()}
            for phase, places in seconds.items()
        }

    def paths(self, ranks: Iterable[int]) -> dict[tuple[str, Place], dict[CallPath, float]]:
        """Return the sampled seconds of each path that leads through a place, in each phase."""
        found: dict[tuple[str, Place], dict[CallPath, float]] = {}
        for notes in (notes for kept in self.of(ranks) for notes in kept):
            for (phase, place, path), seconds in notes.paths.items():
                key = schema.DATALOADING if phase == WORKERS else phase, place
                whole = (_WORKER, *path) if phase == WORKERS else path
                found.setdefault(key, defaultdict(float))[whole] += seconds
        return found

    def costs(self, ranks: Iterable[int], steps: Steps, phases: Collection[str]) -> Costs:
        costs: Costs = defaultdict(float)
        for phase, places in self.by_phase(ranks, steps).items():
            for place, seconds in places.items() if phase in phases else ():
                costs[place] += seconds
        return costs


def costliest(costs: Costs, explained_s: float, less: Costs | None = None) -> list[CodePlace]:
    """Return the places that account for a good part of `explained_s`, beyond those in `less`."""
    extra = {place: seconds - (less or {}).get(place, 0.0) for place, seconds in costs.items()}
    places = sorted(extra, key=lambda place: -extra[place])[:MOST_PLACES]
    least_s = max(LEAST_SHARE * explained_s, 1e-9)
    # A few samples can add up to more than the time that was measured.
    scale = min(1.0, explained_s / max(sum(extra[at] for at in places if extra[at] > 0), 1e-9))
    return [
        CodePlace(*at, scale * extra[at], *names_of(at)) for at in places if extra[at] >= least_s
    ]


def sentence(places: Sequence[CodePlace], per: str = "a step") -> str:
    """Name the first place, and the next if that matters nearly as much."""
    shown = [each for each in places[:2] if 3 * each.seconds_per_step >= places[0].seconds_per_step]
    parts = [f"{each}, {wording.duration(each.seconds_per_step)} {per}" for each in shown]
    return f"In the code: {'; '.join(parts)}." if parts else ""


def _overlap(notes: Notes, steps: Steps) -> float:
    first, stop = notes.first_step, notes.last_step + 1
    if isinstance(steps, range):
        return max(0, min(stop, steps.stop) - max(first, steps.start)) / (stop - first)
    return sum(first <= step < stop for step in steps) / (stop - first)


def _pass_on(fetches: Costs, workers: Costs) -> None:
    waits = [at for at in fetches if (at.calls or at.function).endswith(_FETCHES)]
    waited_s, worked_s = sum(map(fetches.pop, waits)), sum(workers.values())
    for place, seconds in workers.items() if waited_s and worked_s else ():
        fetches[place] += waited_s * seconds / worked_s
