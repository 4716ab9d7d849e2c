"""We find the compiled functions that have collectives, as no hook sees those start or wait.

Each process group counts its collectives. So one call of a function is watched, and one backward
pass: if the counts rise by more than the hooks have seen, the rest was inside the graphs.
"""

import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch.distributed as dist

from otel_train.base.guard import pass_on_if_users


def process_groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map) if dist.is_available() else []


def collectives_started() -> int:
    count = 0
    for group in process_groups():
        # Not every backend counts, and a group that this rank is not in is only a placeholder.
        try:
            count += group._get_sequence_number_for_group() if group.size() > 1 else 0
        except (AttributeError, RuntimeError) as error:
            pass_on_if_users(error)
    return count


def _backward() -> None:
    """Stand for the backward pass among the watched functions."""


class _Watch:
    """The process has one watch, as a GPU's backward pass runs in another thread."""

    frame: FrameType | None = None
    """The frame of the call that is being watched."""
    has_met_any = False

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[Callable[..., Any], bool]
        self._known = weakref.WeakKeyDictionary()
        self._function: Callable[..., Any] | None = None
        self._expected, self._found = 0, False

    def begin_call(self, frame: FrameType, function: Callable[..., Any]) -> bool:
        """Return whether the function is known to have collectives."""
        if function not in self._known and self.frame is None:
            self.frame, self._function, self._found = frame, function, False
            self._expected = collectives_started()
        return self._known.get(function, False)

    def end_call(self) -> bool:
        """Return whether the watched call had unseen collectives."""
        self.begin_wait()
        function, self.frame, self._function = self._function, None, None
        if function is not None:
            self._known[function], self.has_met_any = self._found, True
        return function is not None and self._found

    def begin_backward(self, frame: FrameType) -> bool:
        """Return whether the backward pass is known to have unseen collectives."""
        return bool(self._known) and self.begin_call(frame, _backward)

    def compiled(self) -> None:
        """Forget all, as any function may have a new graph, and compiling has collectives too."""
        self._known.clear()
        self._function = None

    def saw_start(self) -> None:
        self._expected += 1

    def begin_wait(self) -> None:
        if self.frame is not None:
            self._found |= collectives_started() > self._expected

    def end_wait(self) -> None:
        if self.frame is not None:
            self._expected = collectives_started()


watch = _Watch()
