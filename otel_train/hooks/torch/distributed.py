"""These hooks report waits for other ranks, the device mesh, and the end of the process group."""

import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

from otel_train.hooks import missing
from otel_train.hooks.patching import Begin, Patches, threads
from otel_train.hooks.torch import inspection, layout
from otel_train.hooks.torch.inspection import replicas
from otel_train.hooks.torch.modules import modules
from otel_train.hooks.torch.unseen import watch
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record
from otel_train.runtime import current
from otel_train.runtime.ranks.store import process_group

_COLLECTIVES = (
    "all_gather",
    "all_gather_object",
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
    "scatter",
    "scatter_object_list",
    "send",
    "send_object_list",
)
_RENAMED = (
    ("all_gather_single", "all_gather_into_tensor"),
    ("reduce_scatter_single", "reduce_scatter_tensor"),
)
_WAITING_MODULES = (
    "torch.distributed.",
    "torch._C._distributed",
    "torch.nn.parallel.",
    "deepspeed.",
)

_will_rebuild: "weakref.WeakSet[Any]" = weakref.WeakSet()


def install(patches: Patches) -> None:
    if not dist.is_available():
        return
    for name in _COLLECTIVES:
        time_collective(patches, dist, name)
    for names in _RENAMED:
        for name in patches.either(dist, *names):
            time_collective(patches, dist, name)
    patches.time(dist.Work, "wait", _waiting("wait"), _end_wait)
    patches.when_imported("torch.distributed._functional_collectives", _install_functional)
    ddp = torch.nn.parallel.DistributedDataParallel
    patches.after(ddp, "__init__", replicas.note_wrapper)
    patches.callback(replicas.silent.clear)
    patches.time(ddp, "_sync_buffers", _waiting("broadcast_buffers"), _end_wait)
    patches.time(ddp, "_pre_forward", _begin_rebuild, _end_wait)
    patches.time(ddp, "_post_forward", _note_sync)
    patches.after(dist.device_mesh.DeviceMesh, "__init__", _note_mesh)
    # `destroy_process_group` calls this only when the default group ends.
    patches.time(dist.distributed_c10d, "_update_default_pg", _note_destruction)


def waits_are_unhooked() -> bool:
    """Return whether a hook on a wait for other ranks is off, so the wait passes for work."""
    if process_group() is None or dist.get_world_size() == 1:
        return False
    return any(name.startswith(_WAITING_MODULES) for name in missing.names)


def time_collective(patches: Patches, owner: Any, name: str) -> None:
    patches.time(owner, name, _waiting(name), _end_wait)


def _waiting(operation: str) -> Begin:
    def begin(machine: LoopMachine, /, *args: Any, **kwargs: Any) -> Record | None:
        if replicas.silent or inspection.steps:
            numbers = replicas.note_collective(operation, args, kwargs)
            if step := inspection.steps.get(machine):
                step.setup.note_collective(operation, numbers)
        record = _begin_wait(machine, operation, is_async=bool(kwargs.get("async_op")))
        if record is None and operation != "wait":
            watch.saw_start()
        return record

    return begin


def _begin_wait(machine: LoopMachine, operation: str, *, is_async: bool = False) -> Record | None:
    aside = (streams := machine.streams()) is not None and streams.note_collective(
        is_async=is_async
    )
    # On a side stream, the training waits only later, for an event: see hooks/torch/gpu.py.
    if is_async or (aside and not _blocks_host(operation)):
        return None
    if (record := machine.waits.begin(operation)) is not None:
        watch.begin_wait()
    return record


def _end_wait(machine: LoopMachine, record: Record, error: BaseException | None) -> None:
    watch.end_wait()
    machine.end(record, error)


def _blocks_host(operation: str) -> bool:
    if "object" in operation or "barrier" in operation or not dist.is_initialized():
        return True
    return dist.get_backend() == "gloo" or os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1"


def _install_functional(patches: Patches, module: Any) -> None:
    """DTensor's collectives return at once, and the first use of their result waits."""

    def begin(machine: LoopMachine, tensor: Any) -> Record | None:
        if tensor.completed:
            return None
        watch.saw_start()
        return _begin_wait(machine, "wait_tensor")

    for name in ("trigger_wait", "wait"):
        patches.time(module.AsyncCollectiveTensor, name, begin, _end_wait)


def _note_sync(machine: LoopMachine, ddp: Any, /, *args: Any, **kwargs: Any) -> None:
    if replicas.silent:
        replicas.note_forward(ddp)
    if torch.is_grad_enabled() and ddp.require_backward_grad_sync:
        modules.will_sync = True
        if not ddp._has_rebuilt_buckets and (ddp.static_graph or not ddp.find_unused_parameters):
            _will_rebuild.add(ddp)


def _begin_rebuild(machine: LoopMachine, ddp: Any, /, *args: Any, **kwargs: Any) -> Record | None:
    """After its first synchronized backward pass, DDP agrees with its peers on new buckets."""
    if not _will_rebuild or ddp not in _will_rebuild or not torch.is_grad_enabled():
        return None
    _will_rebuild.discard(ddp)
    return _begin_wait(machine, "rebuild_buckets")


def _note_mesh(_: None, mesh: Any, /, *args: Any, **kwargs: Any) -> None:
    if threads.machine is not None:
        layout.from_mesh(mesh)


def _note_destruction(machine: LoopMachine, group: Any) -> None:
    if group is None and current.session is not None:
        current.session.flusher.before_group_ends(machine)
