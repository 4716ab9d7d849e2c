"""The loop's machine takes the events of one thread, from the hooks, the user and the trainers.

Loaders, modules, optimizers and graphs are known by their ids.
"""

from collections.abc import Callable, Mapping
from typing import Any

from otel_train.base import schema
from otel_train.record import garbage
from otel_train.record.boundary import Boundary, Judge
from otel_train.record.captures import Capture
from otel_train.record.clock import GpuClock
from otel_train.record.epochs import Epochs
from otel_train.record.events.backwards import BackwardEvents
from otel_train.record.events.checkpoints import CheckpointEvents
from otel_train.record.events.ending import EndingEvents
from otel_train.record.events.fetches import FetchEvents
from otel_train.record.events.forwards import ForwardEvents
from otel_train.record.events.graphs import GraphEvents
from otel_train.record.events.manual import ManualPhases
from otel_train.record.events.optimizers import OptimizerEvents
from otel_train.record.events.trainer import TrainerEvents
from otel_train.record.events.waits import WaitEvents
from otel_train.record.forwards import PausedForward
from otel_train.record.graphs import Graphs
from otel_train.record.inspections import Inspections, Probe
from otel_train.record.logs import Logs
from otel_train.record.loops import OpenLoops
from otel_train.record.recorder import Recorder, RecordQueue
from otel_train.record.records import Iteration, Loop, Record, TraceWindow, Validation, now_ns
from otel_train.record.rollouts import Rollouts
from otel_train.record.rules import MAX_HELD, LoopRules, warn_of_no_iterations
from otel_train.record.samples import Sample
from otel_train.record.startup import SessionLink, Startup
from otel_train.record.steps import StepCount
from otel_train.record.updates import Updates
from otel_train.sensors.cuda import Mark
from otel_train.sensors.places import Place
from otel_train.sensors.streams import Streams


