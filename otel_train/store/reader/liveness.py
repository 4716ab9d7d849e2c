"""Finds the ranks that have stopped writing without shutting down, whatever their clocks say."""

import math
import time
from collections.abc import Callable

from otel_train.base import schema
from otel_train.diagnose import wording
from otel_train.diagnose.failures.progress import FAILED, HEARTBEAT_S, IDLE, RUNNING, SILENT_S
from otel_train.sensors import processes
from otel_train.store.reader.collect import RankInput

AHEAD_S = 2.0
"""A time that is further in the future than this comes from a wrong clock."""
LONG_AGO_S, WORST_CLOCK_S = 120.0, 2 * 86_400.0
ROLL_CALL_S, ONE_STALL_S = 6.0, 30.0
"""The ranks of one stall raise their alarms within the first, and surely within the second."""
MOST_STACKS = 2

FileTime = Callable[[RankInput], float]
"""Gives the last change of a file that the rank may write to, by the disk's clock."""


class Liveness:
    """Gives each rank a deadline, and takes it for silent if a later look finds nothing new.

    It never sleeps. Where it is too early to tell, it says what it is waiting for. Deadlines are
    times of `time.monotonic`.
    """

    def __init__(self, changed_s: FileTime | None, *, delayed: bool) -> None:
        """Without `changed_s` the input cannot grow. `delayed` input comes through a Collector."""
        self._changed_s, self._delayed = changed_s, delayed
        self._first_deadlines_s: dict[RankInput, float] = {}
        """These hold until a rank is seen to write."""
        self._gone_deadlines_s: dict[RankInput, float] = {}
        self._doubted: set[RankInput] = set()
        """The ranks that did not seem alive at the first look."""
        self._other_machines: set[str] = set()

    def judge(self, ranks: list[RankInput], looked_s: float, *, final: bool) -> str | None:
        """Mark the silent ranks of the last launch, as of a look that began at `looked_s`. Return
        why a verdict must wait, if it must. With `final`, a rank in doubt counts as silent."""
        a_peer_failed = any(each.state == FAILED for each in ranks)
        deadlines_s = {e: self._deadline_s(e, looked_s, a_peer_failed) for e in must_write(ranks)}
        silent = {each for each, deadline_s in deadlines_s.items() if looked_s >= deadline_s}
        doubted = {each for each in deadlines_s if self._is_in_doubt(each)}
        if final:
            silent |= doubted
        elif new := [each for each in silent if not each.silent]:
            # Ranks that die together have last written at different moments. Until the others have
            # been heard again, the one that wrote first would be blamed for the death of all.
            since_s, gone = max(map(deadlines_s.__getitem__, new)), not any(e.exists for e in new)
            unheard = (each for each in deadlines_s if each.heard_s < since_s)
            doubted.update(each for each in unheard if not (gone and each.exists))
        if doubted - silent:
            awaited = wording.ranks(each.rank for each in doubted | silent if not each.silent)
            return f"Waiting for a sign of life from {awaited}."
        for each in ranks:
            each.silent = each in silent
        return None if final else _awaited_alarms([e for e in deadlines_s if e not in silent])

    def _is_in_doubt(self, rank: RankInput) -> bool:
        never_heard = rank.heard_s == -math.inf
        return rank in self._gone_deadlines_s or (never_heard and rank in self._doubted)

    def _deadline_s(self, rank: RankInput, looked_s: float, a_peer_failed: bool) -> float:
        if rank.heard_s < looked_s and rank not in self._gone_deadlines_s:
            self._look_for_process(rank)
        if rank in self._gone_deadlines_s:
            return self._gone_deadlines_s[rank]
        if rank.heard_s > -math.inf:
            return rank.heard_s + SILENT_S
        if rank not in self._first_deadlines_s:
            # Each of the two clocks may be wrong: the rank's, and the disk's.
            times_s = [rank.written_ns / 1e9, *([self._changed_s(rank)] if self._changed_s else [])]
            ages_s = [time.time() - (time.monotonic() - looked_s) - each for each in times_s]
            fresh = min(ages_s) >= -AHEAD_S and max(ages_s) <= SILENT_S
            if fresh and (rank.exists or not a_peer_failed):
                self._first_deadlines_s[rank] = looked_s + SILENT_S - max(0, min(ages_s))
            else:
                self._first_deadlines_s[rank] = looked_s + _patience_s(rank, min(ages_s))
                self._doubted.add(rank)
        return self._first_deadlines_s[rank]

    def _look_for_process(self, rank: RankInput) -> None:
        machine = (rank.mark or "").partition(" ")[0]
        if machine in self._other_machines:
            return
        rank.exists = processes.exists(rank.setting(schema.PROCESS_PID, -1), rank.mark or "")
        if rank.exists is None:
            self._other_machines.add(machine)
        elif not rank.exists:
            # It may have shut down since we looked, so only a later look decides. A Collector may
            # take some seconds more to write its last spans.
            age_s = min(max(0.0, time.time() - rank.written_ns / 1e9), SILENT_S)
            self._gone_deadlines_s[rank] = time.monotonic() + self._delayed * (SILENT_S - age_s)


def must_write(ranks: list[RankInput]) -> list[RankInput]:
    """Return the ranks that must go on writing, as they have not been seen to end."""
    return [each for each in ranks if each.state in (RUNNING, IDLE)]


def read_stacks(ranks: list[RankInput]) -> None:
    """Look from outside at a few ranks of this machine that should have written, and have not."""
    if not any(each.alarms for each in ranks):
        ranks = [each for each in ranks if each.silent]
    for each in [each for each in ranks if each.exists and not each.alarms][:MOST_STACKS]:
        each.stack = processes.stack_of(each.setting(schema.PROCESS_PID, -1))


def _patience_s(rank: RankInput, age_s: float) -> float:
    """Return how long to wait for a rank in doubt, which last wrote `age_s` ago."""
    if age_s <= (SILENT_S if rank.exists else LONG_AGO_S):
        return SILENT_S
    if not rank.exists and age_s <= WORST_CLOCK_S:
        return 2 * HEARTBEAT_S  # Our own clock may be the wrong one.
    return 0.0


def _awaited_alarms(living: list[RankInput]) -> str | None:
    """Say why to wait if a stall is new: a rank whose alarm is late would be blamed as silent."""
    ages_s = {
        each.rank: each.written_ns / 1e9 - max(alarm.noticed_s for alarm in each.alarms.values())
        for each in living
        if each.alarms
    }
    stalled = [rank for rank, age_s in ages_s.items() if age_s < ONE_STALL_S]
    if not stalled or len(stalled) == len(living) or min(ages_s.values()) >= ROLL_CALL_S:
        return None
    return f"A stall was reported by {wording.ranks(stalled)}. Waiting to hear from the others."
