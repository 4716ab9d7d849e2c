"""Notes travel beside the rows and hold what fits no column. docs/journal.md has the format."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from otel_train.base.text import storable
from otel_train.sensors.paths import MOST_INNER, MOST_OUTER, Call, CallPath, named, names_of
from otel_train.sensors.places import Place

WORKERS = "loader_workers"
"""In place of a phase: the sample is from a loader's worker."""
SYNCS = "gpu_sync"
"""In place of a phase: the host was waiting for a result of the GPU, as in `loss.item()`."""
SEVERAL_LOSSES, TURNS_ARE_STEPS = "several_losses", "turns_are_steps"
"""The remarks, on a loop in which several optimizers have backward passes of their own."""
NEW_OPTIMIZER = "new_optimizer"
"""The remark that an optimizer was made, and took over, after the run had trained for a while."""
MOST_SAMPLES, MOST_MERGED_SAMPLES, MOST_PLACES = 1000, 12, 100
MOST_PATHS, MOST_CALLS = 150, 300
MOST_NAMES = 16
LONGEST_TEXT = 300

Paths = dict[tuple[str, Place, CallPath], float]
"""Seconds by phase, place and path."""


class Recompile(NamedTuple):
    place: Place
    guard: str


@dataclass(slots=True)
class StepNotes:
    samples: list[tuple[str, Place, float]] = field(default_factory=list)
    """Each sample's phase, place and seconds."""
    recompiles: list[Recompile] = field(default_factory=list)
    spans: dict[str, float] = field(default_factory=dict)
    """The seconds in the user's own spans."""
    loss: float | None = None
    remarks: tuple[str, ...] = ()
    paths: Paths = field(default_factory=dict)

    def add_sample(self, phase: str, place: Place, path: CallPath, seconds: float) -> None:
        self.samples.append((phase, place, seconds))
        _add(self.paths, {(phase, place, path): seconds})


