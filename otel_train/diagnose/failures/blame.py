"""Puts each kind of hang into words, once it is known who holds the job up."""

from dataclasses import dataclass, field, replace

from otel_train.base import schema
from otel_train.base.phases import WAIT_PHASES
from otel_train.diagnose import wording
from otel_train.diagnose.failures.alarms import JOINING, OUTSIDE, UNKNOWN, Alarm
from otel_train.diagnose.failures.progress import FAILED, RUNNING, ByRank
from otel_train.diagnose.failures.stalled import step_of
from otel_train.diagnose.findings import HANG, Statement
from otel_train.diagnose.table.code import CodePlace

STUCK, SILENT, MISMATCH = "stuck", "silent", "mismatch"
WAITING = (*WAIT_PHASES, JOINING)
MOST_SIDES = 4

_UNEVEN = "If ranks have different numbers of batches, even them out or use DDP's join()."


@dataclass(frozen=True, slots=True)
class Culprit:
    rank: int
    host: str | None
    phase: str
    step: int | None
    stack: str
    kind: str
    operation: str | None = None
    """The collective that it is in or, if it is in none, that the others wait in."""
    code: list[CodePlace] = field(default_factory=list)
    worker_stack: str | None = None


@dataclass(frozen=True, slots=True)
class Hang:
    """One stall of the job."""

    culprits: list[Culprit]
    """Empty if every rank was waiting."""
    waiting: list[int]
    ended: bool
    """Whether training went on afterwards."""
    summary: str
    evidence: str
    advice: str
    code: str = ""
    step: int | None = None
    """The step in which the ranks got stuck. A culprit may have stopped in an earlier one."""

    def statement(self) -> Statement:
        first = next((each for each in self.culprits if each.kind != MISMATCH), None)
        stack = (first.worker_stack or first.stack) if first else ""
        ranks = tuple(each.rank for each in self.culprits)
        step = self.step if first is None or first.step is None else first.step
        words = self.summary, self.evidence, self.advice, stack, self.code
        return Statement(HANG, *words, ranks=ranks, steps=() if step is None else (step,))


