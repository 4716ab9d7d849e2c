"""Keeps the journal and the watch of a process from its launch until it begins to train.

Nobody knows yet whether the process will train. So its journal is removed again if it turns out to
be a launcher or a helper, and is handed to the session otherwise.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

from otel_train.base import text
from otel_train.base.background import Background, Deadline
from otel_train.base.guard import logger
from otel_train.base.identity import Identity
from otel_train.base.settings import Settings, run_folder, switched_off
from otel_train.diagnose.failures.progress import FAILED, HEARTBEAT_S, RUNNING
from otel_train.export.otlp.early import EarlyJournal
from otel_train.record.records import Failure
from otel_train.runtime.ranks import identity, store
from otel_train.runtime.ranks.meeting import Meeting, is_restart
from otel_train.runtime.start_alert import StartAlert
from otel_train.sensors import processes
from otel_train.sensors.frames import current_frames
from otel_train.sensors.starting import StartNote, StartSensor
from otel_train.store.journal import last_words
from otel_train.store.journal.frames import Frame
from otel_train.store.journal.locations import journal_folder

PERIOD_S = 1.0
TIMEOUT_S = 60.0
"""The hang timeout, unless one is set."""
_DISK_S = 1.0
"""The program waits this long at most for a frame to be written."""
_FAILURE_S = 20.0
"""Writing a failure needs some imports first."""


class Spawned(NamedTuple):
    """A rank of `mp.spawn`, of which no variable tells."""

    job: str
    rank: int
    world_size: int


class Relatives(Protocol):
    """The other processes of the same command."""

    def announce(self, own: Identity, journal: Path, *, trains: bool, is_rank: bool) -> None: ...

    def have_the_run(self, *, raised: bool) -> bool:
        """Say whether they show this process, which may have `raised`, to be a launcher or a
        helper."""


class Start:
    """Watches the calling thread. Only its own thread uses the disk, as that may be stuck.

    watching --claim--> the session has the journal      watching --fail--> the journal stays
             --withdraw--> the journal is removed
    """

    def __init__(
        self, settings: Settings, thread: int, relatives: Relatives, spawned: Spawned | None = None
    ) -> None:
        text.remember_secrets()
        last_words.prepare()
        self.settings = settings
        self.claimed = False
        """Whether a session has gone on with the journal."""
        self.failing = False
        """Whether the program is ending with an error."""
        self.over = False
        """Whether the process has begun to train, or has ended."""
        self.note = StartNote(time.time(), time.time(), settings.hang_timeout or TIMEOUT_S)
        self.alert = StartAlert()
        self._thread, self._relatives, self._spawned = thread, relatives, spawned
        self._born_ns = int((time.time() - processes.age_s()) * 1e9)
        self._sensor = StartSensor()
        self._seated: tuple[object, Identity] | None = None
        self._meeting: Meeting | None = None
        self._journal: EarlyJournal | None = None
        self._written: StartNote | None = None
        self._warned_s, self._handed_over = 0.0, False
        self._placed: tuple[Identity, Path] | None = None
        """The identity of the newest journal, and the folder of its run."""
        self._touched_ns, self._peer_worked = 0, Deadline(0)
        self._requests: list[Callable[[], None]] = []
        self._job = Background("start", self._work, min(PERIOD_S, self.note.timeout_s / 8))
        self._job.run(Deadline(_DISK_S))

    @property
    def identity(self) -> Identity | None:
        return self._seated and self._seated[1]

    @property
    def is_rank(self) -> bool:
        """Whether a launcher has started this process as one of a job's ranks."""
        return self._spawned is not None or self._meeting is not None

    @property
    def awaits_working_peer(self) -> bool:
        """Whether this rank waits for one whose start-up is seen to be at work."""
        return not self.over and self._peer_worked.left_s > 0

    def follow(self, settings: Settings) -> None:
        """The script has settings of its own. A rank stays with those peers that are not so far."""
        if self.is_rank:
            timeout_s, url = settings.hang_timeout, settings.notify_url
            settings = replace(self.settings, hang_timeout=timeout_s, notify_url=url)
        self.settings = settings

    def adapt(self, settings: Settings) -> Identity | None:
        """Return the identity for a session, with our ids. None if it may be a job of its own."""
        if (own := self.identity) is None or self.claimed:
            return None
        meeting, in_group = self._meeting, store.process_group() is not None
        if self.over or in_group:
            # Now the group tells the ranks. Without one, only torchrun's belong together.
            proposed = identity.propose(settings)
            together = in_group or meeting.restarts if meeting else own.world_size == 1
            if not together or (own.rank, own.world_size) != (proposed.rank, proposed.world_size):
                return None
            own = replace(proposed, run_id=own.run_id, launch_id=own.launch_id)
        elif self._spawned and not (self.failing or sys.exc_info()[1] or self.note.waits_in):
            return None  # `mp.spawn` also starts jobs that have nothing to do with each other.
        elif meeting is None and own.world_size > 1:
            return own  # The scheduler has named the run.
        if is_restart() and not settings.run_id:
            return own
        # The script may have given the run a name.
        return replace(own, run_id=identity.with_suffix(settings, identity.suffix_of(own)))

    def claim(self, settled: Identity, settings: Settings) -> Frame | None:
        """Give the journal to a session, under its ids. Return the last frame that it has."""
        last: list[Frame | None] = []
        self.claimed, deadline = True, Deadline(_DISK_S)

        def hand_over() -> None:
            if not deadline.left_s:
                self._remove()
                return
            journal = self._place(settled, settings, trains=True)
            journal.close()
            self._journal = None
            last.append(journal.last)
            if self._meeting is not None:
                self._meeting.remember(settled, settings)

        self._request(hand_over, deadline)
        self._handed_over = True
        if self.over:
            self._job.stop(0)
        return last[0] if last else None

    def end(self) -> None:
        """The process begins to train, or its session ends. That session claims the journal."""
        self.over = True
        if self._handed_over:
            self._job.stop(0)

    def fail(self, failure: Failure) -> None:
        """The program has died before it had a session to say so."""

        def write() -> None:
            if (journal := self._current_journal(raised=not failure.interrupted)) is not None:
                journal.fail(failure)
                journal.beat(FAILED, self.note.dumps())
                journal.close()
                journal.send()

        self._finish(write, _FAILURE_S)

    def withdraw(self) -> None:
        """The process has ended, and was no training job."""

        def remove() -> None:
            self._remove()
            if self._meeting is not None:
                self._meeting.leave()

        self._finish(remove, _DISK_S)

    def _finish(self, request: Callable[[], None], timeout_s: float) -> None:
        if not self.claimed:
            self.over = True
            self._request(request, Deadline(timeout_s))
            self.claimed = True
        self.over = True
        self._job.stop()

    def _request(self, request: Callable[[], None], deadline: Deadline) -> None:
        self._requests.append(request)
        self._job.run(deadline)

    def _work(self) -> None:
        # The session warns of a disk that cannot be written to. The script may name another.
        with contextlib.suppress(OSError):
            while self._requests:
                self._requests.pop(0)()
            if not self.over:
                self._watch()

    def _watch(self) -> None:
        if switched_off() and not self.claimed:  # The script has set the variable.
            self.over = self.claimed = True
            self._remove()
            return
        timeout_s = self.settings.hang_timeout or TIMEOUT_S
        self.note = note = self._sensor.read(
            current_frames().get(self._thread), timeout_s, by_us=self.alert.is_reading
        )
        if not self.claimed:
            if (journal := self._current_journal()) is None:
                return
            last = self._written or note
            if (
                _news_in(note) != _news_in(last)
                or note.last_memory
                or note.time_s - last.time_s >= min(HEARTBEAT_S - PERIOD_S, timeout_s)
            ):
                self._beat(journal)
        if self._placed is not None:
            self._share_work(note, *self._placed)
            self.alert.check(note, *self._placed, self.settings)
        stuck = note.is_overdue() and not (note.waits_for_peers or self.awaits_working_peer)
        if stuck and self._warned_s != note.since_s:
            self._warned_s, idle = note.since_s, f"has been idle for {note.idle_s:.0f} s"
            logger.warning("otel_train: the start-up %s, at:\n%s", idle, note.stack.rstrip())

    def _share_work(self, note: StartNote, own: Identity, folder: Path) -> None:
        """A rank that works touches the run's folder, as the ranks may have no store yet."""
        if own.world_size == 1:
            return
        if note.waits_in is None and not note.idle_s:
            os.utime(folder)
        before_ns, self._touched_ns = self._touched_ns, folder.stat().st_mtime_ns
        if note.waits_in is not None and before_ns != self._touched_ns:
            self._peer_worked = Deadline(min(note.timeout_s, 3 * PERIOD_S))

    def _current_journal(self, *, raised: bool = False) -> EarlyJournal | None:
        # A launcher may become a rank, as Lightning's does.
        before, own = self.identity, self._identity()
        if own is before and self._relatives.have_the_run(raised=raised):
            self._remove()
            return None
        return self._place(own, self.settings, trains=False)

    def _identity(self) -> Identity:
        """The script may set a rank's variables, or our settings, as it goes."""
        settings, own = self.settings, identity.propose(self.settings, grouped=False)
        if (spawned := self._spawned) is not None:
            rank = spawned.rank
            own = replace(own, rank=rank, local_rank=rank, world_size=spawned.world_size)
        basis = own.rank, own.world_size, settings.run_name, settings.run_id
        if self._seated is None or self._seated[0] != basis:
            if spawned is None and identity.is_placed_by_scheduler():
                named = identity.from_scheduler(own, settings, -2)
                # One step may run a script twice.
                taken = journal_folder(run_folder(settings.dir, named.run_id), named).exists()
                own = own if taken else named
            elif meeting := Meeting.named(spawned.job) if spawned else Meeting.find(own, 0):
                self._meeting, own = meeting, meeting.join(own, settings)
                self.settings = meeting.with_last_folder(settings)
            self._seated = basis, own
        return self._seated[1]

    def _place(self, own: Identity, settings: Settings, *, trains: bool) -> EarlyJournal:
        """Return the journal of that identity. If it is a new one, the old one is removed."""
        old, new = self._journal, EarlyJournal(own, settings, self._born_ns)
        moves = old is None or old.folder != new.folder or not old.folder.exists()
        if moves:
            self._journal, self._placed = new, (own, new.folder.parent)
            try:
                self._beat(new)
            finally:
                if old is not None and old.folder != new.folder:
                    old.remove()
        if moves or trains:
            self._relatives.announce(own, new.folder, trains=trains, is_rank=self.is_rank)
        assert self._journal is not None
        return self._journal

    def _beat(self, journal: EarlyJournal) -> None:
        journal.beat(RUNNING, self.note.dumps())
        self._written = self.note

    def _remove(self) -> None:
        if self._journal is not None:
            self._journal.remove()
        self._journal = None


def _news_in(note: StartNote) -> tuple[object, ...]:
    """Return what the journal must get at once when it changes."""
    return note.place, note.is_overdue(), note.is_overdue(awaited=True)
