"""Which of a GPU's streams trains, and which of them wait for other ranks.

FSDP and its like start a collective on a side stream, and later make the training's stream wait
for an event of that stream. That later call is where the time is lost.
"""

from typing import Any

_NOTE = "_otel_train_follows_collective"
"""An attribute of the events that follow a collective, until the training has waited for them.

It goes when the event goes. A set of ours would keep events alive, a weak one crashes some versions
of torch from 2.10 on, and a set of ids would take a new event for a freed one.
"""


class Streams:
    def __init__(self, cuda: Any, index: int) -> None:
        self.training = self._default = cuda.default_stream(index)
        self._cuda, self._index = cuda, index
        self._communicating: set[Any] = set()
        self._token = object()
        """The value of our notes, which tells them from those of an earlier run."""
        self._joined = False
        self._in_flight = False
        """A collective has been started that the training has not waited for."""

    @property
    def waits_unseen(self) -> bool:
        """Whether collectives run on side streams, and we never saw the training wait for one."""
        return bool(self._communicating) and not self._joined

    def follow(self, computes: bool) -> Any:
        """Return the training's stream: the default one, or that on which the model last ran."""
        current = self._current()
        if computes or current == self._default:
            self.training = current
        return self.training

    def note_collective(self, *, at_once: bool) -> bool:
        """One is started or waited for on the current stream. Say if that is a side stream.

        A call that returns `at_once` does not make that stream wait.
        """
        if aside := self._is_aside(current := self._current()):
            self._communicating.add(current)
        self._in_flight = aside or at_once
        return aside

    def note_sync(self, target: Any) -> bool:
        """The host waits for a stream, an event or, with None, the whole device. Say if that is a
        wait for other ranks."""
        if not self._in_flight:
            return False
        if waits := target is None or self._is_noted(target) or target in self._communicating:
            self._in_flight, self._joined = False, True
        return waits

    def note_record(self, event: Any, stream: Any) -> None:
        if not self._communicating:
            return
        if self._is_aside(stream := stream or self._current()) and stream in self._communicating:
            setattr(event, _NOTE, self._token)
        elif self._is_noted(event):
            delattr(event, _NOTE)

    def note_wait(self, event: Any, stream: Any) -> bool:
        """`stream` will wait for `event`. Say if that is the training waiting for other ranks."""
        if not self._is_noted(event):
            return False
        if self._is_aside(stream := stream or self._current()):
            self._communicating.add(stream)
            return False
        delattr(event, _NOTE)
        self._in_flight, self._joined = False, True
        return True

    def _is_noted(self, event: Any) -> bool:
        return getattr(event, _NOTE, None) is self._token

    def _is_aside(self, stream: Any) -> bool:
        return not (stream == self.training or stream == self._default)

    def _current(self) -> Any:
        return self._cuda.current_stream(self._index)
