"""Tells which ranks write to stored input while we look on."""

import contextlib
import os
import time
from collections import defaultdict
from pathlib import Path

from otel_train.base import schema
from otel_train.store.journal import reader
from otel_train.store.otlp import attributes, otlp_json

Writer = tuple[str, int]
"""A launch's id and a rank."""


class Growth:
    """Make it before reading the input, so that nothing falls between the two."""

    def __init__(self, journals: list[Path], lines: list[Path]) -> None:
        self.began_s = time.time()
        self.only_journals = not lines
        self._journals, self._lines = journals, lines
        self._writers: set[Writer] = set()
        stats = {path: _stat(path) for path in [*self._segments(), *lines]}
        self._sizes = {path: size for path, (size, _) in stats.items()}
        self._changed_s: dict[Writer | None, float] = defaultdict(float)
        for path, (_, changed_s) in stats.items():
            writer = None if path in lines else reader.owner(path.parent)
            self._changed_s[writer] = max(self._changed_s[writer], changed_s)

    def age_s(self, writer: Writer) -> float:
        """Since a file was changed that it may write to, by the clock of the disk."""
        return self.began_s - max(self._changed_s[writer], self._changed_s[None])

    def writers(self) -> set[Writer]:
        """Return all that have written so far."""
        for path in self._segments():
            if _stat(path)[0] > self._sizes.get(path, 0) and (writer := reader.owner(path.parent)):
                self._writers.add(writer)
        for path in self._lines:
            with contextlib.suppress(OSError), path.open("rb") as file:
                # A file that has shrunk is a new one: the Collector has moved the old one aside.
                file.seek(self._sizes[path] if self._sizes[path] <= _stat(path)[0] else 0)
                while (line := file.readline(otlp_json.MAX_CHARACTERS)).endswith(b"\n"):
                    self._sizes[path] = file.tell()
                    self._take(line)
        return self._writers

    def _segments(self) -> list[Path]:
        return [path for folder in self._journals for path in folder.glob("*.journal")]

    def _take(self, line: bytes) -> None:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            for group in otlp_json.loads(line.decode()).resource_spans:
                if schema.RANK in (resource := attributes.as_dict(group.resource.attributes)):
                    self._writers.add((resource[schema.LAUNCH_ID], int(resource[schema.RANK])))


def _stat(path: Path) -> tuple[int, float]:
    # Opening a file makes NFS ask its server, where `stat` alone could give an old answer.
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.seek(0, os.SEEK_END), path.stat().st_mtime
    return 0, 0.0
