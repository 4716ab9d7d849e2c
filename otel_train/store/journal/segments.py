"""One rank's frames of one launch, in a folder of segment files under a size cap."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from otel_train.store.journal import frames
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
        self._file: BinaryIO | None = None

    def append(self, frame: Frame) -> None:
        """Hand `frame` to the operating system, where it survives a kill, or raise OSError."""
        data = self._packer.pack(frame)
        self._make_room(len(data))
        if self._file is None or self._segments[-1].size >= self._max_bytes / _SEGMENTS_PER_CAP:
            self.close()
            self._folder.mkdir(parents=True, exist_ok=True)
            path = self._folder / f"{frame.first:015d}.v{frames.VERSION}.journal"
            # Unbuffered, or a forked child would write its copy of the buffer again.
            self._file = path.open("ab", buffering=0)
            self._segments.append(_Segment(path))
        segment = self._segments[-1]
        written = self._file.write(data)
        segment.size += written
        if written < len(data):
            raise OSError("the disk took only a part of the write")
        segment.spans += frame.count

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _make_room(self, size: int) -> None:
        while self._segments and sum(s.size for s in self._segments) + size > self._max_bytes:
            if len(self._segments) == 1:
                self.close()
            oldest = self._segments.popleft()
            self.removed += oldest.spans
            oldest.path.unlink(missing_ok=True)


def segments(folder: Path) -> list[tuple[int, int, Path]]:
    """The segments in `folder`, oldest first, each with its first span's number and its format."""
    found = []
    for path in folder.glob("*.journal"):
        if match := _SEGMENT_NAME.fullmatch(path.name):
            if int(match[2]) > frames.VERSION:
                raise Unreadable(
                    f"{path} is in journal format {match[2]}, and this otel-train reads up to "
                    f"format {frames.VERSION}: upgrade otel-train"
                )
            found.append((int(match[1]), max(1, int(match[2])), path))
    return sorted(found)


def read(
    folder: Path,
    note: Callable[[str], None],
    start: int = 0,
    *,
    heads: bool = False,
    own: bool = False,
) -> Iterator[Frame]:
    """Yield the sound frames in `folder`, from the segment with span `start`, and `note` damage.

    Raises Unreadable if they expand too far, unless the journal is this process's `own`.
    """
    check = None if own else frames.expansion_check(folder)

    def on_damage(size: int, at_end: bool) -> None:
        kind = "a torn or unfinished end" if at_end else "damage"
        note(f"{folder.name}/{path.name} has {kind}: {size:,} bytes left out.")

    found = segments(folder)
    while len(found) > 1 and found[1][0] <= start:
        del found[0]
    for _, version, path in found:
        try:
            with path.open("rb") as file:
                yield from frames.unpack(file, on_damage, version, heads=heads, check=check)
        except OSError as error:
            # A live run's cap may have removed it since it was listed.
            note(f"{folder.name}/{path.name} could not be read: {error.strerror}.")
