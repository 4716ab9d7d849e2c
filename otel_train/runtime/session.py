"""Makes the parts of one run in one process, and connects them."""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from opentelemetry.trace import SpanContext

from otel_train.base import origin, schema, text
from otel_train.base.guard import logger
from otel_train.base.identity import Identity
from otel_train.base.profiles import Plan
from otel_train.base.settings import Settings, later_run_id, run_folder
from otel_train.diagnose.failures import progress
from otel_train.export.otlp.destinations import Destinations
from otel_train.export.otlp.encoder import Encoder
from otel_train.export.otlp.trace_ids import EarlyIds
from otel_train.export.resource import Resource
from otel_train.record.boundary import Boundary
from otel_train.record.machine import LoopMachine
from otel_train.record.recorder import Recorder
from otel_train.record.records import Loop, Record, now_ns
from otel_train.runtime.alarm import Alarms
from otel_train.runtime.flusher import EXIT_S, GLANCE_S, Flusher
from otel_train.runtime.loops import Loops
from otel_train.runtime.notifier import Notifier
from otel_train.runtime.pipeline import MetricsPipeline
from otel_train.runtime.profiling import Profiling
from otel_train.runtime.ranks import pools, store
from otel_train.runtime.ranks.membership import Membership
from otel_train.runtime.ranks.vote import Vote
from otel_train.runtime.start import Start
from otel_train.runtime.watchdog import Watchdog
from otel_train.runtime.worker import Worker
from otel_train.sensors import cuda, paths
from otel_train.sensors.autograd import AutogradThreads
from otel_train.sensors.sampler import Sampler
from otel_train.store.otlp.steps import Heartbeat

_UNSETTLED_RECORDS = 1000
_IDLE_NS = 400_000_000
MOST_MODELS = 1000
"""A program that makes more, as meta-learning does in each step, must not fill the disk."""

_ordinals = itertools.count()


