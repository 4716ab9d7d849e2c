"""Makes sense of what `ot.log` was given. Nothing that a user passes makes it raise."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from otel_train.base import schema
from otel_train.base.guard import warn_once
from otel_train.base.text import storable
from otel_train.export.metrics.summary import DatasetNames, Stats
from otel_train.record.values import arrived

MAX_NUMBERS = 128
MAX_NAME = 200
MAX_KEYS = 5_000_000
"""Validation keys that are compared for repeats; more are only counted."""

# The names in a summary's shared statistics. Groups go on with a slash and the user's name.
LOSS = "loss"
UNSTABLE = "unstable"
LENGTH = "length"
ASSISTANT = "assistant"
KEYS = "keys"
DATASET = "dataset"
NUMBER = "number"

_ASSISTANT_TOKENS = f"{schema.LOGGED_PREFIX}assistant_tokens"
_DATASET = f"{schema.LOGGED_PREFIX}dataset"
_RESERVED = {
    key.removeprefix(schema.LOGGED_PREFIX)
    for key in (schema.STEP, schema.RANK, schema.MODE, schema.EPOCH, schema.BATCH, schema.WAIT)
}


@dataclass(slots=True)
class Batch:
    """The values of one micro-batch."""

    losses: list[float] | None = None
    tokens: float | None = None
    lengths: list[float] | None = None
    extremes: list[float] = field(default_factory=list)
    """The shortest and the longest sample, from a caller that does not have all the lengths."""
    samples: float | None = None
    assistant_tokens: float | None = None
    assistant_lengths: list[float] | None = None
    datasets: list[str] = field(default_factory=list)
    keys: list[Any] = field(default_factory=list)
    numbers: dict[str, float] = field(default_factory=dict)

    @property
    def loss(self) -> float | None:
        return sum(self.losses) / len(self.losses) if self.losses else None

    def hashed_keys(self) -> bytes:
        return b"".join(
            hashlib.blake2b(str(key).encode(errors="backslashreplace"), digest_size=8).digest()
            for key in self.keys
        )


class Reader:
    """Reads the logs of one rank, and keeps the number of names within bounds."""

    def __init__(self) -> None:
        self._datasets = DatasetNames()
        self._numbers: set[str] = set()

    def batches(self, entries: Iterable[dict[str, Any]]) -> Iterator[Batch]:
        """Yield the batches. Consecutive calls that repeat no name describe the same batch."""
        values: dict[str, Any] = {}
        for entry in entries:
            if not values.keys().isdisjoint(entry):
                yield self._batch(values)
                values = {}
            values.update(entry)
        if values:
            yield self._batch(values)

    def _batch(self, values: dict[str, Any]) -> Batch:
        batch = Batch()
        for name, given in values.items():
            value = arrived(given)
            if value is None:
                continue
            if name == "loss":
                batch.losses = _numbers(name, value)
            elif name == "tokens":
                batch.tokens, batch.lengths = _count(name, value)
            elif name == "assistant_tokens":
                batch.assistant_tokens, batch.assistant_lengths = _count(name, value)
            elif name in ("min_tokens", "max_tokens"):
                batch.extremes += _count(name, _listed(value))[1] or ()
            elif name == "samples":
                batch.samples, _ = _count(name, value)
            elif name == "dataset":
                names = (storable(str(each), MAX_NAME).strip() for each in _listed(value))
                batch.datasets = [self._datasets.admit(each or "default") for each in names]
            elif name == "keys":
                batch.keys = _listed(value)
            elif (numbers := _numbers(name, value)) and self._admits(name):
                batch.numbers[storable(name, MAX_NAME)] = sum(numbers) / len(numbers)
        if batch.samples is None and batch.lengths:
            batch.samples = len(batch.lengths)
        return batch

    def _admits(self, name: str) -> bool:
        if len(self._numbers) < MAX_NUMBERS:
            self._numbers.add(name)
        elif name not in self._numbers:
            warn_once("numbers", f"ot.log takes {MAX_NUMBERS} names in a run; more are left out")
        return name in self._numbers


def span_attributes(batches: list[Batch]) -> dict[str, Any]:
    """Return one iteration's values: totals of the counts, and means of the rest."""
    values: dict[str, Any] = {}
    means: dict[str, list[float]] = {}
    datasets: list[str] = []
    for batch in batches:
        for key, count in (
            (schema.TOKENS, batch.tokens),
            (schema.SAMPLES, batch.samples),
            (_ASSISTANT_TOKENS, batch.assistant_tokens),
        ):
            if count is not None:
                values[key] = values.get(key, 0) + count
        if (loss := batch.loss) is not None:
            means.setdefault("loss", []).append(loss)
        for name, value in batch.numbers.items():
            means.setdefault(f"logged.{name}" if name in _RESERVED else name, []).append(value)
        datasets += batch.datasets
    for name, each in means.items():
        values.setdefault(schema.LOGGED_PREFIX + name, sum(each) / len(each))
    if datasets:
        datasets = list(dict.fromkeys(datasets))
        values[_DATASET] = datasets[0] if len(datasets) == 1 else datasets[:8]
    return values


