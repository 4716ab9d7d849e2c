"""Takes requests for a profile, has the ranks agree on its steps, and stores the traces.

Rank 0 finds a request in its journal's folder, and picks a step some seconds ahead. The others
learn that from the job's store. All of this runs in the journal's thread.
"""

import contextlib
import math
import shutil
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from otel_train.base.background import Background, Deadline, JobThread
from otel_train.base.guard import logger, warn_once
from otel_train.base.identity import Identity
from otel_train.base.profiles import Plan
from otel_train.base.settings import Settings, run_folder
from otel_train.record.captures import Capture
from otel_train.record.machine import LoopMachine
from otel_train.runtime.loops import Loops
from otel_train.runtime.ranks.exchange import Exchange
from otel_train.runtime.ranks.membership import Membership
from otel_train.store.journal import mail, traces
from otel_train.store.journal.locations import journal_folder

PERIOD_S = 1.0
_POLLS_PER_S = 250
"""All ranks together ask the store this often at most."""
_PACKING_PAUSE_S = 0.02
"""After each piece of a trace, so that packing takes a small part of a core."""
_CLOSE_S = 30.0


@dataclass(slots=True, eq=False)
class _Order:
    capture: Capture
    name: str | None
    """The request's name, if the command waits for answers."""
    packing: Iterator[None] | None = None
    answer: mail.Answer | None = None


