"""Hooks for the waits for other ranks, the device mesh, and the end of the process group."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from otel_train import runs
from otel_train.cluster.mesh import place_in
from otel_train.hooks.finder import Finder
from otel_train.hooks.patching import Patches, safely, threads, timed, uncompiled
from otel_train.record.records import Record

_COLLECTIVES = (
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_gather_single",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "broadcast",
    "broadcast_object_list",
    "gather",
    "gather_object",
    "monitored_barrier",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
    "scatter",
    "scatter_object_list",
    "send",
)


def install(patches: Patches) -> None:
    if not dist.is_available():
        return
    for name in _COLLECTIVES:
        patches.wrap(dist, name, functools.partial(waiting, name), aliases=True)
    patches.wrap(dist.Work, "wait", functools.partial(waiting, "wait"))
    ddp = torch.nn.parallel.DistributedDataParallel
    patches.wrap(ddp, "_sync_buffers", functools.partial(waiting, "broadcast_buffers"))
    patches.wrap(ddp, "_post_forward", _noting_sync)
    patches.wrap(dist.device_mesh.DeviceMesh, "__init__", _noting_mesh)
    # Unlike destroy_process_group itself, this cannot have been imported by name.
    patches.wrap(dist.distributed_c10d, "_update_default_pg", _noting_destruction)


def waiting(operation: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function in which this rank waits for others."""

    def begin(finder: Finder, /, *args: Any, **kwargs: Any) -> Record | None:
        return None if kwargs.get("async_op") else finder.begin_wait(operation)

    return timed(original, begin)


def _noting_sync(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    @uncompiled
    def post_forward(ddp: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (finder := threads.finder) is not None:
            finder.will_sync |= torch.is_grad_enabled() and ddp.require_backward_grad_sync
        return original(ddp, *args, **kwargs)

    return post_forward


def _noting_mesh(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def init(mesh: Any, *args: Any, **kwargs: Any) -> None:
        original(mesh, *args, **kwargs)
        if not is_dynamo_compiling() and threads.finder is not None:
            safely(take_layout, mesh)

    return init


def take_layout(mesh: Any) -> None:
    """Use the first mesh that covers the whole job and has the usual names."""
    if runs.session is None or not dist.is_initialized() or mesh.size() != dist.get_world_size():
        return
    try:
        runs.session.resource.set_layout(*place_in(mesh), by_hand=False)
    except ValueError:
        return


def _noting_destruction(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def update(group: Any) -> None:
        if group is None and (finder := threads.finder) is not None and runs.session is not None:
            safely(runs.session.before_group_ends, finder.structure)
        original(group)

    return update
