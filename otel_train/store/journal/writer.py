"""Writes frames to the journal in the background, so that a bad disk stops nothing else."""

import time
from pathlib import Path

from otel_train.base.background import Background, Backlog, Deadline
from otel_train.base.guard import warn_of_disk
from otel_train.store.journal import last_words
from otel_train.store.journal.frames import Frame
from otel_train.store.journal.receipts import Receipts
from otel_train.store.journal.segments import Journal

BUFFER_BYTES = 8 << 20
_STALLED_S = 5.0


class Writer(Background):
    def __init__(self, max_bytes: int) -> None:
        self.folder: Path | None = None
        self.written = 0
        """Spans that got into the journal."""
        self.end = 0
        """The number of the span after the last one that was written, or given up."""
        self._max_bytes = max_bytes
        self._journal: Journal | None = None
        self._receipts: Receipts | None = None
        self._frames: Backlog[Frame] = Backlog(BUFFER_BYTES, lambda frame: len(frame.payload))
        self._busy_since: float | None = None
        self._closing = self._has_last_words = False
        super().__init__("disk", self._write)

    @property
    def lost(self) -> int:
        """Spans that are not in the journal: never written, or removed by the cap."""
        return self.end - self.written + (self._journal.removed if self._journal else 0)

    @property
    def stalled(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > _STALLED_S

    def open(self, folder: Path, receipts: Receipts | None) -> None:
        self.folder, self._receipts = folder, receipts
        self._journal = Journal(folder, self._max_bytes)

    def put(self, frame: Frame) -> None:
        self._frames.put(frame)
        self.wake()
        if self.stalled:
            warn_of_disk(self.folder, "it does not answer")

    def flush(self, deadline: Deadline) -> bool:
        return not self.stalled and self.run(deadline)

    def wait_for(self, span: int) -> None:
        """Let the span of this number get into the journal, unless the disk stalls."""
        if self.end <= span:
            self.flush(Deadline(_STALLED_S))

    def close(self, deadline: Deadline) -> None:
        self._closing = True
        if not self.flush(deadline):
            warn_of_disk(self.folder, "it does not answer")
        self.stop()

    def _write(self) -> None:
        if self._journal is None:
            return
        closing = self._closing
        try:
            for frame in self._frames.drain():
                self._busy_since = time.monotonic()
                self._append(self._journal, frame)
            self._busy_since = time.monotonic()
            self._keep_receipts(self._journal, closing)
        finally:
            self._busy_since = None

    def _append(self, journal: Journal, frame: Frame) -> None:
        try:
            journal.append(frame)
            self.written += frame.count
            if not self._has_last_words and self.folder is not None:
                self._has_last_words = True
                last_words.keep_in(self.folder)
        except OSError as error:
            warn_of_disk(self.folder, error.strerror or str(error))
        self.end = frame.end

    def _keep_receipts(self, journal: Journal, closing: bool) -> None:
        receipts = self._receipts if self.written else None
        try:
            if receipts is not None:
                receipts.claim()
                receipts.save()
        except OSError as error:
            warn_of_disk(self.folder, error.strerror or str(error))
        if closing:
            if receipts is not None:
                receipts.release()
            journal.close()
