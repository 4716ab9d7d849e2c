"""Reads the weights of an inspected step's models, and the gradients that its optimizers get."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from otel_train.diagnose.table.setup import LIVE_SHARE
from otel_train.hooks.torch.inspection import tensors
from otel_train.record import values
from otel_train.record.machine import LoopMachine

_MOST_GRADIENTS, _MOST_RATES = 256, 4


class Weights:
    """The weights of the outermost modules. This holds them, so it lasts only for one call."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self.trainable: list[Any] = []
        self.sizes: Counter[int] = Counter()
        self.learners: set[int] = set()
        """By the id of each model: how many numbers it has, and whether it can learn any."""
        self.dtypes: Counter[Any] = Counter()
        self.has_embedding = False
        self._holders: dict[int, tuple[str, str, nn.Module | None]] = {}
        for model in models:
            self._add(model)

    def _add(self, model: nn.Module) -> None:
        holders, size, learns = self._holders, 0, len(self.trainable)
        for path, module in model.named_modules():
            for name, weight in module._parameters.items():
                if weight is None or type(weight) is nn.UninitializedParameter:
                    continue
                if (known := holders.get(key := id(weight))) is not None:
                    holders[key] = known if known[2] is module else (*known[:2], None)
                    continue
                holders[key] = path, name, module
                size += (numbers := weight.numel())
                self.dtypes[weight.dtype] += numbers
                if weight.requires_grad:
                    self.trainable.append(weight)
            self.has_embedding |= isinstance(module, nn.Embedding)
        self.sizes[id(model)] = size
        if len(self.trainable) > learns:
            self.learners.add(id(model))

    def name(self, weight: int) -> str:
        path, name, _ = self._holders.get(weight, ("", "", None))
        return ".".join(filter(None, (path, name)))

    def is_lookup(self, weight: int) -> bool:
        """An embedding that shares its weight with the output layer needs a dense gradient."""
        module = self._holders.get(weight, ("", "", None))[2]
        return isinstance(module, nn.Embedding | nn.EmbeddingBag) and not module.sparse


class Update:
    """What one optimizer has as its step begins. Weights are known by their ids."""

    def __init__(self, machine: LoopMachine, optimizer: Any, *, may_read: bool) -> None:
        groups = optimizer.param_groups
        self.kind = type(optimizer).__name__
        # Another optimizer may keep its gradients elsewhere, or need none.
        self.is_torchs = type(optimizer).__module__.startswith("torch.optim.")
        self.can_fuse = self.is_torchs and any(not each.get("fused", True) for each in groups)
        self.rates = _rates(machine, groups, may_read=may_read)
        weights = [each for group in groups for each in group["params"]]
        found = {id(each): gradient for each in weights if (gradient := each.grad) is not None}
        self.sizes = {key: each.numel() for key, each in found.items() if not each.is_sparse}
        """Of the weights that have a dense gradient."""
        self.has_gradient = bool(found)
        self.read = tensors.spread(list(self.sizes), _MOST_GRADIENTS)
        self.live: Any = None
        """Whether each gradient of `read` has a number other than 0; None if that is not known,
        or if enough of them have."""
        if may_read and len(found) == len(self.sizes):
            self.live = _live(machine, [found[key] for key in self.read])


def _rates(machine: LoopMachine, groups: Any, *, may_read: bool) -> list[Any]:
    """None stands for a rate that is not known."""
    given = [each.get("lr") for each in groups]
    rates: list[Any] = [float(each) for each in given if isinstance(each, int | float)]
    for rate in [each for each in given if not isinstance(each, int | float)][:_MOST_RATES]:
        known = may_read and (rate := tensors.readable(rate)) is not None and rate.numel() == 1
        rates.append(tensors.read(machine, rate.reshape(())) if known else None)
    return rates + [None] * (len(rates) < len(given))


def _live(machine: LoopMachine, gradients: list[Any]) -> Any:
    if not gradients:
        return []
    if not gradients[0].is_cpu:
        shards = [tensors.readable(each) for each in gradients]
        if any(each is None or not each.numel() for each in shards):
            return None
        if len({each.device for each in shards}) > 1:
            return None
        return tensors.read(machine, torch.stack(torch._foreach_norm(shards, math.inf)).ne(0))
    # On the host each look costs the step time, and in a sound model the first few settle it.
    sizes, live = [each.numel() for each in gradients], [False] * len(gradients)
    left = LIVE_SHARE * sum(sizes)
    for at in sorted(range(len(sizes)), key=lambda at: -sizes[at]):
        if (shard := tensors.readable(gradients[at])) is None or not shard.is_cpu:
            return None
        live[at] = bool((shard.ndim and shard[:1].count_nonzero()) or shard.count_nonzero())
        if (left := left - live[at] * sizes[at]) < 0:
            return None
    return live


def describe(updates: list[Update], weights: Weights) -> dict[str, Any]:
    """Return the fields of `Setup` that are known at once."""
    sizes = {key: size for each in updates for key, size in each.sizes.items()}
    main = max(updates, key=lambda each: sum(each.sizes.values()))
    fields: dict[str, Any] = {"optimizer": main.kind, "can_fuse": main.can_fuse}
    fields["no_gradient"] = all(each.is_torchs and not each.has_gradient for each in updates)
    if updated := sum(sizes.values()):
        largest = max(sizes, key=sizes.__getitem__)
        fields |= {"updated": updated, "largest": weights.name(largest)}
        fields["largest_share"] = sizes[largest] / updated
        fields["largest_is_lookup"] = weights.is_lookup(largest)
    return fields


def describe_later(updates: list[Update], names: dict[int, str]) -> dict[str, Any]:
    """Return the fields of `Setup` whose values may have had to come from the device."""
    rates = [values.arrived(rate) for each in updates for rate in each.rates]
    fields: dict[str, Any] = {"rate": max(rates) if rates and None not in rates else None}
    flags = [values.arrived(each.live) for each in updates]
    if None in flags:
        return fields
    read = [(key, each.sizes[key]) for each in updates for key in each.read]
    live = [bool(flag) for each in flags for flag in each]
    zeros = [each for each, is_live in zip(read, live, strict=True) if not is_live]
    enough = sum(size for _, size in zeros) >= (1 - LIVE_SHARE) * sum(size for _, size in read)
    if zeros and enough:
        fields |= {"gradients": len(read), "zero_gradients": len(zeros)}
        fields |= {"live": tensors.short_hash(live), "last_zero": names.get(zeros[-1][0], "")}
    return fields
