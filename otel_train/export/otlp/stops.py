"""Adds to a dead rank's journal how its process ended, which only its parent knows for sure."""

import sys
from pathlib import Path

from otel_train.base.identity import Identity
from otel_train.base.settings import Settings
from otel_train.diagnose.failures.progress import FAILED, FINISHED
from otel_train.export.otlp.early import EarlyJournal
from otel_train.store.journal import last_words, segments
from otel_train.store.journal.frames import Frame
from otel_train.store.otlp.exits import JournalEnd


def append_exit(journal: Path, status: int, time_ns: int, *, by_launcher: bool = False) -> None:
    """Write a `failure` span, unless the rank has no journal or has said it all itself."""
    if (end := JournalEnd.of(journal)) is None:
        return
    # The launcher may have stopped a rank that had crashed, and was still dumping its core.
    if (words := last_words.read(journal)) is not None and words.status:
        status, time_ns, by_launcher = words.status, end.time_of(words), False
    has_shut_down = end.heartbeat.state in (FINISHED, FAILED)
    if end.explains(status) or (has_shut_down and (status == 0 or by_launcher)):
        return
    request = end.exit_span(status, time_ns, words, by_launcher=by_launcher)
    writer = segments.Journal(journal, sys.maxsize)
    writer.append(Frame.of(request, end.frame.end, end.frame.dropped))
    writer.close()


def restore(journal: Path, identity: Identity, run_name: str, born_ns: int) -> None:
    """Give a rank its journal back. It has removed it as it left its start-up, because
    `raise SystemExit(1)` looks like a sound end from the inside."""
    early = EarlyJournal(identity, Settings(dir=journal.parent.parent, run_name=run_name), born_ns)
    early.beat(FINISHED, "")
    early.close()
