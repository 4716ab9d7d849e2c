"""What an inspected step has shown of the set-up and the batch. docs/journal.md has the format."""

import math
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from otel_train.base.text import storable
from otel_train.sensors.places import Place

ANOMALY_DETECTION = "anomaly detection"
LIVE_SHARE = 0.05
"""Once this share of the weights is seen to get a gradient, the rest need not be read."""
OWN_EXCHANGE = -1
"""In place of a group: the script exchanges large tensors itself."""
_LONGEST_TEXT = 120


@dataclass(frozen=True, kw_only=True, slots=True)
class Setup:
    """A field has its default where the step did not show it."""

    step: int = 0

    dtype: str = ""
    """That of most of the weights."""
    autocast: str = ""
    tf32: bool | None = None
    """Whether the GPU may use it for matrix products. None without a GPU."""
    fp32_share: float = 0.0
    """The share of the graph's products that run in full precision, on a GPU with a faster way."""
    debug: str = ""
    """The debugging aids that are on, with commas between them."""
    anomaly_s: float = 0.0
    """The time in which anomaly detection has saved stacks."""
    anomaly_at: Place | None = None
    emptying_s: float = 0.0
    """How long the GPU stood still while its cache was emptied."""
    emptied_at: Place | None = None

    optimizer: str = ""
    """The class of the optimizer with most weights."""
    can_fuse: bool = False
    rate: float | None = None
    """The highest of all groups."""
    updated: int = 0
    """How many numbers the optimizers have gradients for."""
    largest: str = ""
    largest_share: float = 0.0
    """The name of the largest of those tensors, and its share of the numbers."""
    largest_is_lookup: bool = False
    """It belongs to an embedding alone, and has a dense gradient."""
    no_gradient: bool = False
    """The optimizers are torch's own, and have no gradient at all."""
    gradients: int = 0
    zero_gradients: int = 0
    """How many gradients were read, and how many are all zero. Both are 0 unless nearly all are."""
    live: str = ""
    """A fingerprint of which gradients are not zero."""
    last_zero: str = ""
    """The last weight whose gradient is."""

    batch: str = ""
    weights: str = ""
    """The fingerprints of the step's data, and of a few trainable weights after the step."""
    padding: float | None = None
    beyond_longest: float = 0.0
    """The padding's share of the batch, and the share that lies beyond the longest row."""
    collated_at: Place | None = None

    replica: int | None = None
    """This rank's, if the layout is known."""
    group: int | None = None
    """Otherwise, the lowest of the ranks that have batches of their own for this model."""
    silent_steps: int = 0
    """For how many steps a trained DDP model has exchanged nothing, if it has not in this one."""
    silent_ranks: int = 0
    bypassed: bool = False
    """Its wrapper was not called. Otherwise it was, under `no_sync`."""
    called_at: Place | None = None
    """The line that calls that model."""

    @classmethod
    def of(cls, step: int, fields: Mapping[str, Any]) -> "Setup":
        """Take what `stored` has returned. A field that was changed on its way is left out."""
        typed = {name: _typed(_KINDS[name], fields[name]) for name in fields.keys() & _KINDS.keys()}
        typed["step"] = step
        return cls(**{name: value for name, value in typed.items() if value is not None})

    def stored(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in _KINDS}
        return {k: _plain(v) for k, v in values.items() if v != getattr(_UNKNOWN, k)}


_UNKNOWN = Setup()
_KINDS = {
    name: typing.get_args(kind)[0] if isinstance(kind, types.UnionType) else kind
    for name, kind in typing.get_type_hints(Setup).items()
}


def _plain(value: Any) -> Any:
    if isinstance(value, Place):
        return [storable(value.file, 300), value.line, _plain(value.function)]
    if isinstance(value, str):
        return storable(value, _LONGEST_TEXT)
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _typed(kind: type, value: Any) -> Any:
    if kind is Place:
        fits = isinstance(value, list) and list(map(type, value)) == [str, int, str]
        return Place(value[0], value[1], value[2], None) if fits else None
    if kind is float and type(value) in (int, float):
        return float(value) if math.isfinite(value) else None
    return value if type(value) is kind else None
