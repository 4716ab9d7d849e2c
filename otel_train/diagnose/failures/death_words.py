"""Puts failures into words. Ranks that failed in the same way share one statement."""

from dataclasses import dataclass

from otel_train.base import schema
from otel_train.diagnose import wording
from otel_train.diagnose.failures.alarms import OUTSIDE
from otel_train.diagnose.failures.failure import (
    CRASH,
    EXCEPTION,
    EXITING,
    SIGNAL,
    STARTUP,
    VANISHED,
    RankFailure,
)
from otel_train.diagnose.failures.memory.shortage import Shortage
from otel_train.diagnose.failures.progress import ByRank
from otel_train.diagnose.findings import FAILURE, Statement

LONGEST_MESSAGE = 500

_UNSEEN_END = (
    "Nobody saw how it ended. An ordinary stop by SIGTERM, as at a time limit or a preemption, "
    "looks like this. So do SIGKILL, the OOM killer and os._exit. The launcher's log has the exit "
    "status"
)
_LOOK_AT_HOST = (
    "Look at that host: dmesg tells of the OOM killer and of a crash, and the launcher's log has "
    "the exit status."
)
_KILLED = (
    "The OOM killer sends SIGKILL, and says so in dmesg. So does a scheduler, when a job does not "
    "stop in time."
)
_NATIVE = "The fault is in native code: an extension, a library or a driver."
_AT_EXIT = (
    "Training was complete. A library's threads may still have been running: if the script has a "
    "process group, end it with torch.distributed.destroy_process_group()."
)


@dataclass(frozen=True, slots=True)
class Words:
    """Words one group of failures. `first` stands for all of them."""

    group: list[RankFailure]
    first: RankFailure
    progress: ByRank
    shortage: Shortage | None
    left_before: list[int]
    """The ranks that had ended without an error."""
    later: bool
    """The group vanished well after another failure."""

    def statement(self) -> Statement:
        first, shortage = self.first, self.shortage
        headline, evidence, advice = self._texts()
        if shortage is not None and first.kind == EXCEPTION:
            # The rest of torch's message gives the same figures, and advice that may not fit.
            told = (
                evidence.partition(". Tried to allocate")[0] if shortage.has_figures else evidence
            )
            evidence = _joined(f"{told.rstrip('. ')}.", shortage.evidence)
        if shortage is not None and shortage.advice:
            advice = _joined(self._host() if first.kind == EXCEPTION else "", shortage.advice)
        # Python has printed an exception's stack. No log may have a crash's.
        stack = first.stack if first.kind == CRASH else self.progress[first.rank].stack
        code = "" if first.lost_peer else _joined(self._place(), _batch(first))
        ranks = tuple(each.rank for each in self.group)
        steps = () if first.step is None else (first.step,)
        return Statement(FAILURE, headline, evidence, advice, stack, code, ranks, steps)

    def _texts(self) -> tuple[str, str, str]:
        """Return the headline, the evidence and the advice."""
        first, ranks, when = self.first, self._ranks(), self._when()
        message = first.message[:LONGEST_MESSAGE]
        if first.lost_peer:
            return f"{ranks} failed in a collective{when}.", message, self._whom_it_lost()
        if first.kind == EXCEPTION:
            return f"{ranks} failed{when}.", message, self._host()
        if first.by_launcher:
            return f"{ranks} {self._was()} then stopped by the launcher.", "", ""
        if first.kind == SIGNAL:
            name = "Ctrl-C" if first.message == schema.CTRL_C else first.message
            return f"{ranks} {self._was()} stopped by {name}{when}.", "", self._host()
        if first.kind == CRASH:
            headline = f"{self._ranks_and_hosts()} crashed with {first.signal}{when}."
            return (
                (headline, "", _AT_EXIT) if first.phase == EXITING else (headline, message, _NATIVE)
            )
        if self.later:
            return f"{ranks} then ended too, without shutting down.", "", ""
        verb = f"{self._was()} killed by {first.signal}" if first.signal else "vanished"
        why = ", probably for lack of memory" if self.shortage else ""
        return f"{self._ranks_and_hosts()} {verb}{when}{why}.", first.message, self._where_to_look()

    def _when(self) -> str:
        first, known = self.first, self.progress[self.first.rank]
        if first.step is not None:
            exact = first.exit_status is None and first.time_s is not None
            return f" at step {first.step}" if exact else f" at about step {first.step}"
        if first.phase == EXITING:
            done = known.last_step is not None
            return " while Python was exiting" + ", after training had finished" * done
        if known.last_step is not None:
            return f" after step {known.last_step}"
        starting = first.phase == STARTUP or known.starting_at is not None
        who = "they" if self.group[1:] else "it"
        # A rank that is killed has not written its last seconds, which may have had steps.
        if starting and first.kind in (SIGNAL, VANISHED) and not self.shortage:
            return " in start-up or its first seconds of training"
        return " in start-up" if starting else f" before {who} had recorded a step"

    def _place(self) -> str:
        """Say where `first` was. If the others were elsewhere, say whose place that is."""
        first = self.first
        alike = all((each.phase, each.code) == (first.phase, first.code) for each in self.group)
        who = f"Rank {first.rank}" if not alike else "They" if self.group[1:] else "It"
        was = f"{who} {self._was() if alike else 'was'}"
        phases = {schema.OTHER: "outside the phases", OUTSIDE: "outside the training loop"}
        where = phases.get(first.phase or "", f"in {first.phase}")
        phase = "" if first.phase in (None, STARTUP, EXITING) else f"{was} {where}."
        # Without a stack, the place is the last that its start-up has recorded.
        label = "In the code:" if first.stack else f"{was} last seen at"
        return _joined(phase, *(f"{label} {each}." for each in first.code))

    def _where_to_look(self) -> str:
        exists = self.progress[self.first.rank].exists
        if self.first.signal:
            return _KILLED
        if len(self.group) < len(self.progress) or self.shortage or exists:
            return _LOOK_AT_HOST
        advice = _UNSEEN_END + (", and says which rank went first." if self.group[1:] else ".")
        return advice + (" Or this input was copied while the job ran." if exists is None else "")

    def _whom_it_lost(self) -> str:
        if not self.left_before:
            return ""
        return (
            f"{wording.sentence(wording.ranks(self.left_before))} had already ended, without an "
            "error. Every rank must run the same steps and the same collectives before it exits."
        )

    def _ranks(self) -> str:
        return wording.sentence(wording.ranks(each.rank for each in self.group))

    def _hosts(self) -> str:
        return wording.hosts(str(each.host) for each in self.group)

    def _ranks_and_hosts(self) -> str:
        if len(self.group) == len(self.progress) > 1:
            return f"All {len(self.group):,} ranks"
        return f"{self._ranks()} on {self._hosts()}"

    def _host(self) -> str:
        return f"The host: {self._hosts()}." if len(self.progress) > 1 else ""

    def _was(self) -> str:
        return "were" if self.group[1:] else "was"


def _batch(failure: RankFailure) -> str:
    if not failure.batch:
        return ""
    return f"This batch had the shape {failure.batch}, and those before it {failure.usual_batch}."


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
