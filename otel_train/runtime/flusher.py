"""Stores and sends all that has ended within a time limit, when asked and at each kind of end."""

import sys
import threading
from collections.abc import Callable

from otel_train.base import origin
from otel_train.base.background import Deadline
from otel_train.base.guard import contained
from otel_train.export.metrics.rows import Row
from otel_train.export.otlp.destinations import Destinations
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Break, Failure
from otel_train.runtime.loops import Loops
from otel_train.runtime.notifier import Notifier
from otel_train.runtime.pipeline import MetricsPipeline
from otel_train.runtime.ranks import store
from otel_train.runtime.ranks.membership import Membership
from otel_train.runtime.worker import Worker
from otel_train.store.journal import last_words

# The longest waits, in seconds. docs/guarantees.md states what they add up to.
LOOP_END_S = 1.5
GLANCE_S = 0.1
EXIT_S = 2.5
PEERS_S = 10.0
DEVICE_S = JOURNAL_S = 1.0
STUCK_DEVICE_S = 30.0
"""Where there is no later chance, we wait for the GPU until it stands still for this long."""

RECENT_S = 5.0
"""For this long after a loop has waited, the next one does not."""


class Flusher:
    """Decides for whom each kind of end waits, and for how long. The user's threads call it."""

    def __init__(
        self,
        loops: Loops,
        membership: Membership,
        worker: Worker,
        metrics: MetricsPipeline,
        destinations: Destinations,
        notifier: Notifier,
    ) -> None:
        self._loops, self._membership, self._worker = loops, membership, worker
        self._metrics, self._destinations, self._notifier = metrics, destinations, notifier
        self.note_exit: Callable[[], None] = lambda: None
        """Records how the program has ended. wandb's exit handler can come before ours."""
        self.gave_up, self._recent = False, Deadline(0)

    def flush(self, timeout_s: float, device_s: float | None = None) -> bool:
        """Store and send all that has ended, and return whether that was done in time.

        `timeout_s` is for the other ranks, the disk and the network. The GPU gets `device_s`, or
        else as long again. Our worker gets the time that it needs.
        """
        self._give_up_boundaries()
        finished = Deadline(timeout_s if device_s is None else device_s).wait_for(
            lambda: not self._poll_devices()
        )
        if not self._catch_up():
            return True
        deadline, metrics = Deadline(timeout_s), self._metrics
        merged = metrics.exchange.flush(self._for_peers(timeout_s / 2))
        if metrics.wandb is not None and self._loops.mine is not None:
            metrics.wandb.flush()
        framed = self._worker.flush()
        metrics.send()
        delivered = self._destinations.flush(deadline)
        return all([finished, framed, merged, delivered, metrics.files.flush(deadline)])

    def after_loop(self) -> None:
        """Wait until the loop is stored and sent. After a recent wait, leave that to our threads:
        a function that is called often must not pay for it each time."""
        with contained("the end of the loop"):
            if self._recent.left_s and not (self._loops.failed or origin.may_end_abruptly()):
                self._poll_devices()
                return
            # One wait in vain is enough: a loop that runs once an epoch must not pay it each time.
            self.gave_up = not self.flush(GLANCE_S if self.gave_up else LOOP_END_S, DEVICE_S)
            self._recent = Deadline(RECENT_S)

    def before_group_ends(self, machine: LoopMachine) -> None:
        """Send the last window now, if rank 0's store is about to end with its process group."""
        if self._loops.dormant or (address := store.find()) is None or address.outlives_group:
            return
        self._membership.begin()
        self._give_up_boundaries()
        machine.trainer.end_validation()
        machine.trainer.cut_iteration()
        self._loops.queue.put(Break())
        self._await_devices()
        self._catch_up()
        self._membership.address = None
        self._metrics.exchange.leave(Deadline(GLANCE_S if sys.exc_info()[1] else PEERS_S))

    def before_wandb_ends(self) -> list[Row]:
        if not threading.main_thread().is_alive():
            self.note_exit()
        if (mine := self._loops.mine) is not None:
            mine.trainer.end_validation()
        self._await_devices()
        self._catch_up()
        self._worker.catch_up(self.peek)
        rows = self._metrics.exchange.conclude(self._for_peers(PEERS_S / 2))
        self._store_journal(Deadline(JOURNAL_S))
        return rows

    def peek(self) -> None:
        """Show rank 0 the open window, if this rank stands between two updates. Only the worker's
        thread may call this."""
        iteration = machine.iteration if (machine := self._loops.looping) else None
        updated = iteration if iteration is not None and iteration.updated else None
        if iteration is updated or self._membership.rank == 0:
            self._metrics.meter.peek(updated)

    def hand_over(self, machine: LoopMachine) -> None:
        """Take in the last of a machine's records, as it goes on in the next run."""
        self._await_devices()
        self._catch_up()
        self._loops.machines = [each for each in self._loops.machines if each is not machine]

    def begin_journal(self) -> None:
        """Store a first frame, so that a death from now on is not hidden by the run before."""
        self._destinations.is_awaited = True
        if self._catch_up():
            self._destinations.is_stored(Deadline(LOOP_END_S))

    def close(self, timeout_s: float | None, *, exiting: bool) -> None:
        metrics = self._metrics
        # An interactive session keeps the last of its errors there, too.
        fatal = exiting and not hasattr(sys, "ps1")
        self._close_open_spans(Failure.of(getattr(sys, "last_value", None) if fatal else None))
        self._give_up_boundaries()
        self._await_devices(timeout_s)
        for machine in self._loops.machines:
            machine.recorder.clock.stop()
        if self._catch_up():
            self._worker.catch_up(metrics.meter.close)
            if self._loops.failed:
                self._notifier.on_failure(self._store_journal)
        if (address := self._membership.address) is not None and address.outlives_group:
            metrics.exchange.say_goodbye()
            if self._loops.failed:
                metrics.exchange.submit_store_call(
                    self._membership.end_launch, Deadline(0), urgent=True
                )
        metrics.exchange.close(self._for_peers(PEERS_S))
        self._loops.closing = True
        if metrics.wandb is not None:
            self._store_journal(Deadline(GLANCE_S))
            metrics.wandb.close(exiting=exiting)
        self._worker.close()
        deadline = Deadline(EXIT_S if timeout_s is None else timeout_s)
        metrics.send()
        self._destinations.close(deadline)
        if not exiting and self._membership.identity is not None:
            last_words.release()
        metrics.close(deadline)
        self._notifier.close()
        remote = "://" in (metrics.files.summary_dir or "")
        metrics.files.close(Deadline(PEERS_S if remote else max(deadline.left_s, 0.2)))

    def _store_journal(self, deadline: Deadline) -> bool:
        """Get all that has ended onto the disk, for a report that is made in this process."""
        self._worker.flush()
        return self._destinations.is_stored(deadline)

    def _give_up_boundaries(self) -> None:
        for machine in self._loops.machines:
            if (boundary := machine.boundary) is not None:
                boundary.give_up()

    def _for_peers(self, timeout_s: float) -> Deadline:
        return Deadline(GLANCE_S if self._loops.failed else timeout_s)

    def _catch_up(self) -> bool:
        """Let the meter see all that has ended. False if nothing was ever recorded."""
        for machine in self._loops.machines:
            machine.checkpoints.end_pending()
        if self._loops.is_pool_worker or not (self._loops.used or self._worker.user_spans.waiting):
            return False
        self._membership.settle_within(store.PATIENCE_S)
        self._worker.catch_up()
        return True

    def _poll_devices(self) -> int:
        """Return by how much the GPU is behind. A recorder may be asked only by its own thread,
        or after that thread has ended."""
        me, recorders = threading.current_thread(), (m.recorder for m in self._loops.machines)
        return sum(r.clock.poll() for r in recorders if r.thread is me or not r.thread.is_alive())

    def _await_devices(self, patience_s: float | None = None) -> None:
        if patience_s is None:
            patience_s = DEVICE_S if self._loops.failed or sys.exc_info()[1] else STUCK_DEVICE_S
        while behind := self._poll_devices():
            if not Deadline(patience_s).wait_for(lambda: self._poll_devices() < behind):
                return

    def _close_open_spans(self, uncaught: Failure | None) -> None:
        machines = [each for each in self._loops.machines if each.recorder.stack]
        if uncaught is not None and self._loops.used and not (machines or self._loops.failed):
            self._loops.machines[0].ending.fail_outside(uncaught)
        self._loops.failed |= uncaught is not None
        for machine in machines:
            all_ours = all(record.auto for record in machine.recorder.stack[:])
            if uncaught is None and machine is self._loops.mine and all_ours:
                self.gave_up = True
                machine.ending.end_program()
            else:
                ended = Failure(message="shutdown", interrupted=True, is_error=False)
                machine.ending.interrupt(uncaught or ended)
