"""How far a rank got, and how it stood when it last wrote."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # A start-up imports this file, and must not import numpy.
    from otel_train.diagnose.table.code import CodePlace

RUNNING = "running"
IDLE = "idle"
"""The rank's last loop ended well, and it has not shut down."""
FINISHED = "finished"
FAILED = "failed"
WRITTEN = (RUNNING, IDLE, FINISHED, FAILED)
SILENT, UNKNOWN = "silent", "unknown"
"""No rank writes these two states. The reader concludes them."""

HEARTBEAT_S = 4.0
"""A rank that runs writes at least this often, to within a second."""
SILENT_S = 12.0
CLOCKS_S = 3.0
"""Clocks that seem to differ by less are not aligned, as ranks can be this far apart."""


@dataclass(frozen=True, slots=True)
class Progress:
    host: str
    last_step: int | None
    """The step of its last finished iteration."""
    on_gpu: bool = False
    loop_end_s: float = 0.0
    """By its own clock, the last end of a `training_loop` span that neither failed nor was cut."""
    state: str = UNKNOWN
    written_s: float = 0.0
    """When it last wrote, by a clock that is the same for all ranks to within CLOCKS_S."""
    silent: bool = False
    """Whether it has stopped writing without shutting down."""
    exists: bool | None = None
    """Whether its process is still there; None if that is on another machine."""
    pid: int | None = None
    stack: str = ""
    """The stack of a silent rank, as read from outside its process."""
    own_state: str = UNKNOWN
    """The last state that it wrote itself. `state` also takes in how its process ended."""
    last_step_s: float = 0.0
    """When its last step ended, by the clock of `written_s`."""
    world_size: int = 1
    starting_memory: tuple[int, int] | None = None
    """What it held and what was free, if its start-up was running out of memory."""
    starting_at: "list[CodePlace] | None" = None
    """Where it was last seen, if it never got past its start-up."""


ByRank = dict[int, Progress]
