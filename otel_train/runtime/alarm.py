"""Reports a stuck rank: writes where it stands, and takes part in the job's roll call."""

import threading
from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any

import orjson

from otel_train.base import schema
from otel_train.base.background import Deadline
from otel_train.base.guard import logger
from otel_train.base.settings import Settings
from otel_train.diagnose import wording
from otel_train.diagnose.failures import hangs
from otel_train.diagnose.failures.alarms import Alarm
from otel_train.diagnose.failures.blame import WAITING, Hang
from otel_train.diagnose.failures.progress import RUNNING, Progress
from otel_train.diagnose.failures.stacks import grouped, innermost
from otel_train.diagnose.failures.stalled import step_of
from otel_train.diagnose.table.code import CodePlace
from otel_train.export.otlp.destinations import Destinations
from otel_train.export.otlp.encoder import Encoder
from otel_train.export.resource import Resource
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record, now_ns
from otel_train.runtime.flusher import EXIT_S
from otel_train.runtime.hang_exit import HangExit
from otel_train.runtime.notifier import Notifier
from otel_train.runtime.pipeline import MetricsPipeline
from otel_train.runtime.ranks import identity
from otel_train.runtime.ranks import store as stores
from otel_train.runtime.ranks.membership import Membership
from otel_train.runtime.ranks.rollcall import Answers, RollCall
from otel_train.runtime.standstill import Standstill
from otel_train.runtime.worker import Worker
from otel_train.sensors import processes
from otel_train.views.alerts import Alert, of_hang, of_long_start

GLANCE_S = 0.1
STORE_S = 1.5
"""How long an alarm waits for the store's answer, before it is written without."""


