"""A rollout is sampling that an update learns from. Other sampling only shows the progress."""

from otel_train.base import schema
from otel_train.record.records import Record

CALLS, CALLS_ON_A_BATCH = 4, 16
"""So many calls of one model without gradients are a rollout. Supervised methods make a few on
each batch, as for a teacher's crops or for self-conditioning."""
MOST_UPDATES = 8
"""This many updates may lie between two rollouts, in a loop that did not begin with one."""


def looks_like_rollout(calls: int, forward: Record | None, *, on_a_batch: bool) -> bool:
    """Judge that many calls without gradients, which `forward` has joined."""
    if calls < (CALLS_ON_A_BATCH if on_a_batch else CALLS) or forward is None:
        return False
    if on_a_batch or forward.name is schema.ROLLOUT:
        return True
    # An environment answers between the calls. An evaluation that lacks `eval()` only calls.
    between_ns = sum(gap.end_ns - gap.start_ns for gap in forward.gaps)
    return len(forward.gaps) >= CALLS - 1 and 2 * between_ns > forward.end_ns - forward.start_ns


class Rollouts:
    """Sampling counts as a rollout if it is frequent, or if the loop began with a rollout.

    frequent --more than MOST_UPDATES without sampling--> rare --sampling soon again--> frequent
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.by_hand = False
        """The user places the rollouts, so we look for none."""
        self._first: Record | None = None
        self._updates, self._frequent = 0, True

    def is_rollout(self, updates: int, *, maybe_shown: bool) -> bool:
        """Judge sampling that follows that many updates. It may still turn out to validate.

        Many scripts show a text every n steps, from step 0. So if it is `maybe_shown`, to have
        begun with one proves nothing.
        """
        if updates != self._updates:
            self._updates, self._frequent = updates, updates - self._updates <= MOST_UPDATES
        began_so = self._first is not None and self._first.name is schema.ROLLOUT
        return (self._frequent or (began_so and not maybe_shown)) and not self.by_hand

    def note(self, rollout: Record, updates: int) -> None:
        if not updates:
            self._first = rollout
