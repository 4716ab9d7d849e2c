"""How a launch ended: which rank was the first to go, why, and which only followed it."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import WAIT_PHASES
from otel_train.diagnose import wording
from otel_train.diagnose.failures import progress as states
from otel_train.diagnose.failures.blame import SILENT, Hang
from otel_train.diagnose.failures.progress import ByRank
from otel_train.diagnose.findings import FAILURE, Finding, HostMemoryGrowth, Statement
from otel_train.diagnose.table.table import StepTable

EXCEPTION, SIGNAL, VANISHED = "exception", "signal", "vanished"
TOGETHER_S = states.HEARTBEAT_S + 2
"""Ranks whose last signs of life are this close may have died at the same moment."""
CLEAN_UP_S = 60.0
"""Within this time after one rank has failed, a launcher has stopped the others."""
LITTLE_MEMORY_BYTES = 500e6
LONGEST_MESSAGE = 500

_UNSEEN_END = (
    "An ordinary stop by SIGTERM, as at a time limit or a preemption, looks like this. So do "
    "SIGKILL and a crash."
)
_LOST_PEER = re.compile(r"gloo[/\\]transport|NCCL|DistBackendError|DistNetworkError")


@dataclass(frozen=True, slots=True)
class RankFailure:
    rank: int
    step: int | None
    message: str
    kind: str = EXCEPTION
    host: str | None = None

    @property
    def lost_peer(self) -> bool:
        return self.kind == EXCEPTION and _LOST_PEER.search(self.message) is not None


class Ending:
    """The state and the failures of one launch. The ranks wrote the `written` ones themselves."""

    def __init__(
        self,
        written: list[RankFailure],
        progress: ByRank,
        table: StepTable,
        hangs: list[Hang],
        findings: list[Finding],
    ) -> None:
        self._progress, self._table, self._findings = progress, table, findings
        self._hangs = [hang for hang in hangs if not hang.ended]
        self.cut_short = self._outlived(written)
        """Ranks that must have gone on after their input ends."""
        silent = [r for r, each in progress.items() if each.silent and r not in self.cut_short]
        troubled = self._hangs or any(each.state == states.FAILED for each in progress.values())
        # Launchers such as Ray kill their workers once the training function has returned.
        silent = [r for r in silent if progress[r].state == states.RUNNING or troubled]
        self._silent = [rank for rank in silent if not self._cleaned_up(rank, written)]
        self.state = self._state()
        self.failures = self._in_order(written)
        """The failures in order of blame, so the culprit is first."""
        self.troubled = bool(self.failures or self._hangs)

    def statements(self) -> list[Statement]:
        alike: dict[tuple[object, ...], list[RankFailure]] = defaultdict(list)
        for each in self.failures:
            own = each.kind == EXCEPTION and not each.lost_peer
            later = each.kind == VANISHED and each.rank not in self._first_to_go()
            step = each.step if each.kind == EXCEPTION else None
            alike[each.kind, step, each.message if own else each.lost_peer, later].append(each)
        return [
            replace(
                self._statement(group),
                ranks=tuple(each.rank for each in group),
                steps=() if (step := self._first_of(group).step) is None else (step,),
            )
            for group in alike.values()
        ]

    def culprits(self, world_size: int) -> set[int]:
        """Return the rank that failed first, unless it only lost a peer or all failed alike."""
        if not self.failures or (first := self.failures[0]).lost_peer:
            return set()
        alike = sum(each.kind == first.kind and not each.lost_peer for each in self.failures)
        return {first.rank} if alike < world_size else set()

    def _cleaned_up(self, rank: int, written: list[RankFailure]) -> bool:
        """Say whether this silent rank went just after another died of an error of its own."""
        known = self._progress[rank]
        if known.exists or self._lack_of_memory(rank):
            return False
        raised = (each for each in written if each.kind == EXCEPTION and not each.lost_peer)
        dead = (self._progress[each.rank] for each in raised)
        return any(
            each.state == states.FAILED
            and not each.silent
            and -TOGETHER_S <= known.written_s - each.written_s <= CLEAN_UP_S
            for each in dead
        )

    def _state(self) -> str:
        known = (each for rank, each in self._progress.items() if rank not in self.cut_short)
        seen = {each.state for each in known if not each.silent}
        if self._silent:
            return states.SILENT
        if states.RUNNING in seen:
            return states.RUNNING
        if states.FAILED in seen:
            return states.FAILED
        return states.UNKNOWN if states.UNKNOWN in seen else states.FINISHED

    def _outlived(self, written: list[RankFailure]) -> list[int]:
        """Return the silent ranks that must have lived on, as peers that wait for them did."""
        table, progress = self._table, self._progress
        if not any(each.silent for each in progress.values()) or not self._has_timings():
            return []
        if not table.recent().recorded(WAIT_PHASES):
            return []
        steps = max(2, states.SILENT_S * table.steps / max(table.steps_s(), 1e-9))
        behind = {r: table.last_step - (each.last_step or 0) for r, each in progress.items()}
        silent = [rank for rank, each in progress.items() if each.silent]
        outlived = [rank for rank in silent if behind[rank] > steps]
        # But a host that loses power also loses what its disk had not stored yet.
        unexplained = written and all(each.lost_peer or each.kind == SIGNAL for each in written)
        return [] if unexplained and outlived == silent else outlived

    def _in_order(self, written: list[RankFailure]) -> list[RankFailure]:
        progress = self._progress
        # A rank that was only waiting in a hang is killed in the end, or aborted by NCCL.
        told = {rank for hang in self._hangs for rank in hang.waiting}
        goes_on = any(p.state == states.RUNNING and not p.silent for p in progress.values())
        for culprit in (each for hang in self._hangs for each in hang.culprits):
            if goes_on or culprit.kind != SILENT:
                told.add(culprit.rank)
        peers_steps = [each.step for each in written if each.lost_peer and each.step is not None]
        found = [self._vanished(rank, peers_steps) for rank in self._silent if rank not in told]
        for each in written:
            known = progress[each.rank]
            under_way = each.kind == SIGNAL and known.last_step is not None
            step = (known.last_step or 0) + 1 if under_way else each.step
            found.append(replace(each, step=step, host=known.host))
        found = [each for each in found if not self._by_the_launcher(each, found)]

        def order(each: RankFailure) -> tuple[bool, bool, float]:
            vanished = each.kind == VANISHED
            when_s = progress[each.rank].written_s + TOGETHER_S * vanished
            survived = progress[each.rank].state in (states.RUNNING, states.FINISHED)
            return each.lost_peer, survived and not vanished, when_s

        return sorted(found, key=order)

    def _by_the_launcher(self, failure: RankFailure, found: list[RankFailure]) -> bool:
        """Say whether this is a SIGTERM that came after the job had gone wrong."""
        if failure.kind != SIGNAL or failure.message != schema.SIGTERM:
            return False
        if self._hangs:
            culprits = (each for hang in self._hangs for each in hang.culprits)
            return not any((each.rank, each.kind) == (failure.rank, SILENT) for each in culprits)
        own = self._progress[failure.rank]
        for other in (each for each in found if each.kind != SIGNAL and not each.lost_peer):
            theirs = self._progress[other.rank]
            slack_s = 0 if theirs.host == own.host else states.CLOCKS_S
            if other.kind == EXCEPTION or theirs.written_s <= own.written_s + slack_s:
                return True
        return False

    def _vanished(self, rank: int, peers_steps: list[int]) -> RankFailure:
        known = self._progress[rank]
        # It has lost its last second, so those that waited for it know better.
        step = max(0 if known.last_step is None else known.last_step + 1, min(peers_steps or [0]))
        last = "no step" if known.last_step is None else f"step {known.last_step:,} last"
        if lost := self._table.last_step - (-1 if known.last_step is None else known.last_step):
            last += f", and so lacks its last {wording.count(lost, 'step')}"
        how = {
            True: "Its process is there, but has stopped writing: it is frozen, native code holds "
            "the GIL, or its disk is full.",
            False: "Its process is gone, and did not shut down.",
            None: "It stopped writing, and did not shut down.",
        }[known.exists]
        memory = "" if known.exists else self._lack_of_memory(rank)
        return RankFailure(rank, step, f"{how} It recorded {last}.{memory}", VANISHED, known.host)

    def _lack_of_memory(self, rank: int) -> str:
        """Return the evidence that a rank ran out of host memory, or "" if there is none."""
        if not self._has_timings():
            return ""
        timings = self._table.recent()
        rows = timings.ranks.numbers == rank
        free = timings[schema.HOST_MEMORY_FREE][rows]
        free = free[~np.isnan(free)]
        growing = (each for each in self._findings if isinstance(each, HostMemoryGrowth))
        if free.size and free[-1] < LITTLE_MEMORY_BYTES:
            sign = f"Only {wording.size(free[-1])} were left under its memory limit"
        elif any(rank in finding.ranks for finding in growing):
            held = timings.total((schema.HOST_MEMORY, schema.HOST_WORKERS_MEMORY))[rows]
            sign = f"Its memory had grown steadily, to {wording.size(np.nanmax(held))}"
        else:
            return ""
        return f" {sign}, so it was probably killed for lack of memory."

    def _for_memory(self, failure: RankFailure) -> bool:
        killed = failure.kind == VANISHED and not self._progress[failure.rank].exists
        return killed and bool(self._lack_of_memory(failure.rank))

    def _has_timings(self) -> bool:
        return self._table.steps > self._table.warm_up.columns

    def _first_to_go(self) -> set[int]:
        """Return the ranks that vanished first, if nothing else came before."""
        vanished = [each.rank for each in self.failures if each.kind == VANISHED]
        if not vanished or self.failures[0].kind != VANISHED:
            return set()
        until_s = self._progress[vanished[0]].written_s + TOGETHER_S
        return {rank for rank in vanished if self._progress[rank].written_s <= until_s}

    def _first_of(self, group: list[RankFailure]) -> RankFailure:
        return next((each for each in group if self._for_memory(each)), group[0])

    def _statement(self, group: list[RankFailure]) -> Statement:
        first = self._first_of(group)
        numbers, several = [each.rank for each in group], len(self._progress) > 1
        ranks, message = wording.sentence(wording.ranks(numbers)), first.message[:LONGEST_MESSAGE]
        at = "" if first.step is None else f" at step {first.step}"
        if first.kind == SIGNAL:
            name = "Ctrl-C" if first.message == schema.CTRL_C else first.message
            if first.message == schema.SIGTERM and first.step is not None:
                at = f" at about step {first.step}"
            verb = "were" if group[1:] else "was"
            return Statement(FAILURE, f"{ranks} {verb} stopped by {name}{at}.")
        if first.lost_peer:
            return Statement(FAILURE, f"{ranks} failed in a collective{at}.", message)
        hosts = wording.hosts(str(each.host) for each in group)
        if first.kind == EXCEPTION:
            where = f"The host: {hosts}." if several else ""
            return Statement(FAILURE, f"{ranks} failed{at}.", message, where)
        if first.rank not in self._first_to_go():
            return Statement(FAILURE, f"{ranks} then ended too, without shutting down.")
        why = ", probably for lack of memory" if self._for_memory(first) else ""
        whole_job = len(group) == len(self._progress)
        subject = f"All {len(group):,} ranks" if whole_job and several else f"{ranks} on {hosts}"
        advice = "Look at that host: dmesg tells of the OOM killer and of a crash, and the "
        advice += "launcher's log has the exit status."
        if whole_job and not why and not (exists := self._progress[first.rank].exists):
            advice = _UNSEEN_END + " The launcher's log has the exit status"
            advice += ", and says which rank went first." if several else "."
            advice += " Or this input was copied while the job ran." if exists is None else ""
        headline = f"{subject} vanished at about step {first.step}{why}."
        return Statement(FAILURE, headline, message, advice, self._progress[first.rank].stack)
