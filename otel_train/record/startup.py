"""A thread's loop asks the session to get ready, before each of its first iterations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from otel_train.base.settings import Settings
from otel_train.record.recorder import Recorder
from otel_train.record.records import Iteration, Loop

_PREPARATIONS = 10
"""One is not enough, as a model may reach its GPU only after the first batch is loaded."""


class SessionLink(Protocol):
    """A thread's loop needs only this much of the session."""

    settings: Settings
    between_iterations: Callable[[], None] | None

    def new_loop(self) -> Loop: ...

    def prepare_iterations(self, recorder: Recorder) -> int | None:
        """Get ready for a step, and return the number of ranks, or None if it is too early."""

    def loop_ended(self, failed: bool) -> None: ...


@dataclass(slots=True)
class Startup:
    """Under `otel-train run` a process is dormant until it shows that it trains.

    dormant --wake--> preparing --prepare, ten times--> ready
    """

    session: SessionLink
    _recorder: Recorder
    dormant: bool = False
    is_ready: bool = False
    preparations: int = 0
    world_size: int = 1

    def prepare(self) -> None:
        if (world_size := self.session.prepare_iterations(self._recorder)) is not None:
            self.preparations, self.world_size = self.preparations + 1, world_size
            self.is_ready = self.preparations >= _PREPARATIONS

    def begin_again(self, session: SessionLink) -> None:
        """The loop goes on in another run."""
        self.session, self.is_ready, self.preparations = session, False, 0
        self.prepare()

    def wake(self, iteration: Iteration | None) -> None:
        """Note that the process trains, or that its user wants spans."""
        if self.dormant:
            self.dormant = False
            if iteration is not None:
                self.prepare()
