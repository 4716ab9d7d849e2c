"""Sends stored journals to a collector, going on from what it has acknowledged."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from otel_train.export.otlp import transport
from otel_train.export.otlp.delivery import Backoff, Delivery
from otel_train.export.otlp.endpoint import Endpoint
from otel_train.store.journal import reader
from otel_train.store.journal.limits import Unreadable
from otel_train.store.journal.receipts import Receipts

_ATTEMPTS = 5


@dataclass
class Pushed:
    sent: int = 0
    skipped: int = 0
    """Spans that the endpoint already had."""
    refused: int = 0
    problem: str | None = None
    """Why not everything arrived."""
    notes: list[str] = field(default_factory=list)


def push_run(
    path: Path, endpoint: Endpoint, *, everything: bool, progress: Callable[[int], None]
) -> Pushed:
    """Send the run at `path`; with `everything`, also what was acknowledged before."""
    folders = reader.journals(path)
    if not folders:
        raise Unreadable(f"{path} holds no journals; give the folder of a run")
    result = Pushed()
    with closing(transport.connect(endpoint)) as connection:
        for folder in folders:
            receipts = Receipts(folder, str(endpoint))
            if not receipts.claim():
                result.notes.append(f"{folder.name} is left to the process that is sending it now.")
                continue
            try:
                if not everything:
                    receipts.load()
                if not _push_journal(folder, receipts, connection, result, progress):
                    break
            finally:
                receipts.release()
    return result


def _push_journal(
    folder: Path,
    receipts: Receipts,
    connection: transport.Transport,
    result: Pushed,
    progress: Callable[[int], None],
) -> bool:
    for frame in reader.journal_frames(folder, result.notes):
        if receipts.covers(frame):
            result.skipped += frame.count
            continue
        delivery, backoff, attempts = Delivery(frame), Backoff(), 1
        while (failure := delivery.attempt(connection)) is not None:
            if attempts == _ATTEMPTS:
                result.problem = failure.reason
                return False
            attempts += 1
            time.sleep(backoff.next_s(failure))
        lost = delivery.refused + delivery.rejected
        result.sent += frame.count - lost
        result.refused += lost
        result.problem = delivery.reason or result.problem
        if not delivery.refused:
            receipts.add(frame)
            _save(receipts, folder, result)
        progress(result.sent)
    return True


def _save(receipts: Receipts, folder: Path, result: Pushed) -> None:
    try:
        receipts.save()
    except OSError:
        note = f"{folder.name} cannot be written to, so another push would send it again."
        if note not in result.notes:
            result.notes.append(note)
