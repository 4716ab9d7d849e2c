"""Reads a rank's replica and pipeline stage off a `DeviceMesh`."""

import re
from typing import Any

_PIPELINE = re.compile(r"pp|pipe|pipeline(_parallel)?")
_SAME_BATCH = re.compile(r"tp|cp|sp|mp|etp|(tensor|context|sequence|model)(_parallel)?")
# Experts are spread over ranks that have batches of their own.
_OWN_BATCH = re.compile(
    r"(d|fsd|dd|hsd|e)p(_\w+)?|efsdp|batch|replica(te)?|shard|(data|expert)(_parallel)?"
)


def place_in(mesh: Any) -> tuple[int, int]:
    """Return this rank's replica and stage, or raise ValueError if the names do not tell."""
    names = getattr(mesh, "mesh_dim_names", None)
    coordinate = mesh.get_coordinate() if names else None
    if not names or coordinate is None:
        raise ValueError(
            "set_layout needs a DeviceMesh that holds this rank and has mesh_dim_names; "
            "or pass replica= and pipeline_stage="
        )
    replica = stage = 0
    for name, index, size in zip(names, coordinate, mesh.shape, strict=True):
        word = name.strip().lower()
        if _PIPELINE.fullmatch(word):
            stage = index
        elif _OWN_BATCH.fullmatch(word):
            replica = replica * size + index
        elif not _SAME_BATCH.fullmatch(word):
            raise ValueError(
                f"the mesh dimension {name!r} is none of the usual ones (dp, dp_replicate, "
                "dp_shard, tp, cp, pp); pass replica= and pipeline_stage="
            )
    return replica, stage
