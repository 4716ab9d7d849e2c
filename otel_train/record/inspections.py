"""Chooses the inspected steps by the number of updates, so all ranks agree without talking."""

from collections.abc import Callable
from typing import Protocol

from otel_train.record.inspected import Inspected
from otel_train.record.records import Iteration

EARLY_STEPS = (7, 14, 23, 44, 83, 166, 317, 644, 1283, 2558)
LATER_EVERY = 4001
"""They are odd and even in turn, as a GAN's steps may alternate. They seldom meet what a script
does every 10, 16 or 100 steps."""


class Probe(Protocol):
    """The hooks look into one step through this."""

    def finish(self, iteration: Iteration) -> Inspected | None: ...

    def abandon(self) -> None: ...


class Inspections:
    """Starts a probe between two training iterations, and gives its result to the second."""

    def __init__(self, warm_up_steps: int) -> None:
        self.probe: Probe | None = None
        self._start: Callable[[], Probe | None] | None = None
        self._offset = max(0, warm_up_steps - 1)
        self.due = self._after(0)
        """The next inspected step follows this many updates."""

    def use(self, start: Callable[[], Probe | None] | None, updates: int) -> None:
        """The hooks have come, or with None have gone."""
        self.abandon()
        self._start = start
        self.begin_if_due(updates)

    def begin_if_due(self, updates: int) -> None:
        if updates > self.due:
            self.due = self._after(updates - 1)
        if updates == self.due and self._start is not None and self.probe is None:
            self.probe = self._start()

    def begin_run(self) -> None:
        self.abandon()
        self.due = self._after(0)

    def finish(self, iteration: Iteration) -> None:
        probe, self.probe = self.probe, None
        if probe is not None:
            iteration.inspected = probe.finish(iteration)

    def abandon(self) -> None:
        probe, self.probe = self.probe, None
        if probe is not None:
            probe.abandon()

    def _after(self, updates: int) -> int:
        steps = updates - self._offset
        later = steps + LATER_EVERY - (steps - EARLY_STEPS[-1]) % LATER_EVERY
        return self._offset + next((each for each in EARLY_STEPS if each > steps), later)
