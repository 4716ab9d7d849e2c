"""An update of the weights shows as an optimizer's step, or else as weights that have changed."""

from collections.abc import Callable
from dataclasses import dataclass, field

from otel_train.record.records import Iteration, Record

_MOST_OPTIMIZERS = 8


@dataclass(slots=True)
class Updates:
    """The loop watches the weights only for as long as it knows of no optimizer.

    not watching --a backward pass ends--> watching the weights --they change--> updated
         ^                                       |
         +--- a forward, or an optimizer's step -+
    """

    seen: bool = False
    """There has been an update since the hooks were put in place."""
    has_optimizer: bool = False
    weights_moved: Callable[[], bool] | None = None
    """It says whether the weights have changed since the last backward pass."""
    backward: Record | None = None
    """The last backward pass that the hooks saw."""
    step: Record | None = None
    """The last optimizer step that torch's hooks opened."""
    inner_steps: int = 0
    """The steps that are open inside it. One optimizer can wrap another, or call its base class."""
    _used: Record | None = None
    """The last backward pass whose gradients an optimizer has used."""
    _users: list[int] = field(default_factory=list)
    """The optimizers that were the first to step after a backward pass, ending with the latest."""
    _take_turns: bool = False

    def note_step(self, optimizer: int) -> bool:
        """Return whether several optimizers take turns, each with a backward pass of its own.

        Two that share one pass do not, and nor does one that replaces another for good.
        """
        if self.backward is not self._used and not self._take_turns:
            self._used = self.backward
            if self._users[-1:] != [optimizer]:
                self._take_turns = optimizer in self._users
                self._users = [*self._users[-_MOST_OPTIMIZERS:], optimizer]
        return self._take_turns

    def forget_turns(self) -> None:
        self._users, self._take_turns = [], False

    def check_weights(self, iteration: Iteration | None) -> None:
        """If the watched weights have changed, count the last backward pass as the step."""
        if self.weights_moved is not None and self.weights_moved():
            self.weights_moved, self.seen = None, True
            if iteration is not None and iteration.backwards:
                iteration.stepped = iteration.stepped or self.backward
