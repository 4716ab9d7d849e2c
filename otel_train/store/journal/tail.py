"""Reads one journal while it grows, each frame once."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from otel_train.store.journal import frames
from otel_train.store.journal.frames import Frame, Unpacker
from otel_train.store.journal.segments import segments

_AT_ONCE_BYTES = 32 << 10


class Tail:
    """It keeps no file open: a job has more ranks than a login shell may open files, and NFS
    shows what is new only to one who opens the file."""

    def __init__(self, folder: Path, unpacker: Unpacker, note: Callable[[str], None]) -> None:
        self.folder = folder
        self.behind = True
        """Whether the last `read` stopped before the journal's end."""
        self._unpacker, self._note = unpacker, note
        self._check = frames.expansion_check(folder)
        self._segment: Path | None = None
        self._first, self._offset = -1, 0
        """The number in that segment's name, and how far it has been read."""
        self._later: list[tuple[int, Path]] = []

    def read(self) -> list[Frame]:
        """Return the next frames up to the end of a batch, with only what the report needs.

        Raises Unreadable for a newer format, and for frames that expand too far.
        """
        packed = self._packed()
        # A segment that has grown is the last one, or the next call will find out.
        if not packed and not self._later:
            self._list()
            # The writer may have added a frame to this one before it began the next.
            packed = self._packed() if self._later else []
        while not packed and self._later:
            (self._first, self._segment), self._offset = self._later.pop(0), 0
            packed = self._packed()
        self.behind = bool(packed) and (not packed[-1].interim or bool(self._later))
        opened = self._unpacker.opened(packed, self._on_damage, heads=True, check=self._check)
        return [frame for frame in opened if frame.payload]

    def changed_s(self) -> float:
        """Return when it was last written to, by the disk's clock; 0 if that is unknown."""
        try:
            return self._segment.stat().st_mtime if self._segment else 0.0
        except OSError:
            return 0.0

    def _list(self) -> None:
        try:
            found = segments(self.folder)
        except OSError as error:
            self._note(f"{self.folder.name} could not be read: {error.strerror}.")
            return
        if any(version < frames.VERSION for _, version, _ in found):
            self._note("Journals in an older format are left out. `otel-train report` reads them.")
        current = [(first, path) for first, version, path in found if version == frames.VERSION]
        self._later = [(first, path) for first, path in current if first > self._first]

    def _packed(self) -> list[Frame]:
        if self._segment is None:
            return []
        try:
            descriptor = os.open(self._segment, os.O_RDONLY)
            try:
                # What is new is seldom more, and one system call costs far less than a file object.
                data = os.pread(descriptor, _AT_ONCE_BYTES, self._offset)
                if len(data) < _AT_ONCE_BYTES:
                    return self._take(io.BytesIO(data), 0)
                with open(descriptor, "rb", closefd=False) as file:
                    return self._take(file, self._offset)
            finally:
                os.close(descriptor)
        except OSError as error:
            self._note(f"{self.folder.name} could not be read in full: {error.strerror}.")
            return []

    def _take(self, file: BinaryIO, start: int) -> list[Frame]:
        packed, end = [], start
        for frame in frames.packed_frames(file, self._on_damage, frames.VERSION, start):
            packed.append(frame)
            end = file.tell()
            if not frame.interim:
                break
        self._offset += end - start
        return packed

    def _on_damage(self, size: int, at_end: bool) -> None:
        # An unfinished end is most often a frame that is being written.
        if not at_end:
            self._note(f"{self.folder.name} has damage, which is left out.")
