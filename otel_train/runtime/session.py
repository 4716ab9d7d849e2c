"""One run in one process: makes the parts, and connects them."""

import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Callable

from opentelemetry.trace import SpanContext

from otel_train.base import origin, schema, text
from otel_train.base.guard import logger
from otel_train.base.identity import Identity
from otel_train.base.settings import Settings, run_folder
from otel_train.diagnose.failures import progress
from otel_train.export.otlp.destinations import Destinations
from otel_train.export.otlp.encoder import Encoder
from otel_train.export.otlp.trace_ids import EarlyIds
from otel_train.export.resource import Resource
from otel_train.record.machine import LoopMachine
from otel_train.record.recorder import Recorder, RecordQueue
from otel_train.record.records import Loop, Record, now_ns
from otel_train.runtime import current
from otel_train.runtime.flusher import Flusher
from otel_train.runtime.pipeline import MetricsPipeline
from otel_train.runtime.ranks import pools, store
from otel_train.runtime.ranks.membership import Membership
from otel_train.runtime.watchdog import Watchdog
from otel_train.runtime.worker import Worker
from otel_train.sensors import cuda
from otel_train.sensors.places import place_of
from otel_train.sensors.sampler import Sampler
from otel_train.store.otlp.steps import Heartbeat

_UNSETTLED_RECORDS = 1000
_IDLE_NS = 400_000_000

_ordinals = itertools.count()


