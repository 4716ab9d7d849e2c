"""Hooks for the waits for other ranks, the device mesh, and the end of the process group."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from otel_train.hooks import layout
from otel_train.hooks.finder import Finder
from otel_train.hooks.patching import Patches, safely, threads, timed, uncompiled
from otel_train.record.records import Record
from otel_train.runtime import current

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
    "recv_object_list",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
    "scatter",
    "scatter_object_list",
    "send",
    "send_object_list",
)

_will_rebuild: "weakref.WeakSet[Any]" = weakref.WeakSet()


def install(patches: Patches) -> None:
    if not dist.is_available():
        return
    for name in _COLLECTIVES:
        patches.wrap(dist, name, functools.partial(waiting, name), aliases=True)
    patches.wrap(dist.Work, "wait", functools.partial(waiting, "wait"))
    patches.when_imported("torch.distributed._functional_collectives", _install_functional)
    ddp = torch.nn.parallel.DistributedDataParallel
    patches.wrap(ddp, "_sync_buffers", functools.partial(waiting, "broadcast_buffers"))
    patches.wrap(ddp, "_pre_forward", lambda f: timed(f, _begin_rebuild))
    patches.wrap(ddp, "_post_forward", _noting_sync)
    patches.wrap(dist.device_mesh.DeviceMesh, "__init__", _noting_mesh)
    # Unlike destroy_process_group itself, this cannot have been imported by name.
    patches.wrap(dist.distributed_c10d, "_update_default_pg", _noting_destruction)


def waiting(operation: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function in which this rank waits for others."""

    def begin(finder: Finder, /, *args: Any, **kwargs: Any) -> Record | None:
        return None if kwargs.get("async_op") else finder.begin_wait(operation)

    return timed(original, begin, Finder.end_wait)


def _install_functional(patches: Patches, module: Any) -> None:
    """DTensor's collectives return at once, and the first use of their result waits."""

    def begin(finder: Finder, tensor: Any) -> Record | None:
        return None if tensor.completed else finder.begin_wait("wait_tensor")

    for name in ("trigger_wait", "wait"):
        patches.wrap(module.AsyncCollectiveTensor, name, lambda f: timed(f, begin, Finder.end_wait))


def _noting_sync(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    @uncompiled
    def post_forward(ddp: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (finder := threads.finder) is not None:
            safely(_note_sync, finder, ddp)
        return original(ddp, *args, **kwargs)

    return post_forward


def _note_sync(finder: Finder, ddp: Any) -> None:
    if torch.is_grad_enabled() and ddp.require_backward_grad_sync:
        finder.will_sync = True
        if not ddp._has_rebuilt_buckets and (ddp.static_graph or not ddp.find_unused_parameters):
            _will_rebuild.add(ddp)


def _begin_rebuild(finder: Finder, ddp: Any, /, *args: Any, **kwargs: Any) -> Record | None:
    """After its first synchronized backward pass, DDP agrees with its peers on new buckets."""
    if not _will_rebuild or ddp not in _will_rebuild or not torch.is_grad_enabled():
        return None
    _will_rebuild.discard(ddp)
    return finder.begin_wait("rebuild_buckets")


def _noting_mesh(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def init(mesh: Any, *args: Any, **kwargs: Any) -> None:
        original(mesh, *args, **kwargs)
        if not is_dynamo_compiling() and threads.finder is not None:
            safely(layout.from_mesh, mesh)

    return init


def _noting_destruction(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def update(group: Any) -> None:
        if group is None and (finder := threads.finder) is not None and current.session is not None:
            safely(current.session.before_group_ends, finder.structure)
        original(group)

    return update
