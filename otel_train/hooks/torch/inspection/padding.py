"""Counts the padding in the arguments of a model's call."""

from collections import UserDict
from itertools import islice
from typing import Any, NamedTuple

import torch

from otel_train.hooks.torch.inspection import tensors
from otel_train.record.machine import LoopMachine

_MASKS = {"attention_mask": True, "src_key_padding_mask": False, "key_padding_mask": False}
"""Whether each marks the real tokens, or the padding."""
_LEAST_WIDTH, _MOST_TOKENS, _MOST_PARTS = 16, 1 << 20, 32


class Padded(NamedTuple):
    model: int
    is_guess: bool
    """There was no mask, so the numbers are tokens only if the model has an embedding."""
    rows: int
    width: int
    lengths: Any
    """Their sum and the longest, as `tensors.read` gives them."""


def count(machine: LoopMachine, model: Any, args: Any, kwargs: Any) -> Padded | None:
    batch = args[0] if args else None
    batch = batch.data if isinstance(batch, UserDict) else batch
    named = dict(dict.items(batch)) | kwargs if isinstance(batch, dict) else kwargs
    parts = islice(tensors.parts_of((args, kwargs)), _MOST_PARTS)
    given = [each for each in map(tensors.readable, parts) if each is not None]
    mask = next((name for name in _MASKS if named.get(name) is not None), None)
    source = tensors.readable(named[mask] if mask else named.get("input_ids", [*given, None][0]))
    if source is None or source.ndim != 2 or source.dtype not in tensors.INTEGERS:
        return None
    rows, width = source.shape
    # With an image beside the text, nobody knows what share of the work the text has.
    mixed = any(each.ndim > 2 and {*each.shape[:2]} != {rows, width} for each in given)
    if mixed or width < _LEAST_WIDTH or not 0 < source.numel() <= _MOST_TOKENS:
        return None
    if mask:
        lengths = (source.ne(0) if _MASKS[mask] else source.eq(0)).sum(1)
    elif "input_ids" not in named and not _has_attention(model):
        return None
    else:
        lengths = _without_last_run(source)
    counts = tensors.read(machine, torch.stack([lengths.sum(), lengths.max()]))
    return Padded(id(model), not mask, rows, width, counts)


def _has_attention(model: Any) -> bool:
    """Other models take rows of numbers that are no text, or skip the padding by themselves."""
    return any("attention" in type(each).__name__.lower() for each in model.modules())


def _without_last_run(ids: Any) -> Any:
    """Take repeats of a row's last token for padding, unless the row has nothing else."""
    width = ids.shape[1]
    places = torch.arange(2, width + 2, device=ids.device, dtype=torch.int32)
    lengths = ids.ne(ids[:, -1:]).mul(places).amax(1)
    return lengths.masked_fill(lengths.eq(0), width).long()
