"""Follows the newest run at a path through its launches, and keeps its report current."""

import math
import time
from pathlib import Path
from weakref import WeakKeyDictionary

from otel_train.diagnose.diagnosis import Diagnosis, diagnose
from otel_train.diagnose.table.table import StepTable
from otel_train.store.journal.finder import Finder
from otel_train.store.journal.reader import by_run
from otel_train.store.reader import liveness
from otel_train.store.reader.run import Reader
from otel_train.store.reader.stored import Input
from otel_train.views.summary import RunReport

CPU_SHARE, LEAST_SHARE = 0.15, 0.02
"""Of a core. Diagnosing speed gets what reading and showing leave of the first, and at least the
second. Hangs, deaths and restarts do not wait for their turn."""
STORED_BYTES = 256 << 20
"""Once the reader's temporary file is this large and has doubled, a new reader takes over. That
one stores only what the journals still have."""


class Follower:
    """A run's report, kept current by `refresh` at a cost that does not grow with the run."""

    def __init__(self, path: Path) -> None:
        self._path, self._finder = path, Finder(path)
        self._folders: list[Path] = []
        self._begin(None)

    def _begin(self, run_id: str | None) -> None:
        self.reader = Reader(Input(str(self._path)))
        self.summary: RunReport | None = None
        """The report of the last launch, once there is one. It may be some refreshes old."""
        self._run_id = run_id
        self._most_bytes = math.inf
        self._diagnoses: WeakKeyDictionary[StepTable, Diagnosis] = WeakKeyDictionary()
        self._judged_events: object = None
        self._judged_spans, self._judged_s = 0, -math.inf
        self._judging_cpu_s = self._judged_cpu_s = 0.0
        """What the last verdict has cost, and this thread's CPU time after it."""

    def refresh(self, *, settle: bool = False) -> None:
        """Read what is new. With `settle`, wait until it is clear which ranks are alive."""
        self._find_journals()
        reader = self.reader
        reader.read()
        if settle:
            reader.settle()
        if not reader.launches:
            return
        self._most_bytes = min(self._most_bytes, max(STORED_BYTES, 2 * reader.stored_bytes))
        if self.summary and self.summary.run.launches[-1].id != next(reversed(reader.launches)):
            self.summary = None
        eventful = self.summary is None or self._judged_events != self._events()
        due = reader.spans > self._judged_spans and self._can_afford_a_verdict()
        if not reader.waiting and (eventful or due):
            self._judge(eventful)

    def close(self) -> None:
        self.reader.close()

    def _find_journals(self) -> None:
        folders, too_large = self._finder.folders(), self.reader.stored_bytes > self._most_bytes
        if folders is self._folders and not too_large:
            return
        run_id, journals = next(iter(by_run(folders).items()), (None, []))
        if too_large or run_id != self._run_id or self.reader.source.journals.keys() - journals:
            self.close()
            self._begin(run_id)
        self.reader.source.add_journals(journals)
        self._folders = folders

    def _can_afford_a_verdict(self) -> bool:
        since_s = time.monotonic() - self._judged_s
        spent_s = time.thread_time() - self._judged_cpu_s
        return self._judging_cpu_s <= max(CPU_SHARE * since_s - spent_s, LEAST_SHARE * since_s)

    def _judge(self, eventful: bool) -> None:
        if eventful:
            liveness.read_stacks(self.reader.ranks)
        started_s = time.thread_time()
        run = self.reader.run()
        # An event may need a whole table to be built, which the next verdict will not.
        started_s = time.thread_time() if eventful else started_s
        self.summary = RunReport(run, self._diagnose)
        self._judged_events, self._judged_spans = self._events(), self.reader.spans
        self._judged_s, self._judged_cpu_s = time.monotonic(), time.thread_time()
        self._judging_cpu_s = self._judged_cpu_s - started_s

    def _events(self) -> object:
        """Return what differs after a death, a new rank, or the start or the end of a hang."""
        ranks, hung = self.reader.ranks, self.summary is not None and self.summary.open_hangs
        return (
            [(each.state, each.silent, len(each.alarms), each.failed.raised) for each in ranks],
            min(each.rows.reached for each in ranks if each.rows) if hung else None,
        )

    def _diagnose(self, table: StepTable) -> Diagnosis:
        """Remember each answer, as an earlier launch keeps its table."""
        if table not in self._diagnoses:
            self._diagnoses[table] = diagnose(table)
        return self._diagnoses[table]
