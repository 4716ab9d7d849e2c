"""Tells sampling that an update will learn from, from sampling that only shows the progress."""

from otel_train import schema
from otel_train.record.records import Record

CALLS, CALLS_ON_A_BATCH = 4, 16
"""So many calls of one model without gradients are a rollout. Supervised methods make a few on
each batch, as for a teacher's crops or for self-conditioning."""
MOST_UPDATES = 8
"""Between two rollouts, in a loop that did not begin with one."""


class Sampling:
    def __init__(self) -> None:
        self.by_hand = False
        """The user places the rollouts, so we look for none."""
        self._first: Record | None = None
        self._updates, self._is_rollout = 0, True

    def is_rollout(self, updates: int) -> bool:
        """The model samples, after that many updates. It may still turn out to validate."""
        if updates != self._updates:
            began_so = self._first is not None and self._first.name is schema.ROLLOUT
            self._is_rollout = began_so or updates - self._updates <= MOST_UPDATES
            self._updates = updates
        return self._is_rollout and not self.by_hand

    def note(self, rollout: Record, updates: int) -> None:
        if not updates:
            self._first = rollout
