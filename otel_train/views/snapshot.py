"""Reports on a run from inside its job, where nobody can wait long for that."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from otel_train.base import schema
from otel_train.base.background import Deadline
from otel_train.store.journal.limits import Unreadable
from otel_train.store.reader.run import Reader, Requests
from otel_train.store.reader.stored import Input
from otel_train.views import alerts
from otel_train.views.summary import RunReport

T = TypeVar("T")

MOST_SPAN_BYTES = 2 << 20
"""The page of a run with larger journals is made from its table of steps alone."""
_POLL_S = 0.1


class _TimedInput(Input):
    deadline: Deadline

    def read(self, **options: Any) -> Any:
        return _until(self.deadline, super().read(**options))


def read(folder: Path, deadline: Deadline, *, all_ranks: bool = False) -> RunReport | None:
    """Return the report as the run stands now, or None if it cannot be read in time.

    Half of the time may go into waiting: until it is clear which ranks are alive and, with
    `all_ranks`, for the steps of each. A rank that is still in doubt then counts as alive.
    """
    patience = Deadline(deadline.left_s / 2)
    try:
        source = _TimedInput.at([folder])
        assert isinstance(source, _TimedInput)
        source.deadline = deadline
        with closing(Reader(source)) as reader:
            reader.read()
            while patience.left_s and (reader.waiting or (all_ranks and _lacks_steps(reader))):
                time.sleep(_POLL_S)
                reader.read()
            run = reader.run()
        size = sum(file.stat().st_size for file in folder.glob("*/*.journal"))
    except (Unreadable, OSError):
        return None

    def spans() -> Requests:
        return _until(deadline, run.read_again()) if size <= MOST_SPAN_BYTES else ()

    if size > MOST_SPAN_BYTES:
        run.notes.append(
            "This page leaves out the spans of a large run. `otel-train report --html` has them."
        )
    return RunReport(replace(run, read_again=spans))


def ending(report: RunReport) -> alerts.Alert | None:
    """Return the alert for what has stopped the last launch, unless that was Ctrl-C."""
    if report.open_hangs:
        return alerts.of_hang(report.hangs[0])
    last = report.endings[0]
    if not last.failures or last.failures[0].signal == "SIGINT":
        return None
    return alerts.of_failure(last.statements()[0])


def stuck_start(folder: Path, deadline: Deadline) -> alerts.Alert | None:
    """Return the alert for a start-up that cannot go on, if this disk is enough to know that."""
    if (report := read(folder, deadline)) is None or not report.open_hangs:
        return None
    # A rank of which we see nothing may be at work, with its journal on another host's disk.
    here, blamed = report.run.launches[-1].progress, {e.rank for e in report.hangs[0].culprits}
    return ending(report) if is_whole(report) or (blamed and blamed <= here.keys()) else None


def is_whole(report: RunReport) -> bool:
    return len(report.run.launches[-1].progress) >= report.world_size and not report.missing_ranks


def is_hearsay(report: RunReport) -> bool:
    """Say whether another host's disk must hold a better account of the failure.

    The hosts of the first and the last rank always speak, as the culprit's host may be dead.
    """
    here, failures = report.run.launches[-1].progress, report.endings[0].failures
    if 0 in here or report.world_size - 1 in here:
        return False
    return all(e.lost_peer or e.by_launcher or e.signal == "SIGTERM" for e in failures[:1])


def _lacks_steps(reader: Reader) -> bool:
    ranks = reader.ranks
    return not ranks or sum(each.has_steps for each in ranks) < ranks[0].setting(
        schema.WORLD_SIZE, 1
    )


def _until(deadline: Deadline, items: Iterable[T]) -> Iterator[T]:
    for item in items:
        if not deadline.left_s:
            raise TimeoutError
        yield item
