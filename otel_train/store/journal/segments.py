"""One rank's frames of one launch, in a folder of segment files under a size cap."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from otel_train.store.journal import frames
from otel_train.store.journal.descriptor import Descriptor
from otel_train.store.journal.frames import Frame
from otel_train.store.journal.limits import Unreadable as Unreadable

_SEGMENT_NAME = re.compile(r"(\d+)\.v(\d+)\.journal")
_SEGMENTS_PER_CAP = 16


@dataclass(slots=True)
class _Segment:
    path: Path
    size: int = 0
    spans: int = 0


class Journal:
    """Appends frames. Past `max_bytes` the oldest segment goes, which is the first delivered."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.removed = 0
        """Spans that the cap has removed."""
        self._folder = folder
        self._max_bytes = max_bytes
        self._packer = frames.Packer()
        self._segments: deque[_Segment] = deque()
        self._file: Descriptor | None = None

    def append(self, frame: Frame) -> None:
        """Hand `frame` to the operating system, where it survives a kill, or raise OSError."""
        data = self._packer.pack(frame)
        self._make_room(len(data))
        is_open = self._file is not None and self._file.is_ours
        if not is_open or self._segments[-1].size >= self._max_bytes / _SEGMENTS_PER_CAP:
            self.close()
            self._folder.mkdir(parents=True, exist_ok=True)
            path = self._folder / f"{frame.first:015d}.v{frames.VERSION}.journal"
            self._file = Descriptor(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666))
            self._segments.append(_Segment(path))
        assert self._file is not None
        segment = self._segments[-1]
        written = os.write(self._file.number, data)
        segment.size += written
        if written < len(data):
            raise OSError("the disk took only a part of the write")
        segment.spans += frame.count

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None and file.is_ours:
            os.close(file.number)

    def _make_room(self, size: int) -> None:
        while self._segments and sum(s.size for s in self._segments) + size > self._max_bytes:
            if len(self._segments) == 1:
                self.close()
            oldest = self._segments.popleft()
            self.removed += oldest.spans
            oldest.path.unlink(missing_ok=True)


class Tail:
    """Reads one journal, which may be growing. Each call of `frames` goes on from the last.

    It keeps no file open: a job has more ranks than a login shell may open files, and NFS shows
    what is new only to one who opens the file.
    """

    def __init__(self, folder: Path, start: int = 0, *, own: bool = False) -> None:
        """Begin at the segment with the span `start`. Unless the journal is this process's `own`,
        frames that expand too far raise Unreadable."""
        self.folder = folder
        self.changed_s = 0.0
        """When it was last written to, by the disk's clock."""
        self._check = None if own else frames.expansion_check(folder)
        self._start = start
        self._segment, self._offset = "", 0
        """The segment that was read last, and where its last sound frame ends."""
        self._end = self._missing = self._dropped = 0
        self._problems: dict[str, None] = {}
        self._torn_bytes: dict[str, int] = {}

    @property
    def notes(self) -> list[str]:
        """The damage and the losses that have been seen so far."""
        name, notes = self.folder.name, [*self._problems]
        for segment, size in self._torn_bytes.items():
            notes.append(f"{name}/{segment} has a torn or unfinished end: {size:,} bytes left out.")
        if self._missing:
            notes.append(
                f"{name} lacks {self._missing:,} spans: over the size cap, or lost on disk."
            )
        if self._dropped:
            notes.append(
                f"{name} lacks {self._dropped:,} spans that came faster than it could write."
            )
        return notes

    @property
    def torn(self) -> bool:
        """Whether the journal ends in the middle of a frame."""
        return self._segment in self._torn_bytes

    def note(self, problem: str) -> None:
        self._problems[problem] = None

    def frames(self, *, heads: bool = False) -> Iterator[Frame]:
        """Yield the new sound frames, as `frames.unpack` does."""
        found = _segments(self.folder)
        while len(found) > 1 and found[1][0] <= self._start:
            del found[0]
        for first, version, name in found:
            if name != self._segment:
                self._start, self._segment, self._offset = first, name, 0
            try:
                yield from self._read_segment(version, heads)
            except OSError as error:
                # A live run's cap may have removed it since it was listed.
                self.note(f"{self.folder.name}/{name} could not be read: {error.strerror}.")

    def _read_segment(self, version: int, heads: bool) -> Iterator[Frame]:
        # The end that was torn may have been a frame that was being written.
        self._torn_bytes.pop(self._segment, None)
        with open(f"{self.folder}/{self._segment}", "rb") as file:
            self.changed_s = max(self.changed_s, os.fstat(file.fileno()).st_mtime)
            file.seek(self._offset)
            for each in frames.unpack(file, self._damaged, version, heads=heads, check=self._check):
                self._missing += max(0, each.first - self._end)
                self._end, self._dropped = each.end, each.dropped
                yield each
            self._offset = file.tell()

    def _damaged(self, size: int, at_end: bool) -> None:
        if at_end:
            self._torn_bytes[self._segment] = size
        else:
            self.note(f"{self.folder.name}/{self._segment} has damage: {size:,} bytes left out.")


def read(
    folder: Path,
    note: Callable[[str], None],
    start: int = 0,
    *,
    heads: bool = False,
    own: bool = False,
) -> Iterator[Frame]:
    """Read a journal once with a `Tail`, and then `note` its damage and its losses."""
    tail = Tail(folder, start, own=own)
    yield from tail.frames(heads=heads)
    for text in tail.notes:
        note(text)


def _segments(folder: Path) -> list[tuple[int, int, str]]:
    """Return the first span's number, the format and the name of each segment, oldest first."""
    try:
        matches = list(filter(None, map(_SEGMENT_NAME.fullmatch, os.listdir(folder))))
    except OSError:
        return []
    for match in matches:
        if int(match[2]) > frames.VERSION:
            raise Unreadable(
                f"{folder / match[0]} is in journal format {match[2]}, and this otel-train reads "
                f"up to format {frames.VERSION}: upgrade otel-train"
            )
    return sorted((int(match[1]), max(1, int(match[2])), match[0]) for match in matches)
