"""Joins the module calls of one micro-batch, such as a model and its loss, into one forward."""

from otel_train.record.recorder import Recorder
from otel_train.record.records import Record

_MAX_WAITS = 100


class PausedForward:
    """A forward whose last call has returned. It has ended there, unless another call follows."""

    def __init__(self, recorder: Recorder) -> None:
        self.record: Record | None = None
        self._recorder = recorder
        self._waits: list[Record] = []

    def pause(self, forward: Record) -> None:
        self._recorder.pause(forward)
        self.record = forward

    def hold(self, wait: Record) -> None:
        """End a wait that is part of the forward if that goes on, as when features are gathered."""
        self._recorder.pause(wait)
        self._waits.append(wait)
        if len(self._waits) >= _MAX_WAITS:
            self.end()

    def resume(self) -> Record | None:
        """Open the forward again, if there is one and nothing else has been opened since."""
        forward = self.record
        if forward is None or forward.parent is not self._recorder.stack[-1]:
            return None
        for wait in self._waits:
            wait.parent = forward
        self.drop()
        self._recorder.resume(forward)
        return forward

    def end(self) -> None:
        if self.record is not None:
            self._recorder.publish(self.record)
            self.drop()

    def drop(self) -> None:
        """Forget the forward, without giving it a span."""
        self.record = None
        if self._waits:
            for wait in self._waits:
                self._recorder.publish(wait)
            self._waits.clear()
