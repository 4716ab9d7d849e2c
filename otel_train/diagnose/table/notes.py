"""Notes travel beside the rows and hold what fits no column. docs/journal.md has the format."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from otel_train.base.text import storable
from otel_train.sensors.places import Place

WORKERS = "loader_workers"
"""In place of a phase: the sample is from a loader's worker."""
SEVERAL_LOSSES, TURNS_ARE_STEPS = "several_losses", "turns_are_steps"
"""The remarks, on a loop in which several optimizers have backward passes of their own."""
MOST_SAMPLES, MOST_MERGED_SAMPLES, MOST_PLACES = 1000, 12, 100
MOST_NAMES = 16
LONGEST_TEXT = 300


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
            for name, seconds in notes.spans.items():
                self.spans[name] = self.spans.get(name, 0.0) + seconds

    def extend(self, later: "Notes", *, merged: bool = False) -> None:
        """Add the notes of later steps. If `merged`, the samples lose their steps, and a
        warm-up's are left out."""
        self.first_step = min(self.first_step, later.first_step) if self.steps else later.first_step
        self.last_step = max(self.last_step, later.last_step) if self.steps else later.last_step
        self.steps += later.steps
        self.timed_steps += later.timed_steps
        if later.timed_steps or not merged:
            for (step, phase, place), seconds in later.samples.items():
                key = None if merged else step, phase, place
                self.samples[key] = self.samples.get(key, 0.0) + seconds
        self.recompiles.update(later.recompiles)
        for name, seconds in later.spans.items():
            self.spans[name] = self.spans.get(name, 0.0) + seconds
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
            "samples": samples,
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


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 2)


def _seconds(ms: Any) -> float:
    return min(max(float(ms) / 1000, 0.0), 1e9)


def _texts(values: tuple[Any, ...]) -> list[Any]:
    return [storable(each, LONGEST_TEXT) if isinstance(each, str) else each for each in values]