class Session:
    def __init__(self, settings: Settings) -> None:
        text.remember_secrets()
        self.settings = settings
        self.first_step = settings.first_step
        self.between_iterations: Callable[[], None] | None = None
        self.machines: list[LoopMachine] = []
        self.failed = self.closing = False
        """Whether its last loop, or the program, ended badly; whether it is about to end."""
        self.looped = False
        """Whether a training loop has begun."""
        self._asked_for = False
        self.queue = RecordQueue()
        self._loops, ordinal = itertools.count(), next(_ordinals)
        self.resource = resource = Resource(settings, first_in_process=ordinal == 0)
        self.destinations = Destinations(settings)
        self.metrics = metrics = MetricsPipeline(settings, resource, self.health)
        self.membership = Membership(settings, ordinal, metrics.exchange.join, self._on_settled)
        self.worker = Worker(
            self.queue, metrics.meter, self.destinations, resource, self._life, self._on_tick
        )
        self.watchdog = Watchdog(self)
        self.flusher = Flusher(self)
        self.sampler = Sampler(self._sample, time.monotonic()) if settings.sample_stacks else None
        self._stepping = False

    @property
    def busy(self) -> bool:
        """Whether a block of the user's is open."""
        return any(not r.auto for machine in self.machines for r in machine.recorder.stack[:])

    @property
    def used(self) -> bool:
        return bool(self.membership.proposed or (self.queue.records and not self.dormant))

    @property
    def is_pool_worker(self) -> bool:
        """A pool's worker that has neither trained nor called `init`. A run of its own would hide
        its parent's."""
        wanted = self.looped or self._asked_for or self.membership.proposed
        return not wanted and pools.in_helper()

    @property
    def dormant(self) -> bool:
        """It writes nothing, as nothing shows that this process trains: it is a helper, or only
        `otel-train run` has started it. A job's ranks cannot wait, as one may get stuck before."""
        if self.is_pool_worker:
            return True
        if self.membership.proposed or not all(each.dormant for each in self.machines):
            return False
        return (group := store.process_group()) is None or group.get_world_size() == 1

    @property
    def looping(self) -> LoopMachine | None:
        """The machine that the metrics and the watchdog follow."""
        return next((machine for machine in self.machines if machine.window), None)

    @property
    def mine(self) -> LoopMachine | None:
        thread = threading.current_thread()
        return next((each for each in self.machines if each.recorder.thread is thread), None)

    def note_init(self) -> None:
        self._asked_for = not pools.imports_again()

    def take_over(self, earlier: "Session") -> None:
        """Keep what `set_step` and `set_layout` said before the settings were known."""
        if earlier.first_step != earlier.settings.first_step:
            self.first_step = earlier.first_step
        self.resource.layout = earlier.resource.layout

    def new_machine(self) -> LoopMachine:
        recorder = Recorder(self.queue, self._context_of, nvtx=self.settings.nvtx)
        alive = [m for m in self.machines if m.recorder.stack or m.recorder.thread.is_alive()]
        for ended in set(self.machines) - set(alive):
            ended.recorder.poll_device()
            ended.recorder.release_device()
        self.machines = [*alive, LoopMachine(self, recorder, self.first_step)]
        return self.machines[-1]

    def health(self) -> dict[str, float]:
        return {
            schema.METRIC_RUNNING: self.looping is not None and not self.closing,
            schema.METRIC_HUNG: self.watchdog.hung,
            schema.METRIC_DROPPED: self.destinations.dropped,
            schema.METRIC_BACKLOG: self.destinations.backlog,
        }

    def peek(self) -> None:
        """Show rank 0 the open window, if this rank stands between two updates."""
        iteration = machine.iteration if (machine := self.looping) else None
        updated = iteration if iteration is not None and iteration.updated else None
        if iteration is updated or self.membership.rank == 0:
            self.metrics.meter.peek(updated)

    # What a machine asks of us

    def new_loop(self) -> Loop:
        self.looped = True
        return Loop(next(self._loops), counted=self.looping is None)

    def prepare_iterations(self, recorder: Recorder) -> int | None:
        if self.dormant:
            return None
        world_size = self.membership.begin().world_size
        if self.membership.rank == 0 and self.settings.wandb and self.metrics.wandb is None:
            self.between_iterations = self.metrics.start_wandb(self.flusher.before_wandb_ends).pump
            self.between_iterations()
        if not self._stepping:
            self._stepping = True
            self.metrics.host_sensors.watch(recorder.thread.native_id)
            if self.sampler is not None:
                self.sampler.born_s = time.monotonic()
        timeline = recorder.use_device(timed=self.settings.clock == "auto")
        if timeline is not None and schema.GPU_UUID not in self.resource.attributes:
            self.resource.attributes.update(cuda.describe(timeline.index))
            self.metrics.sensors.watch(self.resource.attributes[schema.GPU_UUID])
        return world_size

    def loop_ended(self, failed: bool) -> None:
        self.failed = failed
        self.flusher.after_loop()

    def _context_of(self, record: Record) -> SpanContext | None:
        """Training never waits for the ranks to agree on their ids."""
        worker, proposed = self.worker, self.membership.proposed
        if worker.encoder is not None:
            return worker.encoder.ids.context(record)
        # We can correct the ids only of spans that go through our journal.
        if proposed is None or not current.takes_user_spans:
            return None
        worker.early_ids = worker.early_ids or EarlyIds(proposed, self.settings)
        return worker.early_ids.context(record)

    # From the background threads

    def _life(self) -> Heartbeat:
        time_ns, peers = now_ns() + self.resource.wall_offset_ns, self._has_peers()
        if self.closing:
            return Heartbeat(progress.FAILED if self.failed else progress.FINISHED, time_ns)
        if self.watchdog.hung or any(machine.recorder.stack for machine in self.machines):
            return Heartbeat(progress.RUNNING, time_ns, beats=True)
        if origin.in_ray_worker():
            # It will be killed without a warning, which is then no failure.
            return Heartbeat(progress.FAILED if self.failed else progress.FINISHED, time_ns)
        # A notebook's kernel may now sit there for weeks.
        return Heartbeat(progress.FAILED if self.failed else progress.IDLE, time_ns, beats=peers)

    def _has_peers(self) -> bool:
        return (identity := self.membership.identity) is not None and identity.world_size > 1

    def _sample(self, seconds: float) -> None:
        machine = self.looping or next((each for each in self.machines if each.hooked), None)
        if machine is None:
            return
        recorder = machine.recorder
        before = recorder.stack[-1:], recorder.moved_ns
        place = place_of(sys._current_frames().get(recorder.thread.ident or 0))
        sample = place and machine.sample(place, seconds)
        # If training got the GIL meanwhile, the stack and the phase may not belong together.
        if sample and before == (recorder.stack[-1:], recorder.moved_ns):
            self.metrics.meter.observations.samples.append(sample)

    def _on_settled(self, identity: Identity) -> None:
        self.resource.identify(identity)
        self.metrics.files.folder = folder = run_folder(self.settings.dir, identity.run_id)
        current.last_folder = folder
        if current.on_run is not None:
            current.on_run(identity, folder)
        if origin.in_ray_worker() and identity.rank == 0:
            logger.warning("otel_train: the run is in %s on %s", folder, identity.host)
        self.destinations.open(identity)
        offset_ns = self.resource.wall_offset_ns
        self.worker.encoder = Encoder(identity, self.settings, offset_ns, self.metrics.events)

    def _on_tick(self) -> None:
        for machine in self.machines:
            machine.end_checkpoint(patient=True)
        waiting = len(self.queue.records)
        if self.dormant:
            # The training thread may clear the tape.
            with contextlib.suppress(IndexError):
                for _ in range(waiting - _UNSETTLED_RECORDS):
                    self.queue.records.popleft()
        elif waiting > _UNSETTLED_RECORDS or (waiting and store.process_group()):
            self.membership.begin()
        idle = not waiting and all(now_ns() - m.recorder.moved_ns > _IDLE_NS for m in self.machines)
        if idle and self._has_peers() and self.settings.wandb:
            self.peek()
        self.metrics.tick()
