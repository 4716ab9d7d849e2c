"""Which of a GPU's streams trains, and which of them wait for other ranks.

FSDP and its like start a collective on a side stream, and later make the training's stream wait
for an event of that stream. That later call is where the time is lost.
"""

import weakref
from typing import Any


class Streams:
    def __init__(self, cuda: Any, index: int) -> None:
        self.training = self._default = cuda.default_stream(index)
        self._cuda, self._index = cuda, index
        self._communicating: set[Any] = set()
        self._events: weakref.WeakSet[Any] = weakref.WeakSet()
        """Those that follow a collective, and that the training has not waited for yet."""
        self._joined = False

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

    def note_collective(self) -> bool:
        """One is started or waited for on the current stream. Say if that is a side stream."""
        if aside := self._is_aside(current := self._current()):
            self._communicating.add(current)
        return aside

    def note_record(self, event: Any, stream: Any) -> None:
        if not self._communicating:
            return
        if self._is_aside(stream := stream or self._current()) and stream in self._communicating:
            self._events.add(event)
        else:
            self._events.discard(event)

    def note_wait(self, event: Any, stream: Any) -> bool:
        """`stream` will wait for `event`. Say if that is the training waiting for other ranks."""
        if event not in self._events:
            return False
        if self._is_aside(stream := stream or self._current()):
            self._communicating.add(stream)
            return False
        self._events.discard(event)
        self._joined = True
        return True

    def _is_aside(self, stream: Any) -> bool:
        return not (stream == self.training or stream == self._default)

    def _current(self) -> Any:
        return self._cuda.current_stream(self._index)
