"""Puts each kind of hang into words, once it is known who holds the job up."""

from collections import Counter
from dataclasses import dataclass, field, replace

from otel_train.base import schema
from otel_train.base.phases import WAIT_PHASES
from otel_train.diagnose import wording
from otel_train.diagnose.failures.alarms import JOINING, OUTSIDE, UNKNOWN, Alarm
from otel_train.diagnose.failures.divergence import Divergence, find_divergence
from otel_train.diagnose.failures.failure import STARTUP
from otel_train.diagnose.failures.progress import FAILED, RUNNING, ByRank
from otel_train.diagnose.failures.stalled import step_of
from otel_train.diagnose.findings import FINDING, HANG, Statement
from otel_train.diagnose.table.code import CodePlace

STUCK, BUSY, SILENT, MISMATCH = "stuck", "busy", "silent", "mismatch"
WAITING = (*WAIT_PHASES, JOINING)
MOST_SIDES = 4

_UNEVEN = "If ranks have different numbers of batches, even them out or use DDP's join()."
_BRANCH = "Look for a branch, a `continue` or a caught exception that only it took."
_SKIPS = "If the dataset skips many samples in one fetch, filter them first, or raise hang_timeout."
_OR_LOOPS = " If not, look for a loop that never ends."
_MAY_SKIP = " If that line is in a loop that skips samples, the fetch may only be slow."
_PYTHON = ("python", "pt_")
"""torch renames its processes."""
_GPU_ADVICE = (
    "Look in that host's dmesg for Xid errors. If there are none, a kernel may never end: with "
    "CUDA_LAUNCH_BLOCKING=1 the stack shows which."
)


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
    """The stack of a loader's worker, or of another child process that it waits for."""
    seconds: float | None = None
    """For how long it is known to have stood still."""
    on_gpu: bool = False
    """Whether its GPU is what stands still. The phase and the step are then the GPU's, if known."""
    diverged_step: int | None = None
    """The first step in which the ranks' calls differed."""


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
        only_slow = self.ended and {each.kind for each in self.culprits} == {BUSY}
        status = FINDING if only_slow else HANG
        return Statement(status, *words, ranks=ranks, steps=() if step is None else (step,))


