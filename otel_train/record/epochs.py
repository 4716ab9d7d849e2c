"""Each pass over the training loader is an epoch, unless a trainer says which epoch it is."""

import itertools

from otel_train.record.records import Iteration


class Epochs:
    """The epoch has one of two sources.

    counted from the passes --set(n)--> told by a trainer --set(None)--> counted from the passes
    """

    def __init__(self) -> None:
        self.current = 0
        self.is_told = False
        self._passes = itertools.count()

    def begin_pass(self) -> int:
        self.current = next(self._passes)
        return self.current

    def begin_again(self, first: Iteration | None) -> None:
        """Count from 0 in a new run, which has begun with that iteration."""
        if not self.is_told:
            self.current, self._passes = 0, itertools.count(1)
            if first is not None:
                first.epoch = 0

    def set(self, epoch: int | None, iteration: Iteration | None) -> None:
        """Give that epoch to the next iteration. The open one is the next, if it is undecided."""
        self.is_told = epoch is not None
        if epoch is not None:
            self.current = epoch
            if iteration is not None and not iteration.decided:
                iteration.epoch = epoch
