"""We follow which of a GPU's streams trains, and which of them wait for other ranks.

FSDP and its like start a collective on a side stream, and later make the training's stream wait
for an event of that stream. That later call is where the time is lost.
"""

from typing import Any, NamedTuple

_NOTE = "_otel_train_follows_collective"
"""An attribute of the events that follow a collective, until the training has waited for them.

It goes when the event goes. A set of ours would keep events alive, a weak one crashes some versions
of torch from 2.10 on, and a set of ids would take a new event for a freed one.
"""
_NONE: frozenset[Any] = frozenset()


class _Note(NamedTuple):
    run: object
    """This tells our notes from those of an earlier run."""
    sources: frozenset[Any]
    """The side streams whose collectives the event follows."""


class Streams:
    def __init__(self, cuda: Any, index: int) -> None:
        self.training = self.default = cuda.default_stream(index)
        self._cuda, self._index = cuda, index
        self._communicating: dict[Any, frozenset[Any]] = {}
        """The side streams that follow a collective, each with the streams that ran those."""
        self._run = object()
        self._blocked: set[Any] = set()
        """The side streams that have waited for a collective of their own."""
        self._joined: set[Any] = set()
        """The side streams whose collectives the training has been seen to wait for."""
        self._in_flight = False
        """A collective has been started that the training has not waited for."""

    @property
    def waits_unseen(self) -> bool:
        """A side stream runs collectives, and we never saw the training wait for them."""
        if not self._joined:
            return bool(self._communicating)
        # A stream that only starts collectives may leave the waiting to `Work.wait`, which we see.
        return not self._blocked <= self._joined

    def current(self) -> Any:
        """Return this thread's stream. If that is the default one, it is the object `default`."""
        stream = self._cuda.current_stream(self._index)
        return self.default if stream == self.default else stream

    def follow(self, current: Any, computes: bool) -> bool:
        """Keep `training` at the default stream, or at that on which the model last ran.

        Return whether it has changed.
        """
        if current is self.training or not (computes or current is self.default):
            return False
        before, self.training = self.training, current
        return bool(before != current)

    def note_collective(self, *, is_async: bool) -> bool:
        """Note a collective on the current stream, and return whether that is a side stream.

        A call that `is_async` does not make that stream wait.
        """
        if aside := self._is_aside(current := self.current()):
            self._add_sources(current, frozenset({current}))
            if not is_async:
                self._blocked.add(current)
        self._in_flight = aside or is_async
        return aside

    def note_sync(self, target: Any) -> bool:
        """Return whether the host's wait is one for other ranks.

        Its `target` is a stream, an event, or None for the whole device.
        """
        if not self._in_flight:
            return False
        if target is None:
            # This also covers a collective that was started on the training's own stream.
            sources = frozenset({self.training, *self._communicating})
        else:
            sources = self._sources(target) or self._communicating.get(target, _NONE)
        if sources:
            self._join(sources)
        return bool(sources)

    def note_record(self, event: Any, stream: Any) -> None:
        if not self._communicating:
            return
        if self._is_aside(stream := stream or self.current()) and stream in self._communicating:
            setattr(event, _NOTE, _Note(self._run, self._communicating[stream]))
        elif self._sources(event):
            delattr(event, _NOTE)

    def note_wait(self, event: Any, stream: Any) -> bool:
        """Note that `stream` waits for `event`. Return whether the training waits for ranks."""
        if not (sources := self._sources(event)):
            return False
        if self._is_aside(stream := stream or self.current()):
            self._add_sources(stream, sources)
            return False
        delattr(event, _NOTE)
        self._join(sources)
        return True

    def _sources(self, event: Any) -> frozenset[Any]:
        note: _Note | None = getattr(event, _NOTE, None)
        return note.sources if note is not None and note.run is self._run else _NONE

    def _add_sources(self, stream: Any, sources: frozenset[Any]) -> None:
        self._communicating[stream] = self._communicating.get(stream, _NONE) | sources

    def _join(self, sources: frozenset[Any]) -> None:
        self._in_flight = False
        self._joined |= sources

    def _is_aside(self, stream: Any) -> bool:
        return not (stream == self.training or stream == self.default)
