"""Says which process of which job this is."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, slots=True)
class Identity:
    """Which process of which job this is."""

    run_id: str
    launch_id: str
    rank: int
    local_rank: int
    world_size: int
    host: str
