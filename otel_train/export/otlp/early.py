"""Writes the first frames of a journal, before the script has imported torch.

numpy and protobuf read variables as they are imported, which a script may be about to set. So a
sign of life is serialized here without them. It is the span that `store/otlp/steps.py` makes.
"""

import contextlib
import os
import shutil
import struct
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from otel_train.base import schema
from otel_train.base.background import Deadline
from otel_train.base.identity import Identity
from otel_train.base.settings import Settings, run_folder
from otel_train.base.text import storable
from otel_train.record.records import Failure, Record, now_ns
from otel_train.sensors import processes
from otel_train.store.journal import last_words
from otel_train.store.journal.frames import Frame
from otel_train.store.journal.locations import ALERTS, journal_folder
from otel_train.store.journal.segments import Journal

_Values = Mapping[str, str | int | bytes]
_NO_ROWS = struct.pack("<ddf", 0, -1, 0)
"""The table's closing row, which has no step, with a single column."""
_SEND_S = 2.5


class EarlyJournal:
    """A rank's journal until a session goes on with it. Its methods can raise OSError."""

    def __init__(self, identity: Identity, settings: Settings, born_ns: int) -> None:
        self.identity = identity
        self.folder = journal_folder(run_folder(settings.dir, identity.run_id), identity)
        self.last: Frame | None = None
        self._settings = settings
        self._journal = Journal(self.folder, int(settings.max_journal_mb * 2**20))
        self._name = os.environ.get("OTEL_SERVICE_NAME", "").strip() or settings.run_name
        self._resource: dict[str, str | int] = {
            schema.HOST_NAME: identity.host,
            schema.PROCESS_PID: os.getpid(),
            schema.PROCESS_START: born_ns,
            schema.RUN_ID: identity.run_id,
            schema.LAUNCH_ID: identity.launch_id,
            schema.RANK: identity.rank,
            schema.LOCAL_RANK: identity.local_rank,
            schema.WORLD_SIZE: identity.world_size,
        }

    def beat(self, state: str, note: str) -> None:
        """Write a sign of life, with where the start-up stands."""
        time_ns, trace_id = time.time_ns(), os.urandom(16)
        values: _Values = {
            schema.RANK: self.identity.rank,
            schema.STEPS_COLUMNS: schema.OTHER,
            schema.STEPS_FIRST_ROW: 0,
            schema.STEPS_DATA: _NO_ROWS,
            schema.STEPS_STATE: state,
            schema.STEPS_WRITTEN: time_ns,
            schema.STEPS_PROCESS: processes.mark(os.getpid()),
            schema.STEPS_STARTUP: note,
        }
        scope = schema.STEPS_SCOPE.encode()
        span = _field(1, trace_id) + _field(2, trace_id[:8]) + _field(5, scope)
        span += struct.pack("<BQBQ", 7 << 3 | 1, time_ns, 8 << 3 | 1, time_ns)
        spans = _field(1, _field(1, scope)) + _field(2, span + _attributes(9, values))
        names = self._resource | {schema.SERVICE_NAME: self._name + schema.STEPS_SERVICE}
        names = {k: storable(v) if isinstance(v, str) else v for k, v in names.items()}
        self._append(_field(1, _field(1, _attributes(1, names)) + _field(2, spans)), 1)

    def fail(self, failure: Failure) -> None:
        """Write what the program has died of. No import can change it any more."""
        from otel_train.export.otlp.encoder import Encoder

        record = Record()
        record.name, record.id, record.failure = schema.FAILURE, self.identity.rank + 1, failure
        record.start_ns = record.end_ns = now_ns()
        encoder = Encoder(self.identity, self._settings, time.time_ns() - now_ns(), deque())
        encoder.add(record)
        self._append(*encoder.take(self._resource | {schema.SERVICE_NAME: self._name}))

    def send(self) -> None:
        """Send the journal to the collector, if that can still be done. `push` can do it later."""
        # The program may have died of a broken package, and an exiting Python may refuse threads.
        with contextlib.suppress(ImportError, RuntimeError):
            from otel_train.export.otlp.destinations import Destinations

            destinations = Destinations(self._settings)
            destinations.open(self.identity, self.last)
            destinations.close(Deadline(_SEND_S))

    def close(self) -> None:
        self._journal.close()

    def remove(self) -> None:
        self.close()
        if self.last is not None:
            remove_journal(self.folder)

    def _append(self, payload: bytes, count: int) -> None:
        frame = Frame(payload, self.last.end if self.last else 0, count)
        self._journal.append(frame)
        first, self.last = self.last is None, frame
        if first:
            last_words.keep_in(self.folder)


def remove_journal(folder: Path) -> None:
    """Remove a journal, and the folders of its run and of all runs if nothing else is in them."""
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        if os.listdir(folder.parent) == [ALERTS]:  # The start-up was stuck for a while.
            shutil.rmtree(folder.parent / ALERTS)
        folder.parent.rmdir()
        # A folder that the user has named stays, as the script may rely on it.
        if folder.parent.parent.name == "otel_runs":
            folder.parent.parent.rmdir()


def _attributes(number: int, values: _Values) -> bytes:
    pairs = (_field(1, key.encode()) + _field(2, _value(value)) for key, value in values.items())
    return b"".join(_field(number, pair) for pair in pairs)


def _value(value: str | int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(3 << 3) + _varint(value)
    return _field(7, value) if isinstance(value, bytes) else _field(1, value.encode())


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )
