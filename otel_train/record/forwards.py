"""Joins the module calls of one micro-batch, such as a model and its loss, into one forward."""

from otel_train import schema
from otel_train.record.recorder import Recorder
from otel_train.record.records import Record

_MAX_WAITS = 100


class PausedForward:
    """A forward whose last call has returned. It has ended there, unless another call follows."""

    def __init__(self, recorder: Recorder) -> None:
        self.record: Record | None = None
        self._recorder = recorder
        self._waits: list[Record] = []

    def take(self, record: Record) -> bool:
        """End `record` and keep it back, if it is a forward or may turn out to be in this one."""
        stack, forward = self._recorder.stack, self.record
        if not stack or stack[-1] is not record or record.void:
            return False
        if record.name is schema.FORWARD:
            self.record = record
        elif record.name is schema.COLLECTIVE and forward and forward.parent is record.parent:
            # A wait is part of the forward if that goes on, as when features are gathered.
            self._waits.append(record)
        else:
            return False
        self._recorder.pause(record)
        if len(self._waits) >= _MAX_WAITS:
            self.end()
        return True

    def resume(self) -> Record | None:
        """Open the forward again, if nothing else has been opened since. Otherwise end it."""
        forward = self.record
        if forward is None or forward.parent is not self._recorder.stack[-1]:
            self.end()
            return None
        for wait in self._waits:
            wait.parent = forward
            self._recorder.publish(wait)
        self.record, self._waits = None, []
        self._recorder.resume(forward)
        return forward

    def kept(self) -> list[Record]:
        return [] if (forward := self.record) is None else [forward, *self._waits]

    def end(self) -> None:
        if self.record is not None:
            for record in self.kept():
                self._recorder.publish(record)
            self.record, self._waits = None, []

    def drop(self) -> None:
        """End the forward without giving it a span."""
        if self.record is not None:
            self.record.void = True
            self.end()
