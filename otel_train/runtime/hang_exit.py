"""Ends a hung job, if `exit_on_hang` asks for that, once the report is sure to have the verdict."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from otel_train.base.background import Deadline
from otel_train.base.guard import logger
from otel_train.diagnose.failures.alarms import Alarm
from otel_train.export.otlp.destinations import Destinations
from otel_train.runtime.flusher import EXIT_S
from otel_train.runtime.notifier import Notifier
from otel_train.runtime.ranks.exchange import Exchange
from otel_train.runtime.ranks.rollcall import RollCall
from otel_train.sensors import children

STATUS = 124
"""The exit status, which is that of the command `timeout`."""
BUSY_ALLOWANCE = 10
"""A fetch that is still at work gets this many times as long as it had at the alarm."""
PEERS_S = 15.0
"""The longest wait for the other ranks to store their alarms."""
_LOOK_S, _FAREWELL_S = 0.5, 1.5


class HangExit:
    """One rank's way out of one stall. The watchdog drops it when training goes on.

    Each rank stores its alarm and says so. The rank that has the verdict waits for them all, and
    then tells them to exit. A rank that cannot reach the job's store decides for itself.
    """

    def __init__(
        self,
        alarm: Alarm,
        write: Callable[[Alarm], None],
        destinations: Destinations,
        exchange: Exchange,
        notifier: Notifier,
    ) -> None:
        self._alarm, self._write, self._notifier = alarm, write, notifier
        self._destinations, self._exchange = destinations, exchange
        self._roll: RollCall | None = None
        self._written = self._stored = False
        self._alarms = 0
        self._due: Deadline | None = None
        self._overdue = Deadline(0)

    def on_written(self, alarm: Alarm, roll: RollCall | None, *, overdue: bool) -> None:
        """The alarm is on its way to the journal. `roll` is the call that it has answered."""
        self._alarm, self._roll, self._written = alarm, roll, True
        if roll is None and overdue and not self._alarms:
            self.on_verdict([alarm], wait_s=PEERS_S)

    def on_verdict(self, alarms: list[Alarm], wait_s: float = 0.0) -> None:
        """This rank has the verdict on these alarms. Any thread may call this."""
        self._alarms = len(alarms)
        # Before the first step has ended, nothing tells a long start-up from a stuck one.
        if all(each.calls is not None for each in alarms):
            busy_s = max((each.noticed_s - each.since_s) * each.busy for each in alarms)
            wait_s = max(wait_s, (BUSY_ALLOWANCE - 1) * busy_s)
            self._overdue, self._due = Deadline(wait_s + PEERS_S), Deadline(wait_s)

    def check(self) -> None:
        """Take the next step. The watchdog calls this each time that it finds the rank hung."""
        roll = self._roll
        if not self._stored:
            self._stored = self._written and self._destinations.is_stored(Deadline(_LOOK_S))
            if self._stored and roll is not None:
                self._exchange.submit_store_call(roll.say_stored, Deadline(_LOOK_S))
            return
        due = self._due is not None and not self._due.left_s
        if roll is not None:
            self._exchange.submit_store_call(self._confer, Deadline(_LOOK_S))
            due = roll.ending == roll.call != "" or (due and not self._overdue.left_s)
        if due:
            self._exit()

    def _confer(self, store: Any) -> None:
        assert self._roll is not None
        if self._due is not None and not self._due.left_s:
            self._roll.end_job(store, self._alarms if self._overdue.left_s > _FAREWELL_S else 0)
        self._roll.listen_for_end(store)

    def _exit(self) -> None:
        alarm = self._alarm
        logger.warning("otel_train: rank %d exits with %d: exit_on_hang is set", alarm.rank, STATUS)
        self._write(replace(alarm, exits=True))
        self._destinations.flush(Deadline(EXIT_S))
        self._notifier.flush()
        if self._roll is not None:
            # The store may end with this process, and the others look only once a second.
            time.sleep(_FAREWELL_S)
        # The stuck child would outlive us, and keep its memory and the launcher's pipes.
        children.kill([pid for pid, _ in alarm.children])
        # An orderly exit would need the thread that is stuck.
        os._exit(STATUS)
