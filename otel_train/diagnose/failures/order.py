"""Puts a launch's failures in order of blame: by their times, and by who was waiting for whom."""

from collections import defaultdict
from dataclasses import replace

from otel_train.base import schema
from otel_train.diagnose.failures import progress as states
from otel_train.diagnose.failures.blame import SILENT, Hang
from otel_train.diagnose.failures.failure import (
    CRASH,
    EXCEPTION,
    SIGNAL,
    VANISHED,
    RankFailure,
    trained_on,
)
from otel_train.diagnose.failures.progress import ByRank

TOGETHER_S = states.HEARTBEAT_S + 2
"""Ranks whose last signs of life are this close may have died at the same moment."""
CLEAN_UP_S = 60.0
"""Within this time after one rank has failed, a launcher has stopped the others."""
NOTICED_S = 0.5
"""A parent sees the end of a rank within this time, but its peers may see it sooner."""
LONG_WAIT_S = 5.0
"""A collective that fails after this long has waited for another rank."""


class Order:
    """Orders the failures of one launch. `hangs` are those that never ended."""

    def __init__(self, progress: ByRank, hangs: list[Hang], world_size: int) -> None:
        self._progress, self._hung = progress, bool(hangs)
        self._waiting = {rank for hang in hangs for rank in hang.waiting}
        self._culprits = {each.rank: each.kind for hang in hangs for each in hang.culprits}
        self._finished = [r for r, each in progress.items() if each.state == states.FINISHED]
        self._goes_on = any(p.state == states.RUNNING and not p.silent for p in progress.values())
        self._has_all_ranks = len(progress) >= world_size

    def of(self, failures: list[RankFailure]) -> list[RankFailure]:
        """Return the culprit first. Ranks that were only stopped afterwards are left out."""
        deaths = self._first_deaths(failures)
        marked = [replace(each, lost_peer=self._lost_peer(each, deaths)) for each in failures]
        deaths = self._first_deaths(marked)
        kept = [each for each in marked if not self._only_stopped(each, deaths)]
        kept.sort(key=lambda each: (self._latest_s(each), each.by_launcher))
        return sorted(kept, key=lambda each: (each.lost_peer, self._survived(each)))

    def left_before(self, failure: RankFailure) -> list[int]:
        """Return the ranks that had shut down without an error by then."""
        return [rank for rank in self._finished if self._had_left(rank, failure)]

    def _had_left(self, rank: int, failure: RankFailure) -> bool:
        until_s = self._latest_s(failure) + self._slack_s(rank, failure.rank)
        return self._progress[rank].written_s <= until_s

    def _first_deaths(self, failures: list[RankFailure]) -> list[RankFailure]:
        """Return the first two of each sort. Comparing with all would be slow in a large job."""
        sorts: dict[tuple[object, ...], list[RankFailure]] = defaultdict(list)
        for each in sorted(failures, key=self._earliest_s):
            waits = each.may_have_waited, each.lost_peer
            if not self._survived(each):
                sorts[each.kind, waits, each.by_launcher, each.time_s is None].append(each)
        return [each for alike in sorts.values() for each in alike[:2]]

    def _survived(self, failure: RankFailure) -> bool:
        """Say whether the program caught this exception."""
        known = self._progress[failure.rank]
        ended = known.silent or known.state in (states.FAILED, states.UNKNOWN)
        return trained_on(failure, known) or not ended

    def _earliest_s(self, failure: RankFailure) -> float:
        if failure.time_s is None:
            return self._progress[failure.rank].written_s
        noticed = failure.exit_status is not None and not failure.by_launcher
        return failure.time_s - NOTICED_S * noticed

    def _latest_s(self, failure: RankFailure) -> float:
        return self._earliest_s(failure) + TOGETHER_S if failure.time_s is None else failure.time_s

    def _slack_s(self, rank: int, other: int) -> float:
        return 0 if self._progress[rank].host == self._progress[other].host else states.CLOCKS_S

    def _may_precede(self, first: RankFailure, second: RankFailure) -> bool:
        until_s = self._latest_s(second) + self._slack_s(first.rank, second.rank)
        return first.rank != second.rank and self._earliest_s(first) <= until_s

    def _lost_peer(self, failure: RankFailure, deaths: list[RankFailure]) -> bool:
        """Say whether it failed while it waited, for a rank that had ended or never came."""
        if not failure.may_have_waited:
            return False
        if failure.in_collective and self._waited_in_vain(failure):
            return True
        if failure.rank in self._waiting:
            return True
        own = self._progress[failure.rank]
        # Under NCCL a wait does not fail when a peer dies. There, one rank that raises alone is
        # the cause, and those that fall silent at that moment were stopped by the launcher.
        alone = own.on_gpu and sum(each.kind == EXCEPTION for each in deaths) == 1
        for other in deaths:
            if other.may_have_waited or (alone and other.time_s is None):
                if self._latest_s(other) < self._latest_s(failure):
                    return True
            elif not other.by_launcher and self._may_precede(other, failure):
                return True
        return False

    def _waited_in_vain(self, failure: RankFailure) -> bool:
        long = failure.phase_s >= LONG_WAIT_S
        left = (self._had_left(rank, failure) for rank in self._finished)
        return long or not self._has_all_ranks or any(left)

    def _only_stopped(self, failure: RankFailure, deaths: list[RankFailure]) -> bool:
        """Say whether the rank was ended from outside, after the job had gone wrong."""
        if failure.kind == EXCEPTION and failure.exit_status is None:
            return False
        if failure.by_launcher and any(e.kind != SIGNAL and not e.by_launcher for e in deaths):
            return True
        if self._hung and self._ended_by_hang(failure):
            return True
        others = [each for each in deaths if self._may_precede(each, failure)]
        if failure.signal == schema.SIGTERM:
            return any(each.kind != SIGNAL and not each.lost_peer for each in others)
        if failure.time_s is not None or failure.cause or self._progress[failure.rank].exists:
            return False
        # Nobody saw it end, so this may have been the launcher's SIGTERM.
        return any(
            each.kind in (EXCEPTION, CRASH)
            and not each.lost_peer
            and self._earliest_s(failure) - self._latest_s(each) <= CLEAN_UP_S
            for each in others
        )

    def _ended_by_hang(self, failure: RankFailure) -> bool:
        """A hung job is killed in the end, is aborted by NCCL, or exits. That is no news."""
        waited, blamed = failure.rank in self._waiting, self._culprits.get(failure.rank)
        if blamed == SILENT:
            # It may have died first, which is news only once the others have gone too.
            return failure.time_s is None and self._goes_on
        if failure.kind == CRASH:
            return waited and failure.may_have_waited
        if failure.kind in (VANISHED, EXCEPTION):
            return waited or blamed is not None
        return failure.signal == schema.SIGTERM