@dataclass(frozen=True, slots=True)
class Blame:
    """Makes the `Hang` for the alarms of one stall. Each public method is one kind of hang."""

    alarms: list[Alarm]
    progress: ByRank
    ended: bool

    def stuck(self, suspects: list[Alarm], evidence: str) -> Hang:
        blamed, first = [alarm.rank for alarm in suspects], suspects[0]
        others, last_step = self._without(blamed), self.progress[first.rank].last_step
        stack = "The stack of its loader's worker" if first.worker_stack else "The stack"
        advice = f"{stack} ends at the line that does not return."
        left_the_loop = first.phase == schema.TRAINING_LOOP or (
            first.phase == OUTSIDE and any(alarm.phase != OUTSIDE for alarm in others)
        )
        if left_the_loop and last_step is not None and not self.ended:
            what = f"stopped after {wording.count(last_step + 1, 'iteration')}"
            advice += f" {_UNEVEN}"
        else:
            what = f"got stuck {_where(first)}"
        waited = wording.duration(max(alarm.noticed_s - alarm.since_s for alarm in self.alarms))
        on = f"The host: {self._hosts(blamed)}." if others else ""
        evidence = " ".join(filter(None, (f"No progress for at least {waited}.", evidence, on)))
        culprits = [self._culprit(alarm, STUCK) for alarm in suspects]
        summary = self._summary(f"{wording.ranks(blamed)} {what}", others)
        waiting = [alarm.rank for alarm in others]
        code = _code([suspects, others[:1]] if others else [suspects], alone=not others)
        return Hang(culprits, waiting, self.ended, summary, evidence, advice, code)

    def silent(self, absent: list[int]) -> Hang:
        progress, alarms = self.progress, self.alarms
        if self._alone_on_their_host(absent):
            return self._cut_off(self._ranks(), "No rank on another host answers.")
        if any(rank in progress and progress[rank].state == RUNNING for rank in absent):
            return self._fell_silent(absent)
        if failed := [r for r in absent if r in progress and progress[r].state == FAILED]:
            return self._left(failed)
        last_steps = {r: progress[r].last_step if r in progress else None for r in absent}
        # A rank that is killed loses its last spans; so do not blame those that got further.
        least = min(-1 if step is None else step for step in last_steps.values())
        if not self.ended and least >= 0:
            absent = [rank for rank in absent if last_steps[rank] == least]
        joining = alarms[0].phase == JOINING
        advice = "Look at that rank's own log: it may have crashed, or never started."
        if joining:
            what = "joined late" if self.ended else "never joined"
            advice += (
                " Before they meet, ranks cannot agree on a run id: unless run_id is set, one that "
                "is only waiting may be missing here too."
            )
        elif self.ended or least >= max(map(step_of, alarms)):
            what = "held the job up"
            advice = "Look at what that rank was doing at that step; it raised no alarm of its own."
        elif least < 0:
            what = "recorded no iteration"
        else:
            what = f"stopped after {wording.count(least + 1, 'iteration')}"
            advice = f"{_UNEVEN} Otherwise look in that rank's log for a crash."
        step = alarms[0].step if self.ended or least < 0 else least + 1
        culprits = [self._unheard(rank, JOINING if joining else UNKNOWN, step) for rank in absent]
        summary = self._summary(f"{wording.ranks(absent)} {what}", alarms)
        evidence = "Every rank that raised an alarm is waiting for others."
        return Hang(culprits, self._ranks(), self.ended, summary, evidence, advice, _code([alarms]))

    def mismatch(self, sides: list[list[Alarm]]) -> Hang:
        """Explain a hang in which each side waits for ranks that are in another operation."""
        sides = sorted(sides, key=lambda side: (len(side), side[0].rank))
        skipped = next(filter(None, (_skipped(side, sides) for side in sides)), None)
        if skipped is not None:
            side, other = skipped
            sides = [side, *(each for each in sides if each is not side)]
            subject = f"{_ranks(side)} left out {_operation(other, sized=False)}{_at(side[0])}"
            advice = "Look for a branch, a `continue` or a caught exception that only it took."
        else:
            subject = f"the ranks are in different collectives{_at(sides[0][0])}"
            advice = (
                "Every rank must call the same collectives in the same order. To run a DDP model "
                f"on one rank alone, call model.module. {_UNEVEN}"
            )
        sides = sides[:MOST_SIDES]
        told = (f"{_ranks(side)} {self._verb(side)} in {_operation(side[0])}" for side in sides)
        culprits = [self._culprit(side[0], MISMATCH) for side in sides]
        waiting = [alarm.rank for alarm in self._without([each.rank for each in culprits])]
        evidence = f"{wording.sentence('; '.join(told))}. Neither can end without the other."
        summary = self._summary(subject, [])
        return Hang(culprits, waiting, self.ended, summary, evidence, advice, _code(sides))

    def nobody(self, side: list[Alarm]) -> Hang:
        """Explain a hang in which these ranks wait, and not for a rank that is somewhere else."""
        if cut_off := self._out_of_reach():
            return self._cut_off(cut_off, "All ranks wait, and only some reach the job's store.")
        first, everyone = side[0], len(side) == len(self.alarms)
        if first.waits_in is None:
            advice = "Suspect the network, or collectives that the ranks call in different orders."
            evidence, where = "No rank is behind the others.", _where(first)
        else:
            advice = "Suspect the network or a device: look in dmesg for Xid or link errors."
            evidence = "Every rank that takes part has come to it, and still it does not end."
            where = f"in {_operation(first)}{_at(first)}"
        others = self._without([alarm.rank for alarm in side])
        subject = f"{'every rank' if everyone else _ranks(side)} got stuck {where}"
        summary = self._summary(subject, others)
        return Hang([], self._ranks(), self.ended, summary, evidence, advice, _code([side]))

    def _fell_silent(self, absent: list[int]) -> Hang:
        step = min((alarm.step for alarm in self.alarms if alarm.step is not None), default=None)
        culprits = [self._unheard(rank, UNKNOWN, step) for rank in absent]
        verb = (("is", "are"), ("was", "were"))[self.ended][len(absent) > 1]
        subject = f"{wording.ranks(absent)} on {self._hosts(absent)} {verb} silent"
        summary = self._summary(subject + ("" if step is None else f" at step {step}"), self.alarms)
        known = next(self.progress[rank] for rank in absent if rank in self.progress)
        evidence = (
            "It raised no alarm of its own: "
            + {
                True: "its process is there, but is stopped, or native code holds the GIL.",
                False: "it was dead or frozen, or native code held the GIL. It is gone now.",
                None: "it is dead, frozen or cut off, or native code holds the GIL.",
            }[None if self.ended else known.exists]
        )
        advice = "Check that host."
        if culprits[0].stack:
            advice = "The stack ends at the line that does not return."
        elif known.pid and known.exists is not False and not self.ended:
            advice += f" If it answers, run there: py-spy dump --pid {known.pid}"
        code = _code([self.alarms])
        return Hang(culprits, self._ranks(), self.ended, summary, evidence, advice, code)

    def _left(self, failed: list[int]) -> Hang:
        step = self.alarms[0].step
        culprits = [self._unheard(rank, UNKNOWN, step) for rank in failed]
        subject = f"{wording.ranks(failed)} on {self._hosts(failed)} failed"
        summary, advice = self._summary(subject, self.alarms), "Its failure is given below."
        return Hang(culprits, self._ranks(), self.ended, summary, "", advice, _code([self.alarms]))

    def _cut_off(self, ranks: list[int], evidence: str) -> Hang:
        alarms, hosts = [each for each in self.alarms if each.rank in ranks], self._hosts(ranks)
        culprits = [replace(self._culprit(alarm, SILENT), stack="") for alarm in alarms]
        verb = "was" if self.ended else "is"
        subject = f"the host {hosts} ({wording.ranks(ranks)}) {verb} cut off{_at(alarms[0])}"
        others = self._without(ranks)
        summary, waiting = self._summary(subject, others), [alarm.rank for alarm in others]
        return Hang(culprits, waiting, self.ended, summary, evidence, "Check its network.")

    def _out_of_reach(self) -> list[int]:
        """Return the ranks of a host that is on the other side of a partition from all others."""
        sides: dict[bool | None, set[str]] = {False: set(), True: set(), None: set()}
        for alarm in self.alarms:
            sides[alarm.reached_store].add(self.progress[alarm.rank].host)
        lone = next((sides[reached] for reached in (False, True) if len(sides[reached]) == 1), ())
        split = sides[False] and sides[True] and sides[False].isdisjoint(sides[True])
        return [rank for rank in self._ranks() if split and self.progress[rank].host in lone]

    def _alone_on_their_host(self, absent: list[int]) -> bool:
        """Say whether only one host still writes. If several fall silent, that one is cut off."""
        known = (self.progress[rank] for rank in absent if rank in self.progress)
        there = {each.host for each in known if each.state == RUNNING and each.exists is None}
        here = {self.progress[rank].host for rank in self._ranks()}
        return len(here) == 1 and len(there - here) > 1

    def _culprit(self, alarm: Alarm, kind: str) -> Culprit:
        operation = alarm.waits_in.name if alarm.waits_in else self._awaited(alarm.rank)
        code = [CodePlace(*place, alarm.noticed_s - alarm.since_s) for place in alarm.code]
        where = alarm.rank, self.progress[alarm.rank].host, alarm.phase, alarm.step
        return Culprit(*where, alarm.stack, kind, operation, code, alarm.worker_stack or None)

    def _unheard(self, rank: int, phase: str, step: int | None) -> Culprit:
        known = self.progress.get(rank)
        host, stack = (known.host, "" if self.ended else known.stack) if known else (None, "")
        return Culprit(rank, host, phase, step, stack, SILENT, self._awaited(rank))

    def _awaited(self, rank: int) -> str | None:
        operations = filter(None, (alarm.waits_in for alarm in self.alarms))
        return next((each.name for each in operations if rank in each.ranks), None)

    def _ranks(self) -> list[int]:
        return [alarm.rank for alarm in self.alarms]

    def _without(self, ranks: list[int]) -> list[Alarm]:
        left_out = set(ranks)
        return [alarm for alarm in self.alarms if alarm.rank not in left_out]

    def _hosts(self, ranks: list[int]) -> str:
        return wording.hosts(self.progress[rank].host for rank in ranks if rank in self.progress)

    def _verb(self, waiting: list[Alarm]) -> str:
        return "waited" if self.ended else "wait" if waiting[1:] else "waits"

    def _summary(self, subject: str, waiting: list[Alarm]) -> str:
        text = wording.sentence(subject)
        if waiting:
            first = waiting[0]
            # On a GPU the host can stand anywhere while its device waits.
            named = first.waits_in and first.phase != schema.GRADIENT_SYNC
            inside = first.waits_in.name if first.waits_in and named else first.phase
            text += f", while {_ranks(waiting)} {self._verb(waiting)} in {inside}"
            if not self.ended and step_of(first) >= 0 and first.phase != OUTSIDE:
                iteration = wording.ordinal(step_of(first) + 1)
                text += f" of {'their' if waiting[1:] else 'its'} {iteration} iteration"
        return text + (". Training went on afterwards." if self.ended else ".")


