"""Hooks for the waits for other ranks, the device mesh, and the end of the process group."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from otel_train.hooks import layout
from otel_train.hooks.modules import modules
from otel_train.hooks.patching import Begin, Patches, threads
from otel_train.record.machine import LoopMachine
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
        patches.time(dist, name, _waiting(name), aliases=True)
    patches.time(dist.Work, "wait", _waiting("wait"))
    patches.when_imported("torch.distributed._functional_collectives", _install_functional)
    ddp = torch.nn.parallel.DistributedDataParallel
    patches.time(ddp, "_sync_buffers", _waiting("broadcast_buffers"))
    patches.time(ddp, "_pre_forward", _begin_rebuild)
    patches.time(ddp, "_post_forward", _note_sync)
    patches.after(dist.device_mesh.DeviceMesh, "__init__", _note_mesh)
    # Unlike destroy_process_group itself, this cannot have been imported by name.
    patches.time(dist.distributed_c10d, "_update_default_pg", _note_destruction)


def _waiting(operation: str) -> Begin:
    def begin(machine: LoopMachine, /, *args: Any, **kwargs: Any) -> Record | None:
        return None if kwargs.get("async_op") else machine.begin_wait(operation)

    return begin


def _install_functional(patches: Patches, module: Any) -> None:
    """DTensor's collectives return at once, and the first use of their result waits."""

    def begin(machine: LoopMachine, tensor: Any) -> Record | None:
        return None if tensor.completed else machine.begin_wait("wait_tensor")

    for name in ("trigger_wait", "wait"):
        patches.time(module.AsyncCollectiveTensor, name, begin)


def _note_sync(machine: LoopMachine, ddp: Any, /, *args: Any, **kwargs: Any) -> None:
    if torch.is_grad_enabled() and ddp.require_backward_grad_sync:
        modules.will_sync = True
        if not ddp._has_rebuilt_buckets and (ddp.static_graph or not ddp.find_unused_parameters):
            _will_rebuild.add(ddp)


def _begin_rebuild(machine: LoopMachine, ddp: Any, /, *args: Any, **kwargs: Any) -> Record | None:
    """After its first synchronized backward pass, DDP agrees with its peers on new buckets."""
    if not _will_rebuild or ddp not in _will_rebuild or not torch.is_grad_enabled():
        return None
    _will_rebuild.discard(ddp)
    return machine.begin_wait("rebuild_buckets")


def _note_mesh(_: None, mesh: Any, /, *args: Any, **kwargs: Any) -> None:
    if threads.machine is not None:
        layout.from_mesh(mesh)


def _note_destruction(machine: LoopMachine, group: Any) -> None:
    if group is None and current.session is not None:
        current.session.flusher.before_group_ends(machine)
