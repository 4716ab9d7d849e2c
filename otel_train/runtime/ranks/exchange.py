"""Brings every rank's summaries to rank 0's aggregator, in the background, with no collective."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from otel_train.base.background import Background, Backlog, Deadline, yield_gil
from otel_train.base.guard import contained, warn_once
from otel_train.base.identity import Identity
from otel_train.diagnose import wording
from otel_train.diagnose.table.modules import Role
from otel_train.export.metrics.aggregator import Aggregator
from otel_train.export.metrics.gather import ARRIVED, LEFT, Gather
from otel_train.export.metrics.rows import Row
from otel_train.export.metrics.summary import RankSummary
from otel_train.runtime.ranks import store as stores
from otel_train.runtime.ranks.connection import MUTE_S, Connection
from otel_train.runtime.ranks.mailbox import Receiver, Sender
from otel_train.views.alerts import Alert

_PERIOD_S = 0.25
_HURRY_S = 0.02
_UNSEEN_WAIT_S = 2.0
_SLOTS_PER_S = 1000
"""How fast rank 0 looks through the slots when it waits for nothing."""


class Exchange:
    """Owns the rank's connection to the store, which only the exchange's thread uses."""

    def __init__(self, aggregator: Aggregator) -> None:
        self.on_alert: Callable[[Alert], None] = lambda alert: None
        """On rank 0, takes the alerts that other ranks send."""
        self._aggregator = aggregator
        self._summaries: Backlog[RankSummary] = Backlog(10_000)
        self._joining: Callable[[], None] | None = None
        self._joining_for: Deadline | None = None
        """While our thread first connects: how long that is worth waiting for."""
        self._gather: Gather | None = None
        self._sender: Sender | None = None
        self._receiver: Receiver | None = None
        self._idle_poll_s = 0.0
        self._identity: Identity | None = None
        self._leaving = False
        self._connection: Connection | None = None
        self._store_calls: deque[Callable[[Any], None]] = deque(maxlen=100)
        self._failed_call: Callable[[Any], None] | None = None
        self._lock = threading.Lock()
        """Guards the gather and the aggregator."""
        self._job = Background("exchange", self._work)

    def join(self, agree: Callable[[], tuple[Identity, Any]], reconnect: Callable[[], Any]) -> None:
        """Call `agree` in our thread, for our identity and a connection (None if we are alone)."""
        self._joining = lambda: self._connect(*agree(), reconnect)
        self._job.wake()

    @property
    def connected(self) -> bool:
        return self._connection is not None and self._connection.store is not None

    def submit_store_call(
        self, call: Callable[[Any], None], wait: Deadline, *, urgent: bool = False
    ) -> None:
        """Have our thread run `call` with the store. Unless `urgent`, it is queued only once."""
        if self._connection is not None and (urgent or call not in self._store_calls):
            self._store_calls.append(call)
            self._run(wait)

    def put(self, summary: RankSummary) -> None:
        self._summaries.put(summary)

    def wake(self) -> None:
        if self._summaries:
            self._job.wake()

    def flush(self, deadline: Deadline) -> bool:
        """Wait until our summaries are with rank 0 or, on rank 0, until they are in rows."""
        done = self._wait(lambda: not self._behind(), deadline)
        with self._lock:
            self._aggregator.write_summaries()
        return done

    def conclude(self, deadline: Deadline) -> list[Row]:
        """On rank 0, make rows of all summaries, and return the row of the open window."""
        gather = self._gather if self.connected else None
        self._wait(lambda: not self._behind() and (not gather or gather.peek()[1]), deadline)
        with self._lock:
            peeked = gather.peek()[0] if (gather := self._gather) else []
            for summaries in gather.ready(force=gather.waiting) if gather else ():
                self._aggregator.add(summaries)
            return self._aggregator.preview(peeked)

    def modules(self) -> list[Role]:
        with self._lock:
            return self._aggregator.modules()

    def leave(self, deadline: Deadline) -> None:
        """Flush, and let go of the store. Rank 0 goes on with its own summaries alone."""
        self.flush(deadline)
        self._leaving = True
        self._run(Deadline(stores.PATIENCE_S))
        with self._lock:
            self._aggregator.write_summaries()

    def say_goodbye(self) -> None:
        """Tell rank 0 not to wait for this rank. Call it only if the store is still there."""
        if self._identity is not None and self._identity.rank:
            self.put(RankSummary(rank=self._identity.rank, position=LEFT))

    def close(self, deadline: Deadline) -> None:
        self.leave(deadline)
        # A thread that comes out of the store while Python exits aborts the process.
        if self._connection is not None:
            self._connection.interrupt()
        self._job.stop(stores.PATIENCE_S)

    def _run(self, deadline: Deadline) -> bool:
        return self._job.run(deadline, unless=self._store_is_mute)

    def _store_is_mute(self) -> bool:
        if (joining_for := self._joining_for) is not None:
            return not joining_for.left_s
        return self._connection is not None and self._connection.is_mute()

    def _wait(self, done: Callable[[], bool], deadline: Deadline) -> bool:
        patience = Deadline(_UNSEEN_WAIT_S)
        while self._run(deadline) and not done():
            if not deadline.left_s or (not patience.left_s and self._waits_only_for_unseen_ranks()):
                return False
            time.sleep(_HURRY_S)
        return done()

    def _behind(self) -> bool:
        if not self.connected:
            return False
        if (sender := self._sender) is not None:
            return not (sender.idle or sender.reader_left)
        return self._receiver is not None and self._gather is not None and self._gather.waiting

    def _waits_only_for_unseen_ranks(self) -> bool:
        """Say whether the awaited ranks were never heard from, and so are probably not traced."""
        if (sender := self._sender) is not None:
            return not sender.reader_seen
        return self._gather is None or self._gather.waiting_only_for_unseen_ranks

    def _work(self) -> None:
        if (join := self._joining) is not None:
            self._joining, self._joining_for = None, Deadline(MUTE_S)
            try:
                join()
            finally:
                self._joining_for = None
        if self._identity is None:
            return
        leaving = self._leaving
        arrived = list(self._summaries.drain())
        lines = self._talk(self._identity, arrived, leaving)
        if (gather := self._gather) is not None:
            with self._lock:
                self._merge(gather, arrived, lines)
        self._job.period_s = self._period_s()

    def _period_s(self) -> float | None:
        if self._connection is not None and not self.connected:
            return self._connection.retry_in_s
        if self._receiver is not None:
            hurry = 2 if self._behind() or self._receiver.in_mid_line else 1
            return self._idle_poll_s / hurry
        return _PERIOD_S if self._behind() else None

    def _connect(self, identity: Identity, store: Any, reconnect: Callable[[], Any]) -> None:
        if identity.rank == 0:
            self._gather = Gather(identity.world_size)
            self._idle_poll_s = max(2 * _PERIOD_S, identity.world_size / _SLOTS_PER_S)
        self._identity = identity
        if store is None or identity.world_size == 1:
            return
        if identity.rank:
            self._sender = Sender(store, identity.launch_id, identity.rank)
            self._sender.put(RankSummary(rank=identity.rank, position=ARRIVED).dumps())
        self._connection = Connection(store, reconnect)

    def _talk(self, identity: Identity, own: list[RankSummary], leaving: bool) -> list[bytes]:
        lines: list[bytes] = []
        if (connection := self._connection) is None:
            return lines
        if self._sender is not None:
            for summary in own:
                self._sender.put(summary.dumps())
        # Twice, so that a connection that breaks is replaced before anybody misses it.
        for _ in range(2):
            connection.drop_if_dead()
            if not leaving:
                connection.restore()
            if connection.store is not None:
                with connection.asking():
                    self._run_store_calls(connection.store)
                    self._pass_lines(identity, connection.store, lines, leaving)
                    break
        if leaving or not self.connected:
            self._store_calls.clear()
        if leaving:
            connection.close()
            self._sender = self._receiver = self._connection = None
        return lines

    def _run_store_calls(self, store: Any) -> None:
        """Run the submitted calls. One that fails gets one more try."""
        while self._store_calls:
            call = self._store_calls.popleft()
            try:
                call(store)
            except RuntimeError:
                if call is not self._failed_call:
                    self._failed_call = call
                    self._store_calls.appendleft(call)
                raise

    def _pass_lines(
        self, identity: Identity, store: Any, received: list[bytes], leaving: bool
    ) -> None:
        if self._sender is not None:
            self._sender.store = store
            self._sender.send()
            return
        self._receiver = self._receiver or Receiver(store, identity.launch_id, identity.world_size)
        self._receiver.store = store
        received += self._receiver.receive()
        if leaving:
            self._receiver.close()

    def _merge(self, gather: Gather, own: list[RankSummary], lines: list[bytes]) -> None:
        for summary in own:
            self._take(gather, summary)
            if summary.rows and self._connection is None and gather.world_size > 1 and not lines:
                warn_once("alone", "without the job's store, the metrics are rank 0's alone")
        for line in lines:
            with contained("a summary from another rank"):
                self._take(gather, RankSummary.loads(line))
            yield_gil()
        ready = list(gather.ready(force=not self.connected))
        windows = [summaries for summaries in ready if not summaries[0].position[2]]
        for summaries in ready:
            if self.connected and (late := gather.late_for(summaries)):
                warn_once("late", f"the merged metrics lack {wording.ranks(late)}: no word came")
            self._aggregator.add(summaries, outdated=bool(windows) and summaries is not windows[-1])
            yield_gil()
        if self._aggregator.loop_ended and not gather.waiting:
            self._aggregator.write_summaries()

    def _take(self, gather: Gather, summary: RankSummary) -> None:
        if summary.alert is not None:
            self.on_alert(Alert.unpack(summary.alert))
            return
        gather.add(summary)
        self._aggregator.note_timers(summary)