def _skipped(side: list[Alarm], sides: list[list[Alarm]]) -> tuple[list[Alarm], Alarm] | None:
    """Return `side` and a rank of another, if that is in the very call that `side` has left out."""
    usual = side[0].position.left_out if side[0].position else None
    for other, *_ in sides if usual else ():
        if usual and other.waits_in and other.waits_in[::2] == usual[::2]:
            return side, other
    return None


def _operation(alarm: Alarm, *, sized: bool = True) -> str:
    operation = alarm.waits_in
    assert operation is not None
    if not operation.number:
        return f"a {operation.name} from rank {' to rank '.join(map(str, operation.ranks))}"
    name = f"{'an' if operation.name[:1] in 'aeiou' else 'a'} {operation.name}"
    sizes = f" of size {operation.sizes}" if operation.sizes and sized else ""
    return f"{name}{sizes} in the group of {wording.ranks(operation.ranks)}"


def _code(sides: list[list[Alarm]], *, alone: bool = False) -> str:
    parts = []
    for first in (side[0] for side in sides if side[0].code):
        *in_worker, own = (str(CodePlace(*place, 0)) for place in first.code)
        parts += [f"a loader's worker at {place}" for place in in_worker]
        parts.append(own if alone and not in_worker else f"rank {first.rank} at {own}")
    return f"In the code: {'; '.join(parts)}." if parts else ""


def _ranks(alarms: list[Alarm]) -> str:
    return wording.ranks(alarm.rank for alarm in alarms)


def _where(alarm: Alarm) -> str:
    return (
        "outside the training loop" if alarm.phase == OUTSIDE else f"in {alarm.phase}{_at(alarm)}"
    )


def _at(alarm: Alarm) -> str:
    return "" if step_of(alarm) < 0 or alarm.phase == OUTSIDE else f" at step {alarm.step}"
