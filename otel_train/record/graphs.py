"""We note what a CUDA graph does, as replaying it calls no module, backward pass or optimizer."""

from dataclasses import dataclass

from otel_train.base import schema
from otel_train.record.records import Iteration


@dataclass(kw_only=True, slots=True)
class GraphContent:
    trains: bool = False
    """The graph has a backward pass."""
    steps: bool = False
    """The graph steps an optimizer."""
    has_collectives: bool = False
    guessed: bool = False
    """The graph was captured before the hooks were in place."""


@dataclass(slots=True)
class Graphs:
    """One thread is capturing this graph, and has last replayed that one."""

    captured: GraphContent | None = None
    replayed: GraphContent | None = None

    def note_step(self, iteration: Iteration | None) -> None:
        """Learn what a graph holds from the step of an optimizer."""
        if self.captured is not None:
            self.captured.steps = True
        elif self.replayed is not None and self.replayed.guessed and iteration is not None:
            # An optimizer that follows a replay shows that the graph has none.
            self.replayed.steps &= getattr(iteration.stepped, "name", "") != schema.GRAPH_REPLAY
