"""Tells which ranks of a followed launch are silent, and when it is too early to tell."""

import math
import time
from collections.abc import Collection

from otel_train.base import schema
from otel_train.diagnose import wording
from otel_train.diagnose.failures.progress import FAILED, SILENT_S
from otel_train.sensors import processes
from otel_train.store.reader import silence
from otel_train.store.reader.follow.rank import FollowedRank

ROLL_CALL_S, ONE_STALL_S = 6.0, 30.0
"""The ranks of one stall raise their alarms within the first, and surely within the second."""


class Lives:
    """It never waits. Where the report would, it says what it is waiting for."""

    def __init__(self) -> None:
        self._first_looks: dict[FollowedRank, tuple[float, bool]] = {}
        """When each counts as silent unless it writes, and whether it is in doubt."""
        self._gone_s: dict[FollowedRank, float] = {}
        self._elsewhere: set[str] = set()
        """The machines whose processes cannot be seen from here."""

    def judge(self, ranks: Collection[FollowedRank]) -> str | None:
        """Mark the silent ranks, or else return why a verdict must wait."""
        numbers = {each.rank for each in silence.expected([rank.input for rank in ranks])}
        expected = [rank for rank in ranks if rank.input.rank in numbers]
        a_peer_failed = any(rank.input.state == FAILED for rank in ranks)
        due_s = {rank: self._due_s(rank, a_peer_failed) for rank in expected}
        silent = {rank for rank in expected if rank.looked_s >= due_s[rank]}
        # Ranks that die together have last written at different moments. Until the others have
        # been heard again, the one that wrote first would be blamed for the death of all.
        since_s = max((due_s[rank] for rank in silent if not rank.input.silent), default=-math.inf)
        unheard = [r.input.rank for r in expected if r not in silent and self._unheard(r, since_s)]
        if unheard:
            return f"Waiting for a sign of life from {wording.ranks([*unheard, *_new(silent)])}."
        for rank in ranks:
            rank.input.silent = rank in silent
        return _awaited_alarms([rank for rank in expected if rank not in silent])

    def _unheard(self, rank: FollowedRank, since_s: float) -> bool:
        if rank in self._gone_s:
            return True
        if rank.heard_s is None:
            return self._first_looks[rank][1] or since_s > -math.inf
        return rank.heard_s < since_s

    def _due_s(self, rank: FollowedRank, a_peer_failed: bool) -> float:
        each = rank.input
        if rank.heard_s != rank.looked_s:
            self._look_for_process(rank)
        if rank in self._gone_s:
            return self._gone_s[rank]
        if rank.heard_s is not None:
            return rank.heard_s + SILENT_S
        if rank not in self._first_looks:
            looked_s = time.time() - (time.monotonic() - rank.looked_s)
            ages_s = [looked_s - each.written_ns / 1e9, looked_s - rank.tail.changed_s()]
            doubt_s = silence.doubt_s(each, ages_s, a_peer_failed=a_peer_failed)
            left_s = SILENT_S - max(0, min(ages_s)) if doubt_s is None else doubt_s
            self._first_looks[rank] = rank.looked_s + left_s, doubt_s is not None
        return self._first_looks[rank][0]

    def _look_for_process(self, rank: FollowedRank) -> None:
        each = rank.input
        machine = (each.mark or "").partition(" ")[0]
        if machine in self._elsewhere or rank in self._gone_s:
            return
        each.exists = processes.exists(each.setting(schema.PROCESS_PID, -1), each.mark or "")
        if each.exists is None:
            self._elsewhere.add(machine)
        elif not each.exists:
            # It may have shut down since we looked, so only the next look decides.
            self._gone_s[rank] = time.monotonic()


def _new(silent: set[FollowedRank]) -> list[int]:
    return [rank.input.rank for rank in silent if not rank.input.silent]


def _awaited_alarms(living: list[FollowedRank]) -> str | None:
    """A rank whose alarm comes a moment after the others' would be blamed as silent."""
    ages_s = {
        each.rank: each.written_ns / 1e9 - max(alarm.noticed_s for alarm in each.alarms.values())
        for each in (rank.input for rank in living)
        if each.alarms
    }
    stalled = [rank for rank, age_s in ages_s.items() if age_s < ONE_STALL_S]
    if not stalled or len(stalled) == len(living) or min(ages_s.values()) >= ROLL_CALL_S:
        return None
    return f"A stall was reported by {wording.ranks(stalled)}. Waiting to hear from the others."
