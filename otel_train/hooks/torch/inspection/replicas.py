"""Knows which ranks hold replicas of a model, and whether a DDP model exchanges anything."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from otel_train.hooks.torch.inspection.names import without_compile

_EXCHANGES = ("all_reduce", "reduce", "broadcast", "reduce_scatter", "send", "recv")
_LEAST_NUMBERS = 1024
"""A collective with fewer carries a metric, unless the model's weights are that small too."""

wrappers: "weakref.WeakKeyDictionary[Any, None]" = weakref.WeakKeyDictionary()
"""The DDP modules that the hooks have seen, the oldest first."""
silent: dict[int, tuple[int, int]] = {}
"""By its id, each wrapper that has exchanged nothing since an inspected step began: the updates
before that step, and the size of a tensor that could be its weights. In a sound job's ordinary
steps this is empty."""
called: set[int] = set()
"""Those of them that have run a forward pass, under `no_sync`, since the last inspection began."""


def note_wrapper(_: None, ddp: Any, /, *args: Any, **kwargs: Any) -> None:
    wrappers[ddp] = None
    silent.pop(id(ddp), None)


def begin_step(updates: int) -> None:
    known = dict(silent)
    silent.clear()
    called.clear()
    for ddp in list(wrappers):
        watch(ddp, updates, known.get(id(ddp)))


def watch(ddp: Any, updates: int, before: tuple[int, int] | None = None) -> None:
    wrappers[ddp] = None
    if ddp.process_group.size() > 1:
        sizes = (min(each.numel(), _LEAST_NUMBERS) for each in ddp._module_parameters[:16])
        silent[id(ddp)] = before or (updates, max(sizes, default=_LEAST_NUMBERS))


def note_forward(ddp: Any) -> None:
    if id(ddp) in silent and torch.is_grad_enabled():
        if ddp.require_backward_grad_sync:
            silent.pop(id(ddp), None)
        else:
            called.add(id(ddp))


def note_collective(operation: str, args: Any, kwargs: Any) -> int:
    """Return how many numbers it may exchange. A script may average its weights by itself."""
    given = args[0] if args else kwargs.get("tensor", kwargs.get("output"))
    if not operation.startswith(_EXCHANGES) or not isinstance(given, torch.Tensor):
        return 0
    numbers = given.numel() if given.is_floating_point() else 0
    for key in [key for key, (_, least) in silent.items() if numbers >= least]:
        silent.pop(key, None)
    return numbers


def trained(weights: Iterable[int]) -> list[Any]:
    """Return the wrappers that hold any of the weights with these ids."""
    ids = set(weights) if wrappers else set()
    return [each for each in list(wrappers) if not ids.isdisjoint(map(id, each._module_parameters))]


def group_of(model: Any) -> int | None:
    """Return the lowest rank over which DDP, FSDP or DeepSpeed spreads this model's batches."""
    model = without_compile(model)
    if hasattr(type(model), "_get_fsdp_state"):
        meshes = (getattr(each, "device_mesh", None) for each in model.parameters())
        mesh = next((each for each in meshes if each is not None), None)
        group = mesh.get_group() if mesh is not None and mesh.ndim == 1 else None
    elif type(model).__module__.startswith(("torch.", "deepspeed.")):
        group = vars(model).get("data_parallel_group") or vars(model).get("process_group")
    else:
        return None
    # A group that was destroyed has no ranks.
    is_known = group is not None and group in dist.distributed_c10d._world.pg_group_ranks
    return min(dist.get_process_group_ranks(group)) if is_known else None
