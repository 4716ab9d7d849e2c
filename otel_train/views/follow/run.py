"""Follows the newest run at a path through its launches, and keeps its report current."""

import math
import time
from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary

from otel_train.diagnose.diagnosis import Diagnosis, diagnose
from otel_train.diagnose.failures.blame import Hang
from otel_train.diagnose.failures.progress import SILENT_S
from otel_train.diagnose.table.table import StepTable
from otel_train.store.journal.finder import Finder
from otel_train.store.journal.frames import Unpacker
from otel_train.store.reader import clocks, silence
from otel_train.store.reader.collect import RankInput
from otel_train.store.reader.follow.launch import FollowedLaunch
from otel_train.store.reader.follow.life import Lives
from otel_train.store.reader.follow.rank import FollowedRank
from otel_train.store.reader.launch import CELLS
from otel_train.store.reader.run import Run, join_unmet_ranks, last_end_s
from otel_train.views.summary import RunReport

CPU_SHARE, LEAST_SHARE = 0.15, 0.02
"""Of a core. Diagnosing speed gets what reading and showing leave of the first, and at least the
second. Hangs, deaths and restarts do not wait for their turn."""
MOST_NOTES = 100
_INCOMPLETE = "Some steps were written too late to be judged. They will be read again."


class Follower:
    """Call `refresh` now and then. Its cost depends on the ranks, not on the run's length."""

    def __init__(self, path: Path) -> None:
        self._finder, self._unpacker = Finder(path), Unpacker()
        self._begin("")

    def _begin(self, run_id: str) -> None:
        self.summary: RunReport | None = None
        self.last: FollowedLaunch | None = None
        """The launch that is the last of `summary`."""
        self.ranks: list[FollowedRank] = []
        self.hangs: list[Hang] = []
        """That launch's ranks, and its hangs that have not ended."""
        self.waiting: str | None = None
        """Why `summary` may be out of date, in a sentence, if a verdict now could be wrong."""
        self.notes: dict[str, None] = {}
        self.run_id = run_id
        self._listed: list[Path] = []
        self._folders: set[Path] = set()
        self._unplaced: list[FollowedRank] = []
        self._launches: dict[str, FollowedLaunch] = {}
        self._joined: dict[str, list[RankInput]] = {}
        """The launches as the report counts them, oldest first."""
        self._current: list[FollowedLaunch] = []
        """The last of those. Ranks that never met have each made up a launch of their own."""
        self._lives = Lives()
        self._ordered_ranks = 0
        self._diagnoses: WeakKeyDictionary[StepTable, Diagnosis] = WeakKeyDictionary()
        self._events: object = None
        self._ordered_s = self._judged_s = self._may_read_again_s = -math.inf
        self._judging_cpu_s = self._judged_cpu_s = 0.0
        """What the last verdict has cost, and this thread's CPU time after it."""

    def refresh(self, *, thorough: bool = False) -> None:
        """Read what is new. A `thorough` refresh diagnoses it, whatever that costs."""
        started_s = time.thread_time()
        self._find_journals(thorough)
        first = not self._launches
        self._place_ranks()
        for launch in self._launches.values():
            if launch in self._current or time.monotonic() - launch.grew_s < 2 * SILENT_S:
                launch.read(CELLS // len(self._launches))
        if first:
            self._may_read_again_s = (
                time.monotonic() + (time.thread_time() - started_s) / LEAST_SHARE
            )
        if self._launches:
            self._judge(thorough)

    def _find_journals(self, thorough: bool) -> None:
        run_id, folders = self._finder.newest()
        incomplete = any(launch.incomplete for launch in self._launches.values())
        again = incomplete and (thorough or time.monotonic() >= self._may_read_again_s)
        if folders is self._listed and not again:
            return
        if again or run_id != self.run_id or not self._folders.issubset(folders):
            self._begin(run_id)
        new = [folder for folder in folders if folder not in self._folders]
        self._unplaced += [FollowedRank(folder, self._unpacker, self._note) for folder in new]
        self._listed, self._folders = folders, set(folders)

    def _place_ranks(self) -> None:
        for rank in self._unplaced:
            while rank.read() and rank.launch_id is None:
                pass
            if rank.launch_id is None:
                continue
            launch = self._launches.setdefault(rank.launch_id, FollowedLaunch())
            if rank.input.rank in launch.ranks:
                self._note(f"{rank.tail.folder} repeats another journal, and is left out.")
            else:
                launch.add(rank)
        self._unplaced = [rank for rank in self._unplaced if rank.launch_id is None]

    def _judge(self, thorough: bool) -> None:
        grown = [each for each in self._launches.values() if each.grew_s > self._ordered_s]
        if sum(len(each.ranks) for each in self._launches.values()) != self._ordered_ranks or any(
            each not in self._current for each in grown
        ):
            self._order()
        self.waiting = self._lives.judge(self.ranks)
        eventful = self._events != self._current_events()
        news = any(launch.grew_s > self._judged_s for launch in self._launches.values())
        due = news and (thorough or self._can_afford_a_verdict())
        if not self.waiting and (eventful or due):
            started_s = time.thread_time()
            self._summarize(eventful)
            self._judged_cpu_s = time.thread_time()
            self._judging_cpu_s = self._judged_cpu_s - started_s

    def _can_afford_a_verdict(self) -> bool:
        since_s, spent_s = (
            time.monotonic() - self._judged_s,
            time.thread_time() - self._judged_cpu_s,
        )
        return self._judging_cpu_s <= max(CPU_SHARE * since_s - spent_s, LEAST_SHARE * since_s)

    def _order(self) -> None:
        """Find out which launch is the last, as the report does."""
        joined = join_unmet_ranks({id_: each.inputs for id_, each in self._launches.items()})
        offsets_s = clocks.offsets_s(list(joined.values()))
        ordered = sorted(joined, key=lambda id_: last_end_s(joined[id_], offsets_s))
        self._joined = {id_: joined[id_] for id_ in ordered}
        if (last := self._launches[ordered[-1]]) is not self.last:
            self.last, self.summary, self.hangs, self._events = last, None, [], None
        for id_ in ordered[:-1]:
            if not all(each.silent for each in silence.expected(joined[id_])):
                silence.mark_ended(joined[id_])
                self._launches[id_].changed()
        its = set(map(id, joined[ordered[-1]]))
        self._current = [each for each in self._launches.values() if id(each.inputs[0]) in its]
        self.ranks = [rank for launch in self._current for rank in launch.ranks.values()]
        self._ordered_ranks, self._ordered_s = sum(map(len, joined.values())), time.monotonic()

    def _summarize(self, eventful: bool) -> None:
        joined, inputs = self._joined, [rank.input for rank in self.ranks]
        if eventful:
            silence.read_stacks(inputs)
            for launch in self._current:
                launch.changed()
        offsets_s = clocks.offsets_s(list(joined.values()))
        launches = [self._launches[id_].snapshot(id_, joined[id_], offsets_s) for id_ in joined]
        name = inputs[0].run_name
        run = Run(
            id=self.run_id, name=name, launches=launches, notes=[*self.notes], read_again=tuple
        )
        self.summary = RunReport(run, self._diagnose)
        if any(launch.incomplete for launch in self._launches.values()):
            self.summary.diagnosis.doubts.append(_INCOMPLETE)
        self.hangs = self.summary.hangs[: self.summary.open_hangs]
        self._events, self._judged_s = self._current_events(), time.monotonic()

    def _current_events(self) -> object:
        """Return what differs after a restart, a death, or the start or the end of a hang."""
        inputs = [rank.input for rank in self.ranks]
        return (
            self._ordered_ranks,
            [(each.state, each.silent, len(each.alarms), each.failure) for each in inputs],
            min(rank.rows.reached for rank in self.ranks) if self.hangs else None,
        )

    def _diagnose(self, table: StepTable) -> Diagnosis:
        if table not in self._diagnoses:
            self._diagnoses[table] = diagnose(table)
        # The report's own list of doubts is this one, and it may be added to.
        return replace(known := self._diagnoses[table], doubts=[*known.doubts])

    def _note(self, text: str) -> None:
        if len(self.notes) < MOST_NOTES:
            self.notes[text] = None