class Profiling:
    def __init__(
        self,
        settings: Settings,
        loops: Loops,
        membership: Membership,
        exchange: Exchange,
        thread: JobThread,
    ) -> None:
        self._settings, self._loops = settings, loops
        self._membership, self._exchange = membership, exchange
        self._orders: list[_Order] = []
        self._rates: deque[float] = deque(maxlen=20)
        """Steps per second, between the latest looks that found a new step."""
        self._updates, self._stepped_s = 0, time.monotonic()
        self._announced = 0
        self._closing = False
        self._job = Background(thread, self._work, PERIOD_S)

    def order(self, plan: Plan, machine: LoopMachine, name: str | None = None) -> None:
        own = self._membership.begin()
        if name is None and any(e.plan.at_step is None or e.disturbs for e in machine.captures[:]):
            warn_once("profile", "ot.profile() is ignored while another profile is under way")
            return
        ranks = plan.ranks_of(own.world_size)
        if not ranks and own.rank == 0:
            logger.warning("otel_train: no profile, as the job has none of the ranks asked for")
        capture = Capture(plan, self._settings.skip_first_steps, is_profiled=own.rank in ranks)
        self._orders.append(_Order(capture, name))
        machine.captures.append(capture)

    def hand_over(self, machine: LoopMachine) -> list[Plan]:
        """A new model's run begins. Return the plans that the script has made for it."""
        waiting = [each for each in self._orders if not (each.name or each.capture.disturbs)]
        moved = [e for e in waiting if e.capture in machine.captures and not e.capture.plan.at_step]
        for each in moved:
            self._orders.remove(each)
        machine.ending.end_captures()
        return [each.capture.plan for each in moved]

    def close(self) -> None:
        if (machine := self._loops.mine) is not None:
            machine.ending.end_captures()
        self._closing = True
        if any(each.capture.trace or each.capture.is_over for each in self._orders):
            has_trace = any(each.capture.trace for each in self._orders)
            self._job.run(Deadline(_CLOSE_S if has_trace else PERIOD_S))
        self._job.stop()

    def _work(self) -> None:
        if (own := self._membership.identity) is None:
            return
        poll_s = max(PERIOD_S, own.world_size / _POLLS_PER_S)
        if not self._closing and (machine := self._loops.looping) is not None:
            has_stepped = self._note_steps(machine.updates, poll_s)
            if own.rank == 0:
                self._take_requests(own, machine, poll_s)
            elif has_stepped:
                # Only then, as the store may go with rank 0 in the middle of a request.
                self._exchange.submit_store_call(self._listen, Deadline(0))
        for order in self._orders[:]:
            self._advance(order, own)
        self._job.period_s = _PACKING_PAUSE_S if any(o.packing for o in self._orders) else PERIOD_S

    def _note_steps(self, updates: int, poll_s: float) -> bool:
        now_s = time.monotonic()
        if updates == self._updates or now_s - self._stepped_s < poll_s:
            return False
        if self._updates > self._settings.skip_first_steps:
            self._rates.append((updates - self._updates) / (now_s - self._stepped_s))
        self._updates, self._stepped_s = updates, now_s
        return True

    def _take_requests(self, own: Identity, machine: LoopMachine, poll_s: float) -> None:
        has_peers = self._exchange.connected
        if has_peers and not self._rates:
            return
        for name, plan in mail.take_requests(self._journal(own)).items():
            ranks = plan.ranks_of(own.world_size if has_peers else 1)
            if any(each.name or each.capture.disturbs for each in self._orders):
                self._answer(own, name, mail.Answer(ranks=[0], problem="another one is under way"))
            elif not ranks:
                problem = "it cannot reach the other ranks without the job's store"
                self._answer(own, name, mail.Answer(ranks=[0], problem=problem))
            elif has_peers:
                # A peer looks once a step has ended and its time has come, so up to two periods on.
                ahead = math.ceil(max(self._rates) * (poll_s + 2 * PERIOD_S)) + 2
                plan = replace(plan, at_update=machine.updates + ahead)
                self._announce(f"{name}/{mail.dumps(plan)}")
                self.order(plan, machine, name)
            else:
                self.order(replace(plan, ranks=(0,)), machine, name)

    def _key(self) -> str:
        assert self._membership.identity is not None
        return f"{self._membership.identity.launch_id}/profile/{self._announced}"

    def _announce(self, text: str) -> None:
        key, self._announced = self._key(), self._announced + 1
        self._exchange.submit_store_call(lambda store: store.set(key, text), Deadline(0))

    def _listen(self, store: Any) -> None:
        if (machine := self._loops.looping) is not None and store.check([self._key()]):
            name, _, plan = store.get(self._key()).decode().partition("/")
            self._announced += 1
            self.order(mail.plan_of(plan), machine, name)

    def _advance(self, order: _Order, own: Identity) -> None:
        """Store a piece of the trace if there is one, and say how far the profile has come."""
        capture, is_stored = order.capture, False
        is_over, ranks = capture.is_over, capture.plan.ranks_of(own.world_size)
        if capture.trace is not None and not capture.problem:
            try:
                is_stored = self._store(order, own, len(ranks))
            except OSError as error:
                capture.problem = f"the trace cannot be stored: {error.strerror}"
        answer = mail.Answer(
            ranks=ranks, first_step=capture.first_step, is_stored=is_stored, problem=capture.problem
        )
        if order.name and answer != order.answer and (capture.is_profiled or own.rank == 0):
            self._answer(own, order.name, answer)
        order.answer = answer
        if capture.problem and capture.is_profiled:
            logger.warning("otel_train: rank %d has no profile: %s", own.rank, capture.problem)
        if is_stored or capture.problem or (is_over and capture.trace is None):
            self._orders.remove(order)
            if capture.scratch is not None:
                shutil.rmtree(capture.scratch, ignore_errors=True)

    def _store(self, order: _Order, own: Identity, ranks: int) -> bool:
        source, step = order.capture.trace, order.capture.first_step
        assert source is not None and step is not None
        journal, most_bytes = self._journal(own), self._settings.max_profile_mb * 2**20
        target = traces.trace_path(journal.parent, step, own.rank)
        if order.packing is None:
            partial = journal / f"{step}.partial"
            order.packing = traces.pack(source, partial, target, most_bytes / ranks)
        for _ in order.packing:
            if not self._closing:
                return False
        traces.remove_oldest(target.parent, most_bytes)
        logger.info("otel_train: stored a profile in %s", target)
        return True

    def _answer(self, own: Identity, name: str, answer: mail.Answer) -> None:
        with contextlib.suppress(OSError):
            mail.write(self._journal(own) / (name + mail.ANSWER), answer)

    def _journal(self, own: Identity) -> Path:
        return journal_folder(run_folder(self._settings.dir, own.run_id), own)