def add_numbers(stats: Stats, batch: Batch) -> None:
    for name, value in batch.numbers.items():
        if math.isfinite(value):
            stats.add(f"{NUMBER}/{name}", value)
        else:
            warn_once(("finite", name), f"the logged {name!r} is {value}, and left out of its mean")


def add_training(stats: Stats, batch: Batch) -> None:
    if (loss := batch.loss) is not None:
        stats.add(*((LOSS, loss) if math.isfinite(loss) else (UNSTABLE, 1)))
    if batch.tokens is None and batch.assistant_tokens is None and not batch.datasets:
        return
    samples = batch.samples or (len(batch.datasets) if len(batch.datasets) > 1 else None)
    for name, share in _shares(batch).items():
        stats.add(f"{DATASET}/{name}", share)
    _add_per_sample(stats, LENGTH, batch, batch.tokens, batch.lengths, samples)
    _add_per_sample(
        stats, ASSISTANT, batch, batch.assistant_tokens, batch.assistant_lengths, samples
    )


def add_validation(stats: Stats, batch: Batch) -> bool:
    """Add a validation batch, and return False if its loss is NaN or infinite."""
    if batch.keys:
        stats.add(KEYS, len(batch.keys))
    loss = batch.loss
    if loss is None:
        return True
    if not math.isfinite(loss):
        stats.add(UNSTABLE, 1)
        return False
    weight = 1 if batch.samples is None else batch.samples
    stats.add(LOSS, loss, weight)
    _add_by_dataset(stats, LOSS, batch, loss, batch.losses, weight)
    return True


def _add_per_sample(
    stats: Stats,
    group: str,
    batch: Batch,
    total: float | None,
    each: list[float] | None,
    samples: float | None,
) -> None:
    if total is None or not (samples := len(each) if each else samples):
        return
    mean = total / samples
    known = each or (group is LENGTH and batch.extremes) or [mean]
    stats.put(group, total, samples, min(known), max(known))
    _add_by_dataset(stats, group, batch, mean, each, samples)


def _add_by_dataset(
    stats: Stats, group: str, batch: Batch, mean: float, each: list[float] | None, weight: float
) -> None:
    if each and len(each) == len(batch.datasets):
        for name, value in zip(batch.datasets, each, strict=True):
            stats.add(f"{group}/{name}", value, weight / len(each))
    else:
        for name, share in _shares(batch).items():
            stats.add(f"{group}/{name}", mean, weight * share)


def _shares(batch: Batch) -> dict[str, float]:
    if len(batch.datasets) <= 1:
        return dict.fromkeys(batch.datasets, 1)
    return {name: n / len(batch.datasets) for name, n in Counter(batch.datasets).items()}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _numbers(name: str, value: Any) -> list[float] | None:
    items = _listed(value)
    # Larger integers do not fit a float.
    if items and all(
        isinstance(i, float) or (isinstance(i, int) and abs(i) < 1e300) for i in items
    ):
        return items
    warn_once(("value", name), f"the logged {name[:80]!r} is not a number, and is left out")
    return None


def _count(name: str, value: Any) -> tuple[float | None, list[float] | None]:
    """Return a total, and its parts if it was given by sample."""
    numbers = _numbers(name, value)
    if numbers is None:
        return None, None
    if not all(0 <= number < math.inf for number in numbers):
        warn_once(("value", name), f"the logged {name!r} is not a count, and is left out")
        return None, None
    return sum(numbers), numbers if isinstance(value, list) else None
