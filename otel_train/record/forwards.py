"""Calls are joined into one span: a model and its loss into a forward, many into a rollout."""

from otel_train.base import schema
from otel_train.record.recorder import Recorder
from otel_train.record.records import Record, now_ns
from otel_train.sensors.cuda import Mark

_MAX_WAITS = 100
_MAX_GAPS = 1000
_SHORTEST_GAP_NS = 1_000_000
"""Less time between two calls is only Python on its way from one to the next."""


class PausedForward:
    """A forward or a rollout is paused when a call returns. It ends there, unless a call follows.

    open --take--> paused --end--> published
      ^              |
      +---resume-----+
    """

    def __init__(self, recorder: Recorder) -> None:
        self.record: Record | None = None
        self.keeps_any = False
        """If this is false, `end` has nothing to do."""
        self._recorder = recorder
        self._waits: list[Record] = []
        self._rollout: Record | None = None
        """The rollout that ended as this forward began. An environment's step would continue it."""
        self._calls: dict[int, int] = {}
        self._has_graph = False

    def take(self, record: Record) -> bool:
        """End `record` and keep it back, if it may go on or may turn out to be in this one."""
        stack, paused = self._recorder.stack, self.record
        if not stack or stack[-1] is not record or record.suppressed:
            return False
        if record.name is schema.FORWARD or record.name is schema.ROLLOUT:
            self.record, self.keeps_any = record, True
        elif record.name is schema.COLLECTIVE and paused and paused.parent is record.parent:
            # A wait is part of the forward if that goes on, as when features are gathered.
            self._waits.append(record)
        else:
            return False
        self._recorder.close(record, publish=False)
        if len(self._waits) >= _MAX_WAITS or len(record.gaps) >= _MAX_GAPS:
            self.end()
        return True

    def count_call(self, module: int, builds_graph: bool, without_grad: bool) -> int:
        """Return how often this forward has called the module, or 0 if the forward has a graph."""
        if builds_graph and self.record is not None:
            self.end_rollout()
        if self.record is None:
            self._calls, self._has_graph = {}, False
        self._has_graph |= builds_graph
        if self._has_graph or not without_grad:
            return 0
        calls = self._calls[module] = self._calls.get(module, 0) + 1
        return calls

    def resume(self) -> Record | None:
        """Open the paused record again, if nothing else has been opened since. Otherwise end it."""
        record = self.record
        if record is None:
            return None
        if record.parent is not self._recorder.stack[-1]:
            self.end()
            return None
        if record.name is schema.FORWARD and now_ns() - record.end_ns >= _SHORTEST_GAP_NS:
            self._note_gaps(record)
        for wait in self._waits:
            wait.parent = record
            record.waits += 1
            self._recorder.publish(wait)
        self.record, self._waits = None, []
        self._recorder.resume(record)
        return record

    def resume_as_rollout(self, *, with_graph: bool) -> Record | None:
        """Turn the calls so far into a rollout. They may have built a graph only `with_graph`."""
        record, earlier = self.record, self._rollout
        if record is not None and record.name is schema.FORWARD:
            # The worker may have read its waits, and taken them off the time of `forward`.
            booked = record.waits and not self._recorder.holds
            if booked or (self._has_graph and not with_graph):
                self.end()
                return None
            record.name, record.gaps = schema.ROLLOUT, ()
            if earlier is not None and earlier.parent is record.parent and not record.waits:
                record.suppressed, record.parent, record.end_ns = True, earlier, now_ns()
                self.record, self._rollout = earlier, None
        return self.resume()

    def end_rollout(self) -> None:
        """Let a paused rollout last until now, as its rewards follow its last call."""
        rollout = self.record
        if rollout is not None and rollout.name is schema.ROLLOUT and self.resume():
            self._recorder.close(rollout, publish=False)
            self.end()
            self._rollout, self.keeps_any = rollout, True

    def kept(self) -> list[Record]:
        return [each for each in (self._rollout, self.record, *self._waits) if each is not None]

    def end(self, *, learning: bool = False) -> None:
        if self.record is not None and learning and self.record.name is schema.ROLLOUT:
            self.end_rollout()
        if self._rollout is not None:
            self._recorder.publish(self._rollout)
            self._rollout = None
        if self.record is not None:
            self._recorder.publish(self.record)
            while self._waits:
                self._recorder.publish(self._waits.pop(0))
            self.record = None
        self.keeps_any = False

    def drop(self) -> None:
        """End a forward without giving it a span."""
        self.end_rollout()
        if self.record is not None:
            self.record.suppressed = True
        self.end()

    def _note_gaps(self, forward: Record) -> None:
        last = forward
        for wait in self._waits:
            _add_gap(forward, last, wait.start_ns, wait.start_mark)
            last = wait
        _add_gap(forward, last, now_ns(), self._recorder.clock.mark(computes=True))


def _add_gap(forward: Record, after: Record, end_ns: int, end_mark: Mark | None) -> None:
    if end_ns - after.end_ns >= _SHORTEST_GAP_NS:
        gap = Record()
        gap.name, gap.start_ns, gap.end_ns = schema.OTHER, after.end_ns, end_ns
        gap.start_mark, gap.end_mark = after.end_mark, end_mark
        forward.gaps += (gap,)
