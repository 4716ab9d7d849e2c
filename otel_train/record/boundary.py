"""A boundary is the moment from which the records may belong to a new model, and so to a new run.

That is known only once the next training iteration is over. Until then the worker leaves the
records after the boundary in the queue, so that they can still go to another run.
"""

import copy
from collections import deque
from typing import Literal, Protocol

from otel_train.base import schema
from otel_train.record.records import Iteration, Loop, Record, TraceWindow, Validation, now_ns

_MOST_KEPT = 20_000
_LONGEST_NS = 1800 * 10**9


class Boundary(Record):
    """The boundary is a record in the queue, and no span.

    open --claim--> claimed --take_records--> passable
      +------------give_up--------------------^
    """

    suppressed = True

    def __init__(self, window: TraceWindow | None, iteration: Iteration | None) -> None:
        """`window` and `iteration` are the open ones."""
        self.start_ns = self.end_ns = now_ns()
        self.last = iteration if iteration is not None and iteration.updated else None
        """The old model's last iteration, which ends only as the next one begins."""
        self.window = window
        """The old model's window, if its loop goes on past the boundary."""
        if iteration is not None and not (iteration.decided or iteration.worked):
            self.start_ns = iteration.start_ns
        # `setdefault` is atomic, so only one of two threads gets its way.
        self._state: dict[None, Literal["claimed", "passable"]] = {}

    def claim(self) -> bool:
        """Keep the records back for good. Return False if the worker may have read some."""
        return self._state.setdefault(None, "claimed") == "claimed"

    def give_up(self) -> None:
        """Let the records go to the present run, unless they are claimed. Any thread may."""
        self._state.setdefault(None, "passable")

    def release(self) -> None:
        self._state[None] = "passable"

    def keeps_back(self, queued: deque[Record]) -> bool:
        if len(queued) > _MOST_KEPT or now_ns() - self.end_ns > _LONGEST_NS:
            self.give_up()
        return self._state.get(None) != "passable"

    def take_records(self, queued: deque[Record]) -> list[Record]:
        """Take the new model's records out of the queue, and end the old model's loop in it."""
        after: deque[Record] = deque()
        while queued[-1] is not self:
            after.appendleft(queued.pop())
        queued.extend(each for each in after if self._is_old(each) and each is not self.window)
        if (last := self.last) is not None and (step := last.stepped) is not None:
            # It has lasted through the making of the new model.
            last.end_ns, last.end_mark = step.end_ns, step.end_mark
        if self.window is not None:
            ended = copy.copy(self.window)
            ended.last, ended.end_ns, ended.end_mark = True, self.start_ns, None
            queued.append(ended)
        self.release()
        return [each for each in after if not self._is_old(each)]

    def move(self, records: list[Record], window: TraceWindow, loop: Loop) -> None:
        """Make these records, ended or open, the beginning of `loop` in a new run."""
        window.loop, window.ordinal = loop, 0
        window.start_ns, window.start_mark = self.start_ns, None
        for record in (each for each in records if each is not window):
            if record.start_ns < self.start_ns:
                record.start_ns, record.start_mark = self.start_ns, None
            if record.parent is not None and record.parent.start_ns < self.start_ns:
                record.parent = window
            if isinstance(record, Iteration | Validation):
                record.step = 0
            elif record.attributes and schema.STEP in record.attributes:
                record.attributes[schema.STEP] = 0

    def _is_old(self, record: Record) -> bool:
        iteration = record if isinstance(record, Iteration) else record.parent
        if isinstance(iteration, Iteration) and iteration.validation is not None:
            record = iteration.validation
        # A note has only an end.
        return (record.start_ns or record.end_ns) < self.start_ns


class Judge(Protocol):
    """The hooks know the weights, so they tell whether the model is a new one."""

    def judge(self, boundary: Boundary, first: Iteration | None, *, failed: bool) -> None: ...
