"""The user's values are copied into plain ones, with no graph kept and no wait for a device."""

import numbers
import os
import sys
from collections import UserDict
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

from otel_train.base.guard import warn_once
from otel_train.base.text import MAX_TEXT, storable
from otel_train.sensors.cuda import Mark

MAX_KEYS = 128
MAX_ATTRIBUTE_ITEMS = 128
MAX_LOGGED_ITEMS = 1 << 20

Fetch = Callable[[Any], Mark | None]
"""A fetch starts the copy of a device's tensor to the host, or returns None if it cannot."""


def plain(values: Mapping[str, Any], max_items: int, fetch: Fetch) -> dict[str, Any]:
    """Return the usable `values` as numbers, text, flat lists of those, or marks."""
    if len(values) > MAX_KEYS:
        warn_once("keys", f"a span takes {MAX_KEYS} attributes at most; the rest are left out")
        values = dict(islice(values.items(), MAX_KEYS))
    result = {}
    for key, value in values.items():
        kind = type(value)
        if kind is float or kind is int:
            result[key] = value
        elif (copy := _copy(value, max_items, fetch)) is not None:
            result[key] = copy
        else:
            warn_once(
                ("value", key),
                f"{key[:80]!r} is left out: it is a {kind.__name__}, and must be a number, text, "
                f"or a flat list, array or tensor of at most {max_items:,} of those",
            )
    return result


def arrived(value: Any) -> Any:
    """Return a result of `plain` with its marks replaced by their values, or None."""
    if type(value) is Mark:
        return value.value
    if type(value) is list and Mark in map(type, value):
        items = [arrived(item) for item in value]
        return None if None in items else items
    return value


def count_samples(batch: Any) -> int | None:
    return None if (shape := batch_shape(batch)) is None else int(shape[0])


def batch_shape(batch: Any, depth: int = 3) -> tuple[int, ...] | None:
    """Return the shape of `input_ids`, or else of the first tensor in the batch."""
    if not isinstance(batch, (list, tuple)):
        if shape := getattr(batch, "shape", None):
            return shape if isinstance(shape, tuple) else None
        if not isinstance(batch, Mapping):
            return None
        batch = [batch["input_ids"]] if "input_ids" in batch else list(batch.values())
    for part in batch[:MAX_KEYS] if depth else ():
        if (shape := batch_shape(part, depth - 1)) is not None:
            return shape
    return None


def count_packed_tokens(batch: Any, depth: int = 3) -> int | None:
    """Return the length of a batch that is one row of tokens with their positions, or None."""
    while depth and isinstance(batch, (list, tuple)) and batch:
        batch, depth = batch[0], depth - 1
    if type(batch) is not dict:
        return None
    shape: Any = getattr(batch.get("positions"), "shape", ())
    return int(shape[0]) if len(shape) == 1 else None


def attention_mask(batch: Any) -> Any:
    """Return the plain tensor that marks a batch's real tokens, with a row for each sample."""
    if isinstance(batch, (list, tuple)) and batch:
        batch = batch[0]
    if not isinstance(batch, (dict, UserDict)) or (mask := batch.get("attention_mask")) is None:
        return None
    is_plain = type(mask) is getattr(sys.modules.get("torch"), "Tensor", None)
    usable = is_plain and mask.ndim == 2 and not (mask.is_nested or mask.is_sparse)
    # In a mask of floats, 0 often marks the real tokens.
    return (
        mask if usable and (mask.is_cpu or mask.is_cuda) and not mask.is_floating_point() else None
    )


def _bounded(text: str) -> str:
    """Shorten long text. Short text stays whole, as it may be a path, or a sample's key."""
    return text if len(text) <= MAX_TEXT else storable(text)


def _copy(value: Any, max_items: int, fetch: Fetch) -> Any:
    if isinstance(value, list | tuple | range):
        if len(value) > max_items:
            return None
        items = [_copy(item, 0, fetch) for item in value]
        return None if any(item is None or type(item) is list for item in items) else items
    if isinstance(value, str):
        return _bounded(str.__str__(value))
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, os.PathLike):
        return _bounded(os.fsdecode(value))
    if isinstance(value, bytes):
        return _bounded(value.decode(errors="backslashreplace"))
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(value, torch.Tensor):
        return copy_tensor(value, max_items, fetch)
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        usable = value.dtype.kind in "biufUSO" and value.ndim <= 1 and value.size <= max_items + 1
        return _copy(value.tolist(), max_items, fetch) if usable else None
    return None


def copy_tensor(tensor: Any, max_items: int, fetch: Fetch) -> Any:
    if hasattr(tensor, "to_local"):
        # Gathering a DTensor would be a collective.
        if not all(placement.is_replicate() for placement in tensor.placements):
            return None
        tensor = tensor.detach().to_local()
    if tensor.is_complex() or tensor.is_sparse or tensor.numel() > max(max_items, 1):
        return None
    tensor = tensor.detach()
    if tensor.ndim > 1:
        tensor = tensor.squeeze()
        if tensor.ndim > 1:
            return None
    return tensor.tolist() if tensor.is_cpu else fetch(tensor)