class LoopMachine:
    """The machine is the only way to change a thread's loop. It has a part for each kind of event.

    Callers use the parts directly, as in `machine.fetches.begin(...)`. An event that returns a
    record is followed by the machine's `end`, unless its part has an end for it. The parts open the
    phases. `LoopRules` infers the iterations around them, and `OpenLoops` keeps those.
    """

    def __init__(self, session: SessionLink, recorder: Recorder, first_step: int) -> None:
        self.recorder = recorder
        self._startup = startup = Startup(session, recorder)
        self._steps = steps = StepCount(recorder, first_step)
        self._epochs = epochs = Epochs()
        self._paused = paused = PausedForward(recorder)
        self._logs = logs = Logs(recorder)
        self._updates = updates = Updates()
        self._rollouts = rollouts = Rollouts()
        self._graphs = graphs = Graphs()
        self._inspections = inspections = Inspections(session.settings.skip_first_steps)
        self._loops = loops = OpenLoops(recorder, startup, steps, epochs, paused, logs, inspections)
        self._rules = rules = LoopRules(recorder, loops, paused, startup, epochs, updates)
        self._step_at_hooks_on = 0

        self.manual = ManualPhases(recorder, loops, rules, paused, startup, steps, epochs, rollouts)
        self.trainer = TrainerEvents(
            recorder, loops, rules, paused, startup, steps, epochs, updates
        )
        self.ending = EndingEvents(recorder, loops, rules, paused, startup)
        self.fetches = FetchEvents(recorder, loops, rules, paused, updates)
        self.forwards = ForwardEvents(recorder, loops, rules, paused, steps, rollouts)
        self.backwards = BackwardEvents(recorder, loops, rules, paused, updates, graphs)
        self.optimizers = OptimizerEvents(
            recorder, loops, rules, steps, updates, graphs, self.trainer
        )
        self.checkpoints = CheckpointEvents(recorder, loops, rules)
        self.waits = WaitEvents(recorder, loops)
        self.cuda_graphs = GraphEvents(
            recorder,
            loops,
            rules,
            paused,
            startup,
            graphs,
            self.forwards,
            self.optimizers,
            self.waits,
        )

    # Questions

    @property
    def hooked(self) -> bool:
        return self._rules.hooked

    @property
    def window(self) -> TraceWindow | None:
        return self._loops.window

    @property
    def validation(self) -> Validation | None:
        return self._loops.validation

    @property
    def iteration(self) -> Iteration | None:
        return self._loops.iteration

    @property
    def next_step(self) -> int:
        return self._steps.next

    @property
    def updates(self) -> int:
        """The training iterations that have ended in this run."""
        return self._steps.updates

    @property
    def boundary(self) -> Boundary | None:
        return self._loops.boundary

    @property
    def captures(self) -> list[Capture]:
        return self._loops.captures

    @property
    def is_profiling(self) -> bool:
        """Whether a profile, on any rank, can make this step long."""
        return any(each.disturbs for each in self._loops.captures[:])

    @property
    def dormant(self) -> bool:
        return self._startup.dormant

    @property
    def paused(self) -> list[Record]:
        """The forward or rollout that has ended, and is kept back in case it goes on."""
        return [record] if (record := self._paused.record) is not None else []

    def inside(self) -> str | None:
        """Return the outermost open phase that hides what torch does inside it."""
        return self.recorder.inside

    def open_phase(self, name: str) -> Record | None:
        return self.recorder.innermost(name)

    @property
    def clock(self) -> GpuClock:
        """An inspected step sets marks of its own, and reads values from the device."""
        return self.recorder.clock

    def has_trained(self) -> bool:
        """Return whether there has been an update since `hooks_on`."""
        return self._updates.seen or self._steps.next > self._step_at_hooks_on + 1

    def streams(self) -> Streams | None:
        """Return what is known of the GPU's streams, if one is in use and runs work."""
        timeline = self.recorder.clock.timeline
        return timeline.streams if timeline is not None and self._graphs.captured is None else None

    def sample(self, place: Place, seconds: float) -> Sample:
        """Return where this loop stands, for a sample of its stack. Any thread may ask."""
        inside, paused = next(iter(self.recorder.stack[-1:]), None), self._paused.record
        mark = timeline.last if (timeline := self.recorder.clock.timeline) else None
        return Sample(now_ns(), place, seconds, inside, paused, mark)

    # A new model

    def set_judge(self, judge: Judge) -> None:
        self._loops.judge = judge

    def is_told_to_go_on(self, first: Iteration | None) -> bool:
        """Return whether the user or a trainer has given this iteration a step after 0."""
        return self._steps.was_told and (first.step if first else self._steps.next) > 0

    def begin_run(
        self,
        session: SessionLink,
        queue: RecordQueue,
        loop: Loop,
        boundary: Boundary,
        ended: list[Record],
    ) -> None:
        """Go on in a new run, with the records that have `ended` since the boundary."""
        recorder, first = self.recorder, self.iteration
        assert self.window is not None
        self._steps.begin_again(first.step if first else self._steps.next)
        self._epochs.begin_again(first)
        self._inspections.begin_run()
        self._updates.forget_turns()
        self._step_at_hooks_on, self._logs.last = 0, None
        self.checkpoints.note_load(None)
        boundary.move([*recorder.stack, *ended], self.window, loop)
        recorder.connect(queue)
        queue.records.extend(ended)
        self._startup.begin_again(session)

    # The hooks come and go

    def hooks_on(self, *, opens_loop: bool = False) -> None:
        self._rules.hooked, self._loops.opens_itself = True, opens_loop
        self._step_at_hooks_on = self._steps.next
        self._updates.forget_turns()
        self._updates.seen = self._rules.saw_forward = self._loops.has_looped = False
        self._epochs.is_told = False
        self._rollouts.forget()
        has_begun = self._startup.preparations or self.recorder.queue.records
        self._startup.dormant = opens_loop and not has_begun

    def inspect_with(self, start: Callable[[], Probe | None]) -> None:
        """Until `hooks_off`, call `start` before each step that is to be inspected."""
        if self._startup.session.settings.inspect_steps:
            self._inspections.use(start, self._steps.updates)

    def hooks_off(self) -> None:
        self._rules.hooked, loops = False, self._loops
        self._inspections.use(None, self._steps.updates)
        self._rules.settle()
        loops.close_boundary()
        self._updates.weights_moved = None
        self.recorder.end_pending_checkpoint()
        if loops.has_looped and not (loops.has_failed or loops.opens_itself or self.has_trained()):
            warn_of_no_iterations()

    def forget_if_idle(self) -> None:
        """Drop all records, if they hold nothing but the set-up of another run."""
        stack, ended = self.recorder.stack, self.recorder.queue.records
        by_hand = any(not r.auto and r.name != schema.GC for r in [*stack, *ended.copy()])
        if not (self.has_trained() or self._startup.preparations or stack[1:] or by_hand):
            for record in stack[:]:
                self.recorder.close(record, publish=False)
            self._loops.window, self._loops.has_looped = None, False
            self.recorder.pending_checkpoint.clear()
            ended.clear()

    # Events that belong to no part

    def begin(self, name: str) -> Record | None:
        """Something begins that says nothing about the iteration."""
        recorder = self.recorder
        if recorder.innermost(name) or (name is schema.OPTIMIZER_INIT and recorder.inside):
            return None
        if name is schema.OPTIMIZER_INIT:
            self._updates.has_optimizer = True
            self._loops.open_boundary()
            self._startup.wake(self.iteration)
        self._loops.ensure_loop()
        return recorder.open(Record(), name, auto=True)

    def end(self, record: Record, error: BaseException | None = None) -> None:
        if record.name is schema.DATALOADING:
            exhausted = isinstance(error, StopIteration)
            record.suppressed |= exhausted and not record.shared
            self._rules.end(record, error)
            self._rules.after_fetch(exhausted=exhausted)
        elif error is not None or record.name is schema.BACKWARD or not self._paused.take(record):
            self._rules.end(record, error)

    def end_guessed_fetch(self, record: Record, error: BaseException | None) -> None:
        record.suppressed |= isinstance(error, StopIteration) and not record.shared
        self._rules.end(record, error)

    def recompiled(self, function: Place, guard: str) -> None:
        if (iteration := self.iteration) is not None and len(iteration.recompiles) < MAX_HELD:
            iteration.recompiles += ((function, guard),)

    def watch_garbage(self, mark: Callable[[], Mark | None]) -> list[Callable[..., Any]]:
        """Return callbacks for `gc`. `mark` leads to `begin_full_collection`, in this thread."""
        return garbage.callbacks(self.recorder, mark)

    def begin_full_collection(self) -> Mark | None:
        return self.recorder.clock.mark()

    def log(self, given: Mapping[str, Any]) -> None:
        self._logs.add(given, self._loops.iteration, self._loops.validation)

    def set_step(self, step: int) -> None:
        self._steps.set(step, self._loops.iteration)
