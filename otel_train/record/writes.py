"""An asynchronous checkpoint's write has a span that outlives the save that started it."""

from otel_train.base import schema
from otel_train.record.recorder import Recorder
from otel_train.record.records import Failure, Record, now_ns


class Write:
    def __init__(self, recorder: Recorder, save: Record) -> None:
        self._queue = recorder.queue
        self._record = write = recorder.adopt(Record(), save)
        write.name, write.attributes = schema.CHECKPOINT_WRITE, dict(save.attributes or {})
        write.start_ns = save.start_ns

    def end(self, failure: Failure | None = None, duration_s: float | None = None) -> None:
        """End the write now, or `duration_s` after its start. Any thread may call this."""
        write = self._record
        write.end_ns = now_ns() if duration_s is None else write.start_ns + round(duration_s * 1e9)
        write.failure = failure
        self._queue.put(write)
