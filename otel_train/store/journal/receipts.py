"""What one endpoint has acknowledged of one journal, so that `push` can go on from there."""

import hashlib
import json
import threading
from pathlib import Path

import filelock

from otel_train.store.journal.frames import Frame


class Receipts:
    """The ranges of span numbers that were delivered. Losing their file means sending again."""

    def __init__(self, folder: Path, endpoint: str) -> None:
        name = hashlib.sha256(endpoint.lower().encode()).hexdigest()[:16]
        self._path = folder / f"sent-{name}.json"
        self._claim = filelock.FileLock(self._path.with_suffix(".lock"), thread_local=False)
        self._ranges: list[tuple[int, int]] = []
        self._saved: list[tuple[int, int]] = []
        self._lock = threading.Lock()

    def claim(self) -> bool:
        """Become the one sender of this journal to this endpoint; False if there is another."""
        try:
            if not self._claim.is_locked:
                self._claim.acquire(blocking=False)
        except filelock.Timeout:
            return False
        except (NotImplementedError, OSError):
            # A read-only copy, or a cluster file system without locks.
            pass
        return True

    def release(self) -> None:
        self._claim.release(force=True)

    def load(self) -> None:
        try:
            stored = json.loads(self._path.read_bytes())
            self._ranges = self._saved = [(int(first), int(end)) for first, end in stored]
        except (OSError, ValueError, TypeError, OverflowError, RecursionError):
            self._ranges = []

    def save(self) -> None:
        ranges = self._ranges
        if ranges != self._saved:
            partial = self._path.with_suffix(".partial")
            partial.write_text(json.dumps(ranges))
            partial.replace(self._path)
            self._saved = ranges

    def covers(self, frame: Frame) -> bool:
        return any(first <= frame.first and frame.end <= end for first, end in self._ranges)

    def add(self, frame: Frame) -> None:
        with self._lock:
            merged: list[tuple[int, int]] = []
            for first, end in sorted([*self._ranges, (frame.first, frame.end)]):
                if merged and first <= merged[-1][1]:
                    merged[-1] = (merged[-1][0], max(merged[-1][1], end))
                else:
                    merged.append((first, end))
            self._ranges = merged
