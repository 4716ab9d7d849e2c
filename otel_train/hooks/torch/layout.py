"""The first guess of this rank's replica and pipeline stage stays, but `set_layout` wins."""

import sys
from typing import Any

import torch.distributed as dist

from otel_train.runtime import current
from otel_train.runtime.ranks.mesh import place_in


def from_mesh(mesh: Any) -> None:
    """Use a mesh if it covers the whole job and has the usual names."""
    if current.session is None or not dist.is_initialized() or mesh.size() != dist.get_world_size():
        return
    try:
        current.session.resource.set_layout(*place_in(mesh), by_hand=False)
    except ValueError:
        return


def from_module(module: Any) -> None:
    """Sharded weights know their mesh, also one that was made before the hooks were in place."""
    tensors = sys.modules.get("torch.distributed.tensor")
    if tensors is None or current.session is None or current.session.resource.layout:
        return
    weights = (each for each in module.parameters() if isinstance(each, tensors.DTensor))
    for mesh in {id(each.device_mesh): each.device_mesh for each in weights}.values():
        if hasattr(mesh, "_get_root_mesh"):
            from_mesh(mesh._get_root_mesh())
        else:
            # Before torch 2.10.
            resources: Any = dist.device_mesh._mesh_resources
            from_mesh(resources.get_root_mesh(mesh))


def from_stage(stage: Any) -> None:
    """Without a mesh, the ranks of one pipeline are one replica."""
    if current.session is None or current.session.resource.layout:
        return
    from_module(stage.submod)
    ranks = dist.get_process_group_ranks(stage.group or dist.group.WORLD)
    adjacent = max(ranks) - min(ranks) == len(ranks) - 1
    replica = min(ranks) // len(ranks) if adjacent else min(ranks)
    current.session.resource.set_layout(replica, stage.group_rank, by_hand=False)