@dataclass(slots=True)
class Notes:
    """Collects the notes of some consecutive steps."""

    first_step: int = 0
    last_step: int = 0
    steps: int = 0
    timed_steps: int = 0
    samples: dict[tuple[int | None, str, Place], float] = field(default_factory=dict)
    """Seconds by step, phase and place. The step is None where all these steps are merged."""
    recompiles: Counter[Recompile] = field(default_factory=Counter)
    spans: dict[str, float] = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)
    """The first and the last finite loss."""
    remarks: set[str] = field(default_factory=set)
    paths: Paths = field(default_factory=dict)
    """They are of all these steps but a warm-up's, and only say how a place's time divides."""

    def add(self, step: int, notes: StepNotes, *, timed: bool) -> None:
        if not self.steps or step < self.first_step:
            self.first_step = step
        if not self.steps or step > self.last_step:
            self.last_step = step
        self.steps += 1
        for phase, place, seconds in notes.samples:
            key = step, phase, place
            self.samples[key] = self.samples.get(key, 0.0) + seconds
        if notes.loss is not None and math.isfinite(notes.loss):
            self.losses = [self.losses[0] if self.losses else notes.loss, notes.loss]
        self.remarks.update(notes.remarks)
        if timed:
            self.timed_steps += 1
            if notes.recompiles:
                self.recompiles.update(notes.recompiles)
            if notes.spans:
                _add(self.spans, notes.spans)
            if notes.paths:
                _add(self.paths, notes.paths)

    def extend(self, later: "Notes", *, merged: bool = False) -> None:
        """Add the notes of later steps. If `merged`, the samples lose their steps and paths,
        and a warm-up's are left out."""
        self.first_step = min(self.first_step, later.first_step) if self.steps else later.first_step
        self.last_step = max(self.last_step, later.last_step) if self.steps else later.last_step
        self.steps += later.steps
        self.timed_steps += later.timed_steps
        if later.timed_steps or not merged:
            for (step, phase, place), seconds in later.samples.items():
                key = None if merged else step, phase, place
                self.samples[key] = self.samples.get(key, 0.0) + seconds
        self.recompiles.update(later.recompiles)
        _add(self.spans, later.spans)
        _add(self.paths, {} if merged else later.paths)
        self.remarks |= later.remarks
        if later.losses:
            self.losses = [(self.losses or later.losses)[0], later.losses[-1]]

    def dumps(self) -> str:
        """Keep the costliest of each kind, so that the size is bounded."""
        if not (self.samples or self.recompiles or self.spans or self.losses or self.remarks):
            return ""
        merged = any(step is None for step, _, _ in self.samples)
        places: dict[Place, int] = {}
        samples = []
        costliest = sorted(self.samples.items(), key=lambda item: -item[1])
        for (step, phase, place), seconds in costliest:
            if place in places or len(places) < MOST_PLACES:
                samples.append((step, phase, places.setdefault(place, len(places)), _ms(seconds)))
            if len(samples) == (MOST_MERGED_SAMPLES if merged else MOST_SAMPLES):
                break
        spans = sorted(self.spans.items(), key=lambda item: -item[1])[:MOST_NAMES]
        recompiles = self.recompiles.most_common(MOST_NAMES)
        fields = {
            "steps": [self.first_step, self.last_step, self.steps, self.timed_steps],
            "places": [_texts(place) for place in places],
            "names": [
                _texts((at, *names_of(place)))
                for place, at in places.items()
                if names_of(place) != (place.function, None)
            ],
            "samples": samples,
            **_dump_paths(self.paths, places),
            "recompiles": [[*_texts((*each.place, each.guard)), n] for each, n in recompiles],
            "spans": [_texts((name, _ms(seconds))) for name, seconds in spans],
            "losses": self.losses,
            "remarks": sorted(self.remarks),
        }
        return orjson.dumps({name: value for name, value in fields.items() if value}).decode()

    @classmethod
    def loads(cls, text: str) -> "Notes | None":
        """Return None if the text was changed on its way."""
        try:
            fields = orjson.loads(text)
            first, last, steps, timed_steps = map(int, fields["steps"])
            notes = cls(first, last, steps, timed_steps)
            places = [Place.of(*each) for each in fields.get("places", ())]
            for at, name, cell in fields.get("names", ()):
                places[at] = named(places[at], str(name), None if cell is None else int(cell))
            notes.paths = _load_paths(fields, places)
            for step, phase, at, ms in fields.get("samples", ()):
                key = None if step is None else int(step), str(phase), places[at]
                notes.samples[key] = _seconds(ms)
            for *place, guard, count in fields.get("recompiles", ()):
                notes.recompiles[Recompile(Place.of(*place), str(guard))] = int(count)
            notes.spans = {str(name): _seconds(ms) for name, ms in fields.get("spans", ())}
            notes.losses = [float(loss) for loss in fields.get("losses", ())]
            notes.remarks = set(map(str, fields.get("remarks", ())))
        except (ValueError, TypeError, LookupError, AttributeError):
            return None
        return notes if first <= last and steps > 0 else None


def _add(sums: dict[Any, float], more: dict[Any, float]) -> None:
    for key, seconds in more.items():
        sums[key] = sums.get(key, 0.0) + seconds


def _dump_paths(paths: Paths, places: dict[Place, int]) -> dict[str, list[Any]]:
    """Paths share most of their calls, and calls their files, so each is written once."""
    calls: dict[Call, int] = {}
    files: dict[str, int] = {}
    kept: list[Any] = []
    for (phase, place, path), seconds in sorted(paths.items(), key=lambda item: -item[1]):
        if place in places and len(kept) < MOST_PATHS and len(calls) + len(path) <= MOST_CALLS:
            numbers = [calls.setdefault(call, len(calls)) for call in path]
            kept.append((phase, places[place], numbers, _ms(seconds)))
    written = [
        _texts((name, files.setdefault(file, len(files)), line, cell) if file else (name,))
        for name, file, line, cell in calls
    ]
    return {"files": _texts((*files,)), "calls": written, "paths": kept}


def _load_paths(fields: dict[str, Any], places: list[Place]) -> Paths:
    calls = [
        Call.of(name, fields["files"][at[0]], *at[1:]) if at else Call.of(name)
        for name, *at in fields.get("calls", ())
    ]
    longest = MOST_OUTER + MOST_INNER + 2
    return {
        (str(phase), places[at], tuple(calls[each] for each in numbers[:longest])): _seconds(ms)
        for phase, at, numbers, ms in fields.get("paths", ())
    }


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 2)


def _seconds(ms: Any) -> float:
    return min(max(float(ms) / 1000, 0.0), 1e9)


def _texts(values: tuple[Any, ...]) -> list[Any]:
    return [storable(each, LONGEST_TEXT) if isinstance(each, str) else each for each in values]
