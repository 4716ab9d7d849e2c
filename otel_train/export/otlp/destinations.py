"""Hands each frame to the journal, the collector and the user's exporters. None blocks another."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from otel_train.base.background import Deadline, yield_gil
from otel_train.base.guard import contained, warn_once
from otel_train.base.identity import Identity
from otel_train.base.settings import Settings, run_folder
from otel_train.export.metrics.journal_rows import JournalRows
from otel_train.export.otlp import endpoint
from otel_train.export.otlp.encoder import Encoder
from otel_train.export.otlp.sdk import Exporters
from otel_train.export.otlp.shipper import Shipper
from otel_train.store.journal import last_words
from otel_train.store.journal.frames import Frame
from otel_train.store.journal.locations import journal_folder
from otel_train.store.journal.receipts import Receipts
from otel_train.store.journal.writer import Writer
from otel_train.store.otlp.steps import Heartbeat


class Destinations:
    """Numbers the spans, makes frames of them, and counts the spans that get lost."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._writer = Writer(int(settings.max_journal_mb * 2**20))
        self.disk_thread = self._writer.thread
        target = endpoint.resolve(settings.endpoint, "traces")
        self._shipper = Shipper(target, self._writer) if target else None
        self._exporters = Exporters(settings.exporters) if settings.exporters else None
        self._spans = self._overflow = 0
        self.is_awaited = False
        """The journal must begin at once, even if there are no spans yet."""
        self._run_folder = Path()
        self._warns_for_host = True
        with contained("preparing for a crash"):
            last_words.prepare()

    @property
    def dropped(self) -> int:
        """Spans that will not arrive: at the collector or, if there is none, in the journal."""
        shipper = self._shipper
        return self._overflow + (shipper.missed + shipper.refused if shipper else self._writer.lost)

    @property
    def backlog(self) -> int:
        return self._shipper.backlog if self._shipper else 0

    def open(self, identity: Identity, last: Frame | None = None) -> None:
        """`last` is the last frame that the journal already has, from the start-up."""
        self._run_folder = run_folder(self._settings.dir, identity.run_id)
        # A thousand ranks need not all say that the collector is down; one for each host does.
        self._warns_for_host = identity.local_rank == 0
        folder = journal_folder(self._run_folder, identity)
        if self._shipper is not None:
            self._shipper.receipts = Receipts(folder, str(self._shipper.endpoint))
        self._writer.open(folder, self._shipper.receipts if self._shipper else None)
        if last is not None:
            self._spans = self._writer.written = self._writer.end = last.end
            if self._shipper is not None:
                self._shipper.put(last)

    def put(
        self,
        encoder: Encoder,
        resource: Mapping[str, Any],
        overflow: int = 0,
        steps: tuple[JournalRows, Heartbeat] | None = None,
    ) -> None:
        """Make a frame of what is new. `overflow` counts all spans that never got into one."""
        eventful, table, interim = encoder.eventful, None, False
        # A sign of life alone starts no journal.
        if steps is not None and (
            self._spans or encoder.size or steps[0].new_rows or self.is_awaited
        ):
            table, interim = steps[0].take(resource, steps[1], batch=eventful)
        if not encoder.size and table is None and overflow == self._overflow:
            return
        yield_gil()
        # Two serialized requests in a row are one request.
        head, (spans, count) = table.SerializeToString() if table else b"", encoder.take(resource)
        payload, count = head + spans, count + bool(head)
        frame = Frame(payload, self._spans, count, overflow, 0 if eventful else len(head), interim)
        self._spans, self._overflow = frame.end, overflow
        for taker in (self._writer, self._shipper, self._exporters):
            if taker is not None:
                taker.put(frame)
                yield_gil()
        if self._shipper is not None and self._shipper.backoff.lasts_long:
            self._advise_push()

    def flush(self, deadline: Deadline) -> bool:
        done = [self._writer.flush(deadline)]
        done += [taker.flush(deadline) for taker in (self._exporters, self._shipper) if taker]
        self._writer.wake()
        return all(done)

    def is_stored(self, deadline: Deadline) -> bool:
        """Wait until the journal has all frames, or else the collector."""
        if self._writer.flush(deadline) and self._writer.written == self._writer.end:
            return True
        return self._shipper is not None and self._shipper.flush(deadline) and not self.backlog

    def close(self, deadline: Deadline) -> None:
        if self._shipper is not None:
            self._shipper.flush(deadline)
            self._shipper.close()
        if self._exporters is not None:
            self._exporters.close(Deadline(max(deadline.left_s, 0.2)))
        self._writer.close(Deadline(max(deadline.left_s, 0.5)))
        if self.backlog:
            self._advise_push()
        self._report_losses()

    def _report_losses(self) -> None:
        """Warn of the spans that are lost if the process ends now."""
        shipper = self._shipper
        unwritten = self._spans - self._writer.end
        undelivered = self.backlog if shipper else self._spans
        # What the collector has is not lost, whatever the journal lacks.
        stranded = undelivered and (unwritten or self._writer.lost)
        if not (self.dropped or stranded):
            return
        counts = {
            "came faster than they could be written": self._overflow,
            "are not in the journal (max_journal_mb, or the disk)": self._writer.lost,
            "did not reach the journal in time (the disk is too slow)": unwritten,
            "were refused by the collector": shipper.refused if shipper else 0,
            "were gone before the collector could take them": shipper.missed if shipper else 0,
            "did not reach the collector": self.backlog if stranded else 0,
        }
        parts = [f"{count:,} {cause}" for cause, count in counts.items() if count]
        warn_once("losses", f"of {self._spans + self._overflow:,} spans, {'; '.join(parts)}")

    def _advise_push(self) -> None:
        shipper = self._shipper
        if shipper is not None and self._warns_for_host and self._writer.written:
            problem = failure.reason if (failure := shipper.backoff.failure) else "too slow"
            warn_once(
                "push",
                f"{shipper.endpoint} has not taken all spans ({problem}). "
                f"They are on disk; to send them: otel-train push "
                f"{shlex.quote(str(self._run_folder))}",
            )
