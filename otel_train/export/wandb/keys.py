"""Names our values in a wandb run, and keeps them off the keys that belong to the user."""

from collections.abc import Iterable

from otel_train.export.metrics.rows import X_AXIS

_FALLBACK_PREFIX = "otel_train/"
_PATTERNS = ("profiler/", "data_stats_", "val/loss_per_dataset/")
_GUEST_PREFIXES = (
    "profiler/",
    "gpu/",
    "host/",
    "data_stats_",
    "data_counts_bar_",
    "table_data_stats/",
)


class UserKeys:
    """The keys that the user has logged or defined, and their patterns, such as `gpu/*`."""

    def __init__(self) -> None:
        self.contested: frozenset[str] = frozenset()
        """The keys and patterns that can match a key of ours. No others are kept."""
        self._prefixes: tuple[str, ...] = ()

    def add(self, keys: Iterable[str]) -> None:
        if new := {key for key in keys if key not in self.contested and _may_be_ours(key)}:
            self.contested |= new
            self._prefixes = tuple(key[:-1] for key in self.contested if key.endswith("*"))

    def guest_name(self, key: str) -> str:
        """Return the name under which a guest writes `key`."""
        # So many users have `val/loss` that we never take it, even before they have logged it.
        name = f"profiler/{key}" if key.startswith("val/") else key
        taken = name in self.contested or name.startswith(self._prefixes)
        return _FALLBACK_PREFIX + name if taken else name


def pattern_of(key: str) -> str:
    """Return what to define for `key` with `wandb=True`. A guest defines no pattern, because a
    pattern also moves the user's charts."""
    return next((f"{start}*" for start in _PATTERNS if key.startswith(start)), key)


def _may_be_ours(key: str) -> bool:
    if key == X_AXIS or key.startswith(_GUEST_PREFIXES):
        return True
    # A bare `*` only sets a default axis, as Lightning and Transformers do.
    start = key[:-1] if key.endswith("*") else ""
    return bool(start) and any(ours.startswith(start) for ours in (X_AXIS, *_GUEST_PREFIXES))