class Alarms:
    """Does what the watchdog decides. Only the exchange's thread ever waits for the store."""

    def __init__(
        self,
        settings: Settings,
        membership: Membership,
        resource: Resource,
        worker: Worker,
        metrics: MetricsPipeline,
        destinations: Destinations,
        notifier: Notifier,
    ) -> None:
        self.hung = False
        """Whether the watchdog holds this rank to be stuck."""
        self._settings, self._membership, self._resource = settings, membership, resource
        self._worker, self._metrics, self._exchange = worker, metrics, metrics.exchange
        self.standstill = Standstill(worker.calls)
        self._destinations, self._notifier = destinations, notifier
        self._exit: HangExit | None = None
        self._roll: RollCall | None = None
        self._activity: int | None = None
        self._answered = ""

    def listen(self) -> tuple[bool, bool]:
        """Return whether there is a new roll call, and whether a rank has said that it is busy."""
        # Without torchrun, the store ends with the process group.
        if (roll := self._roll_call()) is None or stores.process_group() is None:
            return False, False
        self._exchange.submit_store_call(roll.listen, Deadline(GLANCE_S))
        before, self._activity = self._activity, roll.activity
        return roll.call not in ("", self._answered), before not in (None, roll.activity)

    def say_busy(self) -> None:
        """Tell the other ranks that this one is busy. They wait for it, and cannot see why."""
        if (roll := self._roll_call()) is not None:
            self._exchange.submit_store_call(roll.say_busy, Deadline(0))

    def forget_peers(self) -> None:
        self._activity = None

    def all_clear(self) -> None:
        self.hung, self._metrics.totals.culprits, self._exit = False, [], None
        if (roll := self._roll_call()) is not None:
            self._exchange.submit_store_call(roll.close, Deadline(0), urgent=True)

    def sound(self, machine: LoopMachine, phase: str, since_ns: int, *, overdue: bool) -> None:
        """Report this rank as stuck. Unless it is `overdue`, only answer another rank's call."""
        self._worker.catch_up(timeout_s=GLANCE_S)  # For the latest word from the loader's workers.
        alarm = self.standstill.describe(self._membership.rank, machine, phase, since_ns)
        if self._settings.exit_on_hang:
            write = partial(self._record, machine, since_ns)
            self._exit = HangExit(alarm, write, self._destinations, self._exchange, self._notifier)
        if (roll := self._roll_call()) is not None:
            alarm = replace(alarm, reached_store=self._answer(roll, alarm, overdue))
            self._answered = roll.call
            if not (roll.call or overdue):
                return
        self._log(alarm)
        self._record(machine, since_ns, alarm)
        if self._exit is not None:
            self._exit.on_written(alarm, roll if alarm.reached_store else None, overdue=overdue)

    def exit_if_due(self) -> None:
        if self._exit is not None:
            self._exit.check()

    def _record(self, machine: LoopMachine, since_ns: int, alarm: Alarm) -> None:
        hang = machine.recorder.adopt(Record(), None)
        # Not under the stuck span, which may never end, and so never arrive.
        hang.name, hang.start_ns, hang.end_ns = schema.HANG, since_ns, now_ns()
        hang.attributes = alarm.attributes()
        self._write(hang)

    def _roll_call(self) -> RollCall | None:
        known = self._membership.identity
        if self._roll is None and known is not None and self._exchange.connected:
            self._roll = RollCall(known)
        return self._roll

    def _answer(self, roll: RollCall, alarm: Alarm, overdue: bool) -> bool:
        """Return whether the store has taken the answer."""
        taken, deadline = threading.Event(), Deadline(STORE_S)
        brief = replace(alarm, stack=innermost(alarm.stack))
        text = orjson.dumps([alarm.since_s, alarm.noticed_s, brief.attributes()])

        def answer(store: Any) -> None:
            store.check(["alive"])
            # If the store comes back only later, so will the job.
            if deadline.left_s:
                roll.answer(store, text, may_open=overdue)
                taken.set()
                if roll.is_own:
                    self._conclude(roll.gather(store))

        self._exchange.submit_store_call(answer, Deadline(0), urgent=True)
        return taken.wait(STORE_S)

    def _conclude(self, answers: Answers) -> None:
        alarms = [Alarm.of(rank, *orjson.loads(text)) for rank, text in answers.by_rank.items()]
        progress, step = {}, max(map(step_of, alarms))
        for rank, seat in answers.seats.items():
            progress[rank] = known = Progress(seat.host, None, state=RUNNING, pid=seat.pid)
            if rank not in answers.by_rank:
                exists = processes.exists(seat.pid, seat.mark)
                first = exists and not any(each.exists for each in progress.values())
                stack = processes.stack_of(seat.pid) if first else ""
                # It may simply be training on, if nobody waits for it.
                progress[rank] = replace(known, last_step=step, exists=exists, stack=stack)
        if self.hung:
            self._log_verdict(alarms, progress)

    def _log_verdict(self, alarms: list[Alarm], progress: dict[int, Progress]) -> None:
        known = self._membership.identity
        hang = hangs.explain(alarms, progress, known.world_size if known else 1)
        text = " ".join(filter(None, (hang.summary, hang.evidence, hang.code, hang.advice)))
        logger.warning("otel_train: hang: %s\n%s", text, grouped(hang, alarms))
        self._metrics.totals.culprits = hang.culprits
        self._metrics.send()
        self._notifier.on_hang(of_hang(hang))
        if (exit_ := self._exit) is not None:
            exit_.on_verdict(alarms)

    def _log(self, alarm: Alarm) -> None:
        """Log one line for this rank. The rank that has called the roll logs the job's verdict."""
        member = self._membership
        text = f"rank {alarm.rank} has made no progress for {alarm.noticed_s - alarm.since_s:.0f} s"
        text += f", in {alarm.phase} at step {alarm.step}"
        text += f", and waits in {alarm.waits_in.name}" if alarm.waits_in else ""
        text += f". It stands at {CodePlace(*alarm.code[-1], 0)}." if alarm.code else "."
        if alarm.reached_store is False and member.address is not None:
            where = member.address.host or "its disk"
            text += f" The job's store at {where} does not answer: that host is frozen or dead"
            text += ", or this one is cut off from it."
        own = member.identity or identity.propose(self._settings)
        alone = own.world_size == 1
        # Without the store no rank has a verdict. If its host is lost, so is rank 0.
        speaker = 0 if alarm.reached_store is None else own.world_size - 1
        if not (alarm.reached_store or alone) and alarm.rank == speaker:
            self._notifier.on_hang(_alert_without_store(alarm, wording.sentence(text)))
        if not (alarm.reached_store or alone or _waits(alarm)):
            text += f"\n{alarm.worker_stack or innermost(alarm.stack)}"
        logger.warning("otel_train: %s", text)
        if alone:
            host = self._resource.attributes.get(schema.HOST_NAME, "")
            self._log_verdict([alarm], {alarm.rank: Progress(host, None, state=RUNNING)})

    def _write(self, hang: Record) -> None:
        settings = self._settings
        if self._membership.proposed is not None or stores.find() is not None:
            self._worker.urgent.append(hang)
            self._membership.settle_within(stores.PATIENCE_S)
            self._worker.flush()
            self._metrics.send()
            return
        # The ranks may yet meet and agree on ids, so this span gets a journal of its own.
        if (alone := self._membership.stand_in()) is None:
            return
        resource, destinations = Resource(settings, first_in_process=True), Destinations(settings)
        resource.identify(alone)
        destinations.open(alone)
        encoder = Encoder(alone, settings, resource.wall_offset_ns, deque())
        encoder.add(hang)
        destinations.put(encoder, resource.current())
        destinations.close(Deadline(EXIT_S))


def _waits(alarm: Alarm) -> bool:
    return bool(alarm.waits_in) or alarm.phase in WAITING


def _alert_without_store(alarm: Alarm, evidence: str) -> Alert:
    if _waits(alarm) and alarm.reached_store is None and not alarm.step:
        return of_long_start(evidence)
    return of_hang(Hang([], [], False, "The job hangs.", evidence, "", step=alarm.step))