@dataclass(frozen=True, slots=True)
class Blame:
    """Makes the `Hang` for the alarms of one stall. Each public method is one kind of hang."""

    alarms: list[Alarm]
    progress: ByRank
    ended: bool

    @property
    def is_dumped(self) -> bool:
        """Whether the alarms were made from the flight recorder's dumps."""
        return self.alarms[0].phase == UNKNOWN

    def age_s(self, alarm: Alarm) -> float:
        """Return how long the rank has stood still. Each heartbeat adds to a stall that lasts."""
        return max(alarm.noticed_s, 0 if self.ended else alarm.heard_s) - alarm.since_s

    def stuck(self, suspects: list[Alarm], evidence: str) -> Hang:
        blamed, first = [alarm.rank for alarm in suspects], suspects[0]
        others, last_step = self._without(blamed), self.progress[first.rank].last_step
        advice, parted = self._how_to_read(first), None
        left_the_loop = first.phase == schema.TRAINING_LOOP or (
            first.phase == OUTSIDE and any(alarm.phase != OUTSIDE for alarm in others)
        )
        if left_the_loop and last_step is not None and not self.ended:
            what = f"stopped after {wording.count(last_step + 1, 'iteration')}"
            parted = find_divergence(first, others[0]) if others else None
            advice += f" {wording.sentence(_told(parted))}. {_BRANCH}" if parted else f" {_UNEVEN}"
        elif first.busy or (self.ended and first.phase == schema.DATALOADING):
            what = f"{'took long' if self.ended else 'is taking long'} {_where(first)}"
        else:
            what = f"got stuck {_where(first)}"
        on = self._on_host(blamed, others)
        busy = "Its fetch was still at work, so it may only be slow." * first.busy
        evidence = " ".join(filter(None, (busy, evidence, on)))
        culprits = [self._culprit(alarm, BUSY if alarm.busy else STUCK) for alarm in suspects]
        culprits = [replace(each, diverged_step=parted and parted.step) for each in culprits]
        summary = self._summary(f"{wording.ranks(blamed)} {what}", others)
        waiting = [alarm.rank for alarm in others]
        code = _code([suspects, others[:1]] if others else [suspects], alone=not others)
        return Hang(culprits, waiting, self.ended, summary, evidence, advice, code)

    def on_gpu(self, suspects: list[Alarm], overtaken: list[Alarm], on_host: list[Alarm]) -> Hang:
        """Explain a hang by GPUs that stand still. Other ranks may be stuck `on_host` as well."""
        blamed, first = [alarm.rank for alarm in suspects], suspects[0]
        others = self._without(blamed + [alarm.rank for alarm in on_host])
        culprits = [self._culprit(_seen_from_gpu(alarm), STUCK) for alarm in suspects]
        has_gpu = not (first.waits_in and first.waits_in.group.startswith("gloo/"))
        # The host has gone on, so its stack would point at an innocent line.
        culprits = [replace(each, on_gpu=has_gpu, stack="", code=[]) for each in culprits]
        subject = _ranks(suspects)
        subject = f"the GPU{'s' * len(blamed[1:2])} of {subject}" if has_gpu else subject
        advice = _GPU_ADVICE if has_gpu else "Check that host and its network."
        if overtaken:
            evidence = " ".join(
                f"Rank {each.rank} is still in {_operation(each)}, which its peers have finished."
                for each in suspects[:MOST_SIDES]
                if each in overtaken
            )
        elif first.waits_in and others:
            evidence = f"It has queued {_operation(first)}, but only its peers have come to that."
        else:
            evidence = f"Its host has queued that work, and is now {_where(first)}."
        if on_host:
            evidence += f" Stuck as well, outside any collective: {_ranks(on_host)}."
            culprits += [self._culprit(alarm, STUCK) for alarm in on_host]
        evidence = f"{evidence} {self._on_host(blamed, others)}".rstrip()
        where = f" {_where(_seen_from_gpu(first))}" if first.gpu_phase else _at(first)
        summary = self._summary(f"{subject} got stuck{where}", others)
        return Hang(culprits, [a.rank for a in others], self.ended, summary, evidence, advice)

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
            advice += " A rank on another host may only be waiting, and have a run of its own."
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
        parted = next(filter(None, (find_divergence(sides[0][0], s[0]) for s in sides[1:])), None)
        step = None
        if parted is not None:
            sides.sort(key=lambda side: side[0].rank != parted.rank)
            step, subject = parted.step, f"{_told(parted)}, and the ranks ended up in different"
            subject += f" collectives{_at(max((side[0] for side in sides), key=step_of))}"
            advice = f"{_BRANCH} All ranks must skip the same batches and collectives."
        elif skipped is not None:
            side, other = skipped
            sides = [side, *(each for each in sides if each is not side)]
            subject = f"{_ranks(side)} left out {_operation(other, sized=False)}{_at(side[0])}"
            step, advice = side[0].step, _BRANCH
        else:
            subject = f"the ranks are in different collectives{_at(sides[0][0])}"
            advice = (
                "Every rank must call the same collectives in the same order. To run a DDP model "
                f"on one rank alone, call model.module. {_UNEVEN}"
            )
        sides = sides[:MOST_SIDES]
        told = (f"{_ranks(side)} {self._verb(side)} in {_operation(side[0])}" for side in sides)
        culprits = [replace(self._culprit(s[0], MISMATCH), diverged_step=step) for s in sides]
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

    def _how_to_read(self, alarm: Alarm) -> str:
        """Say what the rank's stack shows, or how to get that of the child which it waits for."""
        if self.is_dumped:
            return "A dump has no stack of that moment. A hang under `otel-train run` has the line."
        fetches = alarm.phase == schema.DATALOADING
        child = "its loader's worker" if fetches else "its child process"
        named = " or ".join(f"{pid} ({name})" for pid, name in alarm.children)
        if alarm.children and not alarm.worker_stack:
            pid, name = alarm.children[0]
            tool = f"gdb -batch -ex bt -p {pid}"
            tool = f"py-spy dump --pid {pid}" if name.startswith(_PYTHON) else tool
            text = f"It waits for {child} {named}, whose stack we could not read."
            return text if self.ended else f"{text} To get it, run on that host, as root: {tool}"
        stack = f"The stack of {child} {'' if fetches else named}".rstrip()
        stack = stack if alarm.worker_stack else "The stack"
        if alarm.busy or (fetches and self.ended):
            return f"{stack} shows where. {_SKIPS if self.ended else _SKIPS + _OR_LOOPS}"
        return f"{stack} ends at the line that does not return.{_MAY_SKIP * fetches}"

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
        code = [CodePlace(*place, self.age_s(alarm)) for place in alarm.code]
        where = alarm.rank, self.progress[alarm.rank].host, alarm.phase, alarm.step
        worker_stack = alarm.worker_stack or None
        return Culprit(*where, alarm.stack, kind, operation, code, worker_stack, self.age_s(alarm))

    def _unheard(self, rank: int, phase: str, step: int | None) -> Culprit:
        known = self.progress.get(rank)
        host, stack = (known.host, "" if self.ended else known.stack) if known else (None, "")
        age_s = max(map(self.age_s, self.alarms))
        return Culprit(rank, host, phase, step, stack, SILENT, self._awaited(rank), seconds=age_s)

    def _awaited(self, rank: int) -> str | None:
        operations = filter(None, (alarm.waits_in for alarm in self.alarms))
        names = Counter(each.name for each in operations if rank in each.ranks)
        return max(names, key=names.__getitem__, default=None)

    def _ranks(self) -> list[int]:
        return [alarm.rank for alarm in self.alarms]

    def _without(self, ranks: list[int]) -> list[Alarm]:
        left_out = set(ranks)
        others = (alarm for alarm in self.alarms if alarm.rank not in left_out)
        return [alarm for alarm in others if alarm.waits_in or not self.is_dumped]

    def _on_host(self, ranks: list[int], others: list[Alarm]) -> str:
        return f"The host: {self._hosts(ranks)}." if others and not self.is_dumped else ""

    def _hosts(self, ranks: list[int]) -> str:
        return wording.hosts(self.progress[rank].host for rank in ranks if rank in self.progress)

    def _verb(self, waiting: list[Alarm]) -> str:
        return "waited" if self.ended else "wait" if waiting[1:] else "waits"

    def _summary(self, subject: str, waiting: list[Alarm]) -> str:
        text = wording.sentence(subject)
        if waiting:
            first = _seen_from_gpu(waiting[0])
            # On a GPU the host can stand anywhere while its device waits.
            named = first.waits_in and first.phase != schema.GRADIENT_SYNC
            inside = first.waits_in.name if first.waits_in and named else first.phase
            if named and len({each.waits_in.name for each in waiting if each.waits_in}) > 1:
                inside = "various collectives"
            text += f", while {_ranks(waiting)} {self._verb(waiting)} in {inside}"
            if not self.ended and step_of(first) >= 0 and first.phase != OUTSIDE:
                iteration = wording.ordinal(step_of(first) + 1)
                text += f" of {'their' if waiting[1:] else 'its'} {iteration} iteration"
        return text + (". Training went on afterwards." if self.ended else ".")


def _told(parted: Divergence) -> str:
    return f"rank {parted.rank} {parted.deed} in step {parted.step}"


def _seen_from_gpu(alarm: Alarm) -> Alarm:
    return replace(alarm, phase=alarm.gpu_phase, step=alarm.gpu_step) if alarm.gpu_phase else alarm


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
        at = "last seen at" if first.phase == UNKNOWN and not first.waits_in else "at"
        parts.append(own if alone and not in_worker else f"rank {first.rank} {at} {own}")
    return f"In the code: {'; '.join(parts)}." if parts else ""


def _ranks(alarms: list[Alarm]) -> str:
    return wording.ranks(alarm.rank for alarm in alarms)


def _where(alarm: Alarm) -> str:
    places = {OUTSIDE: "outside the training loop", UNKNOWN: "outside any collective"}
    places[STARTUP] = "in start-up"
    return places.get(alarm.phase, f"in {alarm.phase}{_at(alarm)}")


def _at(alarm: Alarm) -> str:
    return "" if step_of(alarm) < 0 or alarm.phase == OUTSIDE else f" at step {alarm.step}"
