"""Sends frames to the collector in order: from memory, or from the journal when it is behind."""

import time
from collections.abc import Iterator

from otel_train.base.background import Background, Backlog, Deadline
from otel_train.base.guard import warn_once
from otel_train.export.otlp import transport
from otel_train.export.otlp.delivery import Backoff, Delivery
from otel_train.export.otlp.endpoint import Endpoint
from otel_train.store.journal import segments
from otel_train.store.journal.frames import Frame
from otel_train.store.journal.receipts import Receipts
from otel_train.store.journal.writer import BUFFER_BYTES, Writer


class Shipper:
    """Retries with back-off."""

    def __init__(self, endpoint: Endpoint, writer: Writer) -> None:
        self.endpoint = endpoint
        self.receipts: Receipts | None = None
        self.refused = 0
        self.missed = 0
        """Spans that were neither in memory nor in the journal when their turn came."""
        self._writer = writer
        self._transport = transport.connect(endpoint)
        self._recent: Backlog[Frame] = Backlog(BUFFER_BYTES, lambda frame: len(frame.payload))
        self._upcoming: Frame | None = None
        self._stored: Iterator[Frame] = iter(())
        self._delivery: Delivery | None = None
        self._done = self._end = 0
        self.backoff = Backoff()
        self._pause = Deadline(0)
        self._closed = False
        self._job = Background("collector", self._ship)

    @property
    def backlog(self) -> int:
        return self._end - self._done

    def put(self, frame: Frame) -> None:
        if frame.count:
            self._recent.put(frame)
            self._end = frame.end
            self._job.wake()

    def flush(self, deadline: Deadline) -> bool:
        """Wait for the backlog to drain, but not for a collector that cannot be reached."""
        end = self._end
        while self._done < end and deadline.left_s:
            self._pause = Deadline(self.backoff.forbidden_for_s)
            if not self._job.run(deadline) or self._done >= end:
                break
            unreachable = (failure := self.backoff.failure) is not None and failure.unreachable
            if unreachable or self.backoff.forbidden_for_s > deadline.left_s:
                break
            time.sleep(min(0.1, deadline.left_s))
        return self._done >= end

    def close(self) -> None:
        self._closed = True
        self._transport.close()
        self._job.stop()

    def _ship(self) -> None:
        try:
            self._send_all()
        finally:
            self._job.period_s = max(0.05, self._pause.left_s) if self._delivery else None

    def _send_all(self) -> None:
        while not (self._closed or self._pause.left_s):
            if self._delivery is None:
                if (frame := self._next_frame()) is None:
                    return
                self.missed += frame.first - self._done
                self._done, self._delivery = frame.first, Delivery(frame)
            failure = self._delivery.attempt(self._transport)
            if failure is None:
                self._finish(self._delivery)
            else:
                self._pause = Deadline(self.backoff.next_s(failure))

    def _finish(self, delivery: Delivery) -> None:
        self._delivery = None
        self.backoff.reset()
        if delivery.reason:
            self.refused += delivery.refused + delivery.rejected
            warn_once("refused", f"{self.endpoint} refuses spans ({delivery.reason})")
        if self.receipts is not None and not delivery.refused:
            # The writer saves them with its next frame, or when it is flushed.
            self.receipts.add(delivery.frame)
        self._done = delivery.frame.end

    def _next_frame(self) -> Frame | None:
        while self._upcoming is None or self._upcoming.first < self._done:
            self._upcoming = self._recent.take()
            if self._upcoming is None:
                return None
        if self._upcoming.first > self._done and (stored := self._next_stored()) is not None:
            return stored if stored.first < self._upcoming.first else self._upcoming
        self._stored = iter(())
        return self._upcoming

    def _next_stored(self) -> Frame | None:
        # The frame may have left our memory while it is still on its way to the disk.
        self._writer.wait_for(self._done)
        folder = self._writer.folder
        if folder is None or self._writer.stalled:
            return None
        frame = next((f for f in self._stored if f.count and f.first >= self._done), None)
        if frame is None:
            self._stored = segments.read(folder, lambda note: None, self._done, own=True)
            frame = next((f for f in self._stored if f.count and f.first >= self._done), None)
        return frame
