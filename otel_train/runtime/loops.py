"""Keeps the training loops of one run, and says what the process is doing."""

import threading

from otel_train.record.machine import LoopMachine
from otel_train.record.recorder import RecordQueue
from otel_train.runtime.ranks import pools, store
from otel_train.runtime.ranks.membership import Membership


class Loops:
    """Holds a machine for each thread that has recorded something. Any thread may read it."""

    def __init__(self, membership: Membership) -> None:
        self.queue = RecordQueue()
        self.machines: list[LoopMachine] = []
        self.looped = False
        """Whether a training loop has begun."""
        self.asked_for = False
        """Whether the user has called `init` in this process."""
        self.failed = False
        """Whether the last loop, or the program, has ended badly."""
        self.closing = False
        """Whether the run is about to end."""
        self._membership = membership

    @property
    def busy(self) -> bool:
        """Whether a block of the user's is open."""
        return any(not r.auto for machine in self.machines for r in machine.recorder.stack[:])

    @property
    def used(self) -> bool:
        """Whether the run has something to write."""
        return bool(self._membership.proposed or (self.queue.records and not self.dormant))

    @property
    def is_pool_worker(self) -> bool:
        """Whether this is a pool's worker that has neither trained nor called `init`. A run of
        its own would hide its parent's."""
        wanted = self.looped or self.asked_for or self._membership.proposed
        return not wanted and pools.in_pool_worker()

    @property
    def dormant(self) -> bool:
        """Whether the run writes nothing yet, because nothing shows that this process trains.

        That holds for a pool's worker, and for a process that only `otel-train run` has made
        record. A job's ranks are never dormant, as one may get stuck before its first step.
        """
        if self.is_pool_worker:
            return True
        if self._membership.proposed or not all(each.dormant for each in self.machines):
            return False
        return (group := store.process_group()) is None or group.get_world_size() == 1

    @property
    def looping(self) -> LoopMachine | None:
        """The machine that the metrics and the watchdog follow."""
        return next((machine for machine in self.machines if machine.window), None)

    @property
    def mine(self) -> LoopMachine | None:
        """The machine of the calling thread."""
        thread = threading.current_thread()
        return next((each for each in self.machines if each.recorder.thread is thread), None)

    def add(self, machine: LoopMachine) -> None:
        """Keep `machine`, and let go of the machines whose threads have ended."""
        alive = [m for m in self.machines if m.recorder.stack or m.recorder.thread.is_alive()]
        for ended in set(self.machines) - set(alive):
            ended.recorder.clock.poll()
            ended.recorder.clock.stop()
        self.machines = [*alive, machine]
