"""One run in one process: wires the parts, and owns their start, flush and shutdown."""

import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from opentelemetry.trace import SpanContext

from otel_train import schema
from otel_train.cluster import identity as identities
from otel_train.cluster import store
from otel_train.cluster.identity import Identity
from otel_train.cluster.membership import Membership
from otel_train.cluster.resource import Resource
from otel_train.metrics.pipeline import MetricsPipeline
from otel_train.metrics.rows import Row
from otel_train.otlp.destinations import Destinations
from otel_train.otlp.encoder import MAX_EVENTS, Encoder
from otel_train.otlp.trace_ids import TraceIds
from otel_train.record.machine import LoopMachine
from otel_train.record.recorder import Recorder, Tape
from otel_train.record.records import Break, Failure, Iteration, Loop, Record, now_ns
from otel_train.runtime.background import Deadline
from otel_train.runtime.guard import contained
from otel_train.runtime.sigterm import Sigterm
from otel_train.runtime.watchdog import PeerActivity, Watchdog
from otel_train.runtime.worker import Worker
from otel_train.settings import Settings, run_folder

# The longest waits, in seconds. docs/guarantees.md states what they add up to.
LOOP_END_S = 1.5
GLANCE_S = 0.1
EXIT_S = 2.5
PEERS_S = 10.0
WORKER_S = 30.0
SIGTERM_S = 2.0
DEVICE_S = 1.0
_UNSETTLED_RECORDS = 1000
_IDLE_NS = 400_000_000

