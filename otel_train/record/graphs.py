"""What a CUDA graph does. Replaying it calls no module, backward pass or optimizer."""

from dataclasses import dataclass


@dataclass(kw_only=True, slots=True)
class GraphContent:
    trains: bool = False
    """It has a backward pass."""
    steps: bool = False
    """It steps an optimizer."""
    has_collectives: bool = False
    guessed: bool = False
    """It was captured before the hooks were in place."""
