"""What is known of a lack of memory."""

from typing import NamedTuple

GPU_MEMORY, HOST_MEMORY = "gpu_memory", "host_memory"


class Shortage(NamedTuple):
    cause: str
    evidence: str
    advice: str
    has_figures: bool = False
    """The evidence has all the figures of torch's message."""
