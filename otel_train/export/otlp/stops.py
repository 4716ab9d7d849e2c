"""Adds to a dead rank's journal how its process ended, which only its parent knows for sure."""

import sys
from pathlib import Path

from otel_train.base.identity import Identity
from otel_train.base.settings import Settings
from otel_train.diagnose.failures.progress import FAILED, FINISHED
from otel_train.export.otlp.early import EarlyJournal
from otel_train.store.journal import last_words, segments
from otel_train.store.journal.frames import Frame
from otel_train.store.otlp import exits, steps


def append_exit(journal: Path, status: int, time_ns: int, *, by_launcher: bool = False) -> None:
    """Write a `failure` span, unless the rank has no journal or has said it all itself."""
    last_frame, table = None, None
    for last_frame in segments.read(journal, lambda note: None, sys.maxsize, heads=True):
        table = exits.table_in(last_frame.request()) or table
    if last_frame is None or table is None:
        return
    state = steps.heartbeat_of(table.scope_spans[0].spans[-1])[0].state
    if state in (FINISHED, FAILED) and (status == 0 or by_launcher):
        return
    if (words := last_words.read(journal)) is not None and words.status == status:
        time_ns = exits.time_of(words, table)
    request = exits.encode(table, status, time_ns, words, by_launcher=by_launcher)
    writer = segments.Journal(journal, sys.maxsize)
    writer.append(Frame.of(request, last_frame.end, last_frame.dropped))
    writer.close()


def restore(journal: Path, identity: Identity, run_name: str, born_ns: int) -> None:
    """Give a rank its journal back, if its peers still have theirs. It has removed it as it left
    its start-up, because `raise SystemExit(1)` looks like a sound end from the inside."""
    if any(journal.parent.glob(f"{identity.launch_id}-rank*")):
        early = EarlyJournal(
            identity, Settings(dir=journal.parent.parent, run_name=run_name), born_ns
        )
        early.beat(FINISHED, "")
        early.close()