class Session:
    """Owns the parts of a run, and is the link through which the loops' machines reach them."""

    def __init__(
        self,
        settings: Settings,
        on_run: Callable[[Identity, Path], None],
        takes_user_spans: Callable[[], bool],
        start: Start | None,
        model: int = 1,
        born_ns: int | None = None,
    ) -> None:
        """`on_run` is told of the run's folder, in any thread, once the ids are settled. The run
        of a later `model` has begun at `born_ns`, on the records' clock."""
        text.remember_secrets()
        self.settings, self._on_run, self._takes_user_spans = settings, on_run, takes_user_spans
        self.model, self.first_step = model, settings.first_step
        self.between_iterations: Callable[[], None] | None = None
        self._loop_ordinals, ordinal = itertools.count(), next(_ordinals)
        self._stepping = False
        self._start = start = None if start is None or start.claimed else start
        if start is not None:
            start.follow(settings)
        first = ordinal == 0 or start is not None
        self.resource = resource = Resource(settings, first_in_process=first)
        if born_ns is not None:
            resource.attributes[schema.PROCESS_START] = born_ns + resource.wall_offset_ns
        named = settings
        if model > 1 and settings.run_id is not None:
            named = replace(settings, run_id=later_run_id(settings.run_id, model))
        self.destinations = destinations = Destinations(settings)
        self.metrics = metrics = MetricsPipeline(settings, resource, self.health)
        membership = Membership(named, ordinal, metrics.exchange.join, self._on_settled, start)
        self.membership, self.loops = membership, Loops(membership)
        self.loops.queue.context_of = self._context_of
        self._vote = Vote(metrics.exchange)
        self.worker = worker = Worker(
            self.loops.queue, metrics.meter, destinations, resource, self._heartbeat, self._on_tick
        )
        metrics.write_soon = worker.wake
        self._notifier = Notifier(settings, membership, resource, metrics, start)
        outlets = worker, metrics, destinations, self._notifier
        self.flusher = Flusher(self.loops, membership, *outlets)
        self._alarms = Alarms(settings, membership, resource, *outlets)
        self._watchdog = Watchdog(settings, self.loops, membership, self._alarms, start)
        disk_thread = destinations.disk_thread
        self._profiling = Profiling(settings, self.loops, membership, metrics.exchange, disk_thread)
        self._early_plans: list[Plan] = []
        """The profiles that were asked for before the first step."""
        self.sampler: Sampler | None = None
        self._autograd = AutogradThreads()
        if settings.sample_stacks:
            self.sampler = Sampler(self._sample, time.monotonic(), thread=metrics.sensor_thread)

    def note_init(self) -> None:
        self.loops.asked_for = not pools.imports_again()

    def take_over(self, earlier: "Session") -> None:
        """Keep what `set_step`, `set_layout` and `profile` said before the settings were known."""
        self._early_plans = earlier._early_plans
        if earlier.first_step != earlier.settings.first_step:
            self.first_step = earlier.first_step
        self.resource.layout = earlier.resource.layout

    def may_end_at(
        self, boundary: Boundary, machine: LoopMachine, *, is_new: bool, failed: bool
    ) -> bool:
        """Return whether the run ends there on all ranks, if this one finds the model `is_new`."""
        others = (each for each in self.loops.machines if each is not machine)
        alone = machine.window is not None and not any(each.window for each in others)
        first = machine.iteration
        fits = first is None or first.start_ns >= boundary.start_ns
        yes = is_new and alone and fits and self.model < MOST_MODELS and boundary.claim()
        if self.membership.begin().world_size == 1:
            return yes
        self.membership.settle_within(store.PATIENCE_S)
        # A rank that has failed must not be kept waiting for the others.
        own, yes = self.membership.identity, yes and not failed
        return own is not None and self._vote.agree(own, machine.updates, yes=yes)

    def next_run(self, boundary: Boundary, machine: LoopMachine) -> "Session":
        """End this run at the boundary, and return the next, in which the machine goes on."""
        ended = boundary.take_records(self.loops.queue.records)
        self.loops.failed &= boundary.window is None
        plans = self._profiling.hand_over(machine)
        self.flusher.hand_over(machine)
        if (sink := self.metrics.wandb) is not None:
            sink.stay_with_run()
        self._notifier.program_goes_on = True
        # One wait in vain for the collector is enough: a study may have hundreds of trials.
        self.close(GLANCE_S if self.flusher.gave_up else EXIT_S, exiting=False)
        links = self._on_run, self._takes_user_spans
        new = Session(self.settings, *links, None, self.model + 1, boundary.start_ns)
        new.metrics.alerts.told = self.metrics.alerts.told
        new.flusher.gave_up = bool(self.destinations.backlog)
        new.first_step, new.resource.layout, new._early_plans = 0, self.resource.layout, plans
        if missing := self.resource.attributes.get(schema.MISSING_HOOKS):
            new.resource.attributes[schema.MISSING_HOOKS] = missing
        files, before = new.metrics.files, self.metrics.files
        files.summary_dir, files.all_ranks = before.summary_dir, before.all_ranks
        loop = new.new_loop()
        new.loops.add(machine)
        machine.begin_run(new, new.loops.queue, loop, boundary, ended)
        new.flusher.begin_journal()
        if sink is not None and new.metrics.wandb is not None:
            new.metrics.wandb.only = sink.only
        return new

    def new_machine(self) -> LoopMachine:
        recorder = Recorder(self.loops.queue, nvtx=self.settings.nvtx)
        self.loops.add(machine := LoopMachine(self, recorder, self.first_step))
        return machine

    def profile(self, plan: Plan) -> None:
        if self._stepping and (machine := self.loops.looping or self.loops.mine) is not None:
            self._profiling.order(plan, machine)
        else:
            self._early_plans.append(plan)

    def health(self) -> dict[str, float]:
        return {
            schema.METRIC_RUNNING: self.loops.looping is not None and not self.loops.closing,
            schema.METRIC_HUNG: self._alarms.hung,
            schema.METRIC_DROPPED: self.destinations.dropped,
            schema.METRIC_BACKLOG: self.destinations.backlog,
        }

    def close(self, timeout_s: float | None, *, exiting: bool) -> None:
        self._watchdog.close()
        self._profiling.close()
        if self.sampler is not None:
            self.sampler.stop()
        self.flusher.close(timeout_s, exiting=exiting)
        if self._start is not None and self.membership.identity is not None:
            self._start.end()

    # What a machine asks of us

    def new_loop(self) -> Loop:
        self.loops.looped = True
        return Loop(next(self._loop_ordinals), counted=self.loops.looping is None)

    def prepare_iterations(self, recorder: Recorder) -> int | None:
        if self.loops.dormant:
            return None
        if self._start is not None and not self._stepping:
            self._start.end()
        world_size = self.membership.begin().world_size
        if self.membership.rank == 0 and self.settings.wandb and self.metrics.wandb is None:
            sink = self.metrics.start_wandb(self.flusher.before_wandb_ends, is_later=self.model > 1)
            self.between_iterations = sink.pump
            self.between_iterations()
        if not self._stepping:
            self._stepping = True
            if (steps := self.settings.profile_at) is not None and self.model == 1:
                ranks = self.settings.profile_ranks
                self.profile(Plan(steps=len(steps), ranks=ranks, at_step=steps.start))
            while self._early_plans:
                self.profile(self._early_plans.pop(0))
            self.metrics.host_sensors.watch(recorder.thread.native_id)
            if self.sampler is not None:
                self.sampler.born_s = time.monotonic()
        timeline = recorder.clock.start(timed=self.settings.clock == "auto")
        if timeline is not None and schema.GPU_UUID not in self.resource.attributes:
            self.resource.attributes.update(cuda.describe(timeline.index))
            self.metrics.gpu_sensors.watch(self.resource.attributes[schema.GPU_UUID])
        if recorder.clock.untimed_device:
            self.resource.attributes[schema.DEVICE] = recorder.clock.untimed_device
        return world_size

    def loop_ended(self, failed: bool) -> None:
        self.loops.failed = failed
        self.flusher.after_loop()

    def _context_of(self, record: Record) -> SpanContext | None:
        """Return the parent for a user's span, without waiting for the ranks to agree on ids."""
        worker, proposed = self.worker, self.membership.proposed
        if worker.encoder is not None:
            return worker.encoder.ids.context(record)
        # We can correct the ids only of spans that go through our journal.
        if proposed is None or not self._takes_user_spans():
            return None
        worker.early_ids = worker.early_ids or EarlyIds(proposed, self.settings)
        return worker.early_ids.context(record)

    # From the background threads

    def _heartbeat(self) -> Heartbeat:
        heartbeat, start = self._state(), self._start
        if start is None or start.over:
            return heartbeat
        if heartbeat.state == progress.IDLE:
            heartbeat = heartbeat._replace(state=progress.RUNNING, beats=True)
        return heartbeat._replace(startup=start.note.dumps())

    def _state(self) -> Heartbeat:
        loops, time_ns = self.loops, now_ns() + self.resource.wall_offset_ns
        running = self._alarms.hung or any(machine.recorder.stack for machine in loops.machines)
        if running and not loops.closing:
            return Heartbeat(progress.RUNNING, time_ns, beats=True)
        # A kernel, or a worker of Ray or of a pool, is killed when it is no longer needed.
        disposable = hasattr(sys, "ps1") or origin.in_ray_worker() or pools.in_pool_worker()
        if loops.closing or loops.failed or disposable:
            return Heartbeat(progress.FAILED if loops.failed else progress.FINISHED, time_ns)
        return Heartbeat(progress.IDLE, time_ns, beats=True)

    def _has_peers(self) -> bool:
        return (identity := self.membership.identity) is not None and identity.world_size > 1

    def _sample(self, seconds: float) -> None:
        machine = self.loops.looping or next(
            (each for each in self.loops.machines if each.hooked), None
        )
        if machine is None:
            return
        recorder = machine.recorder
        before = recorder.stack[-1:], recorder.moved_ns
        stack = self._autograd.stack(recorder.thread.ident or 0)
        if (found := paths.read(stack)) is None:
            return
        innermost = stack[0].f_code, stack[0].f_lasti
        sample = machine.sample(found[0], seconds)._replace(path=found[1], instruction=innermost)
        # If training got the GIL meanwhile, the stack and the phase may not belong together.
        if before == (recorder.stack[-1:], recorder.moved_ns):
            self.metrics.meter.observations.samples.append(sample)

    def _on_settled(self, identity: Identity) -> None:
        self.resource.identify(identity)
        self.metrics.files.folder = folder = run_folder(self.settings.dir, identity.run_id)
        last_frame = self._start.claim(identity, self.settings) if self._start else None
        self._on_run(identity, folder)
        if origin.in_ray_worker() and identity.rank == 0:
            logger.warning("otel_train: the run is in %s on %s", folder, identity.host)
        self.destinations.open(identity, last_frame)
        offset_ns = self.resource.wall_offset_ns
        self.worker.encoder = Encoder(identity, self.settings, offset_ns, self.metrics.events)

    def _on_tick(self) -> None:
        for machine in self.loops.machines:
            machine.checkpoints.end_pending(patient=True)
        waiting = len(self.loops.queue.records)
        if self.loops.dormant:
            # The training thread may clear the queue.
            with contextlib.suppress(IndexError):
                for _ in range(waiting - _UNSETTLED_RECORDS):
                    self.loops.queue.records.popleft()
        elif waiting > _UNSETTLED_RECORDS or (waiting and store.process_group()):
            self.membership.begin()
        idle = not waiting and all(
            now_ns() - m.recorder.moved_ns > _IDLE_NS for m in self.loops.machines
        )
        if idle and self._has_peers() and self.settings.wandb:
            self.flusher.peek()
        self.metrics.tick()
        self._notifier.tick()