_ordinals = itertools.count()


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.first_step = settings.first_step
        self.world_size = 1
        self.between_iterations: Callable[[], None] | None = None
        self.exiting = False
        self._structures: list[LoopMachine] = []
        self._loops = itertools.count()
        self._tape = Tape()
        self._layout: TraceIds | None = None
        self._events: deque[tuple[int, Mapping[str, Any]]] = deque(maxlen=MAX_EVENTS)
        self._gave_up = self._failed = self._first_metrics_sent = False
        ordinal = next(_ordinals)
        self.resource = Resource(settings, first_in_process=ordinal == 0)
        self._membership = Membership(settings, ordinal, self._on_settled)
        self._destinations = Destinations(settings)
        self.metrics = metrics = MetricsPipeline(settings, self.resource, self._events, self.health)
        self.worker = Worker(
            self._tape,
            metrics.meter,
            self._destinations,
            self.resource,
            self._on_tick,
        )
        self._watchdog = Watchdog(
            settings.hang_timeout,
            settings.skip_first_steps,
            lambda: self._structures,
            PeerActivity(self._connect_watchdog, self._rank),
            self._report_hang,
        )
        self._sigterm = Sigterm(self._on_sigterm) if Sigterm.applies() else None

    @property
    def busy(self) -> bool:
        """Whether a block of the user's is open."""
        return any(not r.auto for s in self._structures for r in s.recorder.stack[:])

    @property
    def used(self) -> bool:
        return bool(self._tape.records or self._membership.proposed)

    def take_over(self, unused: "Session") -> None:
        """Keep what `set_step` and `set_layout` said before the settings were known."""
        if unused.first_step != unused.settings.first_step:
            self.first_step = unused.first_step
        self.resource.take_layout(unused.resource)

    def new_structure(self) -> LoopMachine:
        recorder = Recorder(self._tape, self._context_of, nvtx=self.settings.nvtx)
        structure = LoopMachine(self, recorder, self.first_step)
        alive = [s for s in self._structures if s.recorder.stack or s.recorder.thread.is_alive()]
        self._structures = [*alive, structure]
        return structure

    # What a structure asks of us

    def new_loop(self) -> Loop:
        return Loop(next(self._loops), counted=not any(s.window for s in self._structures))

    def prepare_iterations(self, recorder: Recorder) -> None:
        self._settle()
        if self._rank() == 0 and self.settings.wandb and self.metrics.mirror is None:
            self.between_iterations = self.metrics.start_mirror(self._before_wandb_finish).pump
            self.between_iterations()
        timeline = recorder.use_device(timed=self.settings.clock == "auto")
        if timeline is not None and schema.GPU_UUID not in self.resource.attributes:
            self.resource.update(timeline.describe())
            self.metrics.sensors.watch(self.resource.attributes[schema.GPU_UUID])

    def loop_ended(self, failed: bool) -> None:
        """A forked child may leave through os._exit next, so this is the time to flush."""
        self._failed = failed
        with contained("the end of the loop"):
            # One wait in vain is enough: a loop that runs once an epoch must not pay it each time.
            self._gave_up = not self.flush(GLANCE_S if self._gave_up else LOOP_END_S)

    # Flushing

    def flush(self, timeout_s: float) -> bool:
        """Our worker gets the time that it needs; `timeout_s` is for peers, disk and network."""
        if not self._catch_up():
            return True
        deadline = Deadline(timeout_s)
        merged = self.metrics.exchange.flush(Deadline(GLANCE_S if self._failed else timeout_s / 2))
        if self.metrics.mirror is not None and self._mine() is not None:
            self.metrics.mirror.flush()
        framed = self.worker.flush(Deadline(WORKER_S))
        if self.metrics.sender is not None:
            self.metrics.sender.wake()
        delivered = self._destinations.flush(deadline)
        return all([framed, merged, delivered, self.metrics.files.flush(deadline)])

    def before_group_ends(self, structure: LoopMachine) -> None:
        """Rank 0's store ends with its process group, so the last window must get there first."""
        address = store.find()
        if address is None or address.outlives_group:
            return
        self._settle()
        structure.end_validation()
        structure.cut_iteration()
        self._tape.put(Break())
        self._catch_up()
        self._membership.address = None
        self.metrics.exchange.leave(Deadline(GLANCE_S if sys.exc_info()[1] else PEERS_S))

    def close(self, timeout_s: float | None) -> None:
        self._watchdog.close()
        self._close_open_spans()
        if self._catch_up():
            self.worker.catch_up(Deadline(WORKER_S), self.metrics.meter.close)
        if (address := self._membership.address) is not None and address.outlives_group:
            self.metrics.exchange.say_goodbye()
        self.metrics.exchange.close(Deadline(GLANCE_S if self._failed else PEERS_S))
        if self.metrics.mirror is not None:
            self.metrics.mirror.close(exiting=self.exiting)
        self.worker.flush(Deadline(WORKER_S))
        self.worker.close()
        deadline = Deadline(EXIT_S if timeout_s is None else timeout_s)
        if self.metrics.sender is not None:
            self.metrics.sender.wake()
        self._destinations.close(deadline)
        self.metrics.close(deadline)
        remote = "://" in (self.settings.summary_dir or "")
        self.metrics.files.close(Deadline(PEERS_S if remote else max(deadline.left_s, 0.2)))
        if self._sigterm is not None:
            self._sigterm.close()

    def abandon(self) -> None:
        """In a forked child: record nothing more for the parent's run."""
        for structure in self._structures:
            structure.forked()

    def _mine(self) -> LoopMachine | None:
        thread = threading.current_thread()
        return next((s for s in self._structures if s.recorder.thread is thread), None)

    def _catch_up(self) -> bool:
        """Let the meter see all that has ended. False if nothing was ever recorded."""
        if not self.used and not self.worker.user_spans.waiting:
            return False
        self._settle_within(store.PATIENCE_S)
        if (mine := self._mine()) is not None:
            Deadline(DEVICE_S).wait_for(mine.recorder.poll_device)
        self.worker.catch_up(Deadline(WORKER_S))
        return True

    def _close_open_spans(self) -> None:
        uncaught = getattr(sys, "last_value", None) if self.exiting else None
        failure = Failure.of(uncaught)
        self._failed |= failure is not None
        for structure in self._structures:
            stack = structure.recorder.stack[:]
            if not stack:
                continue
            if failure is None and structure is self._mine() and all(r.auto for r in stack):
                self._gave_up = True
                structure.end_program()
            else:
                ended = Failure(message="shutdown", interrupted=True, is_error=False)
                structure.interrupt(failure or ended)

    def _on_sigterm(self) -> None:
        for structure in self._structures:
            structure.interrupt(Failure(message="SIGTERM", interrupted=True))
        deadline = Deadline(SIGTERM_S)
        if self.used:
            self._settle_within(SIGTERM_S / 4)
            self.worker.flush(deadline)
            self.metrics.exchange.flush(Deadline(GLANCE_S))
            self._destinations.flush(deadline)
            self.metrics.files.flush(deadline)

    def _before_wandb_finish(self) -> list[Row]:
        mine = self._mine()
        if mine is not None:
            mine.end_validation()
        self._catch_up()
        self.worker.catch_up(Deadline(WORKER_S), self._peek)
        return self.metrics.exchange.conclude(Deadline(GLANCE_S if self._failed else PEERS_S / 2))

    # Identity

    def _settle(self) -> None:
        if self._membership.begin() and (proposed := self._membership.proposed) is not None:
            self.world_size = proposed.world_size
            self.metrics.exchange.join(self._membership.agree)

    def _settle_within(self, timeout_s: float) -> None:
        """Have the ids by then, if need be without the other ranks."""
        self._settle()
        if not Deadline(timeout_s).wait_for(lambda: self._membership.identity):
            self._membership.settle_alone()

    def _on_settled(self, identity: Identity) -> None:
        self.resource.identify(identity)
        self.metrics.files.open(run_folder(self.settings.dir, identity.run_id))
        self._destinations.open(identity)
        self._layout = TraceIds(identity, self.settings)
        self.worker.encoder = self._encoder(identity, self._layout)

    def _encoder(self, identity: Identity, layout: TraceIds) -> Encoder:
        whole = self.settings.detail == "phases"
        return Encoder(
            layout, identity.rank, self.resource.wall_offset_ns, self._events, whole=whole
        )

    def _context_of(self, record: Record) -> SpanContext | None:
        if self._layout is None and self._membership.proposed is not None:
            # Only in the first iteration, and only for code that starts spans of its own.
            Deadline(0.5).wait_for(lambda: self._layout)
        return self._layout.context(record) if self._layout else None

    def _rank(self) -> int:
        return (self._membership.proposed or identities.propose(self.settings)).rank

    # From the background threads

    def _on_tick(self) -> None:
        waiting = len(self._tape.records)
        if waiting and (waiting > _UNSETTLED_RECORDS or store.process_group()):
            self._settle()
        idle = not waiting and all(
            now_ns() - s.recorder.moved_ns > _IDLE_NS for s in self._structures
        )
        if idle and self.world_size > 1 and self.settings.wandb and self.worker.encoder:
            self._peek()
        self.metrics.exchange.wake()
        sender = self.metrics.sender
        if sender and not self._first_metrics_sent and self.metrics.totals.iteration_s:
            # Prometheus needs two points for a rate, also in a run of a few seconds.
            self._first_metrics_sent = True
            sender.wake()

    def _peek(self) -> None:
        """Show rank 0 the open window, if this rank stands between two updates."""
        structure = next((s for s in self._structures if s.window), None)
        iteration: Iteration | None = structure.iteration if structure else None
        updated = iteration is not None and iteration.stepped and iteration.stepped.end_ns
        if updated or iteration is None or self._rank() == 0:
            self.metrics.meter.peek(iteration if updated else None)

    def health(self) -> dict[str, float]:
        return {
            schema.METRIC_RUNNING: any(s.window for s in self._structures),
            schema.METRIC_HUNG: self._watchdog.hung,
            schema.METRIC_DROPPED: self._destinations.dropped,
            schema.METRIC_BACKLOG: self._destinations.backlog,
        }

    def _connect_watchdog(self) -> tuple[Any, str] | None:
        address, identity = self._membership.address, self._membership.identity
        if address is None or identity is None or identity.world_size == 1:
            return None
        return address.connect(), f"{identity.launch_id}/excuses"

    def _report_hang(self, hang: Record) -> None:
        if self._membership.proposed is None and store.find() is None:
            self._report_before_settling(hang)
            return
        self._tape.put(hang)
        self._settle()
        Deadline(store.PATIENCE_S).wait_for(lambda: self._membership.identity)
        self.worker.flush(Deadline(WORKER_S))
        if self.metrics.sender is not None:
            self.metrics.sender.wake()

    def _report_before_settling(self, hang: Record) -> None:
        """The ranks may yet meet and agree on ids, so this span gets a journal of its own."""
        identity = identities.from_scheduler(identities.propose(self.settings), self.settings, -1)
        resource, destinations = (
            Resource(self.settings, first_in_process=True),
            Destinations(self.settings),
        )
        resource.identify(identity)
        destinations.open(identity)
        encoder = self._encoder(identity, TraceIds(identity, self.settings))
        encoder.add(hang)
        destinations.put(encoder, None, resource.current(), 0)
        destinations.close(Deadline(EXIT_S))
