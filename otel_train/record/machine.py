"""The loop's machine takes the events of one thread, from the hooks, the user and the trainers.

Loaders, modules, optimizers and graphs are known by their ids.
"""

from collections.abc import Callable, Mapping
from typing import Any

from otel_train.base import schema
from otel_train.base.guard import warn_once
from otel_train.base.phases import WAIT_PHASES, WORK_PHASES
from otel_train.record import checkpoints, garbage
from otel_train.record.boundary import Boundary, Judge
from otel_train.record.captures import Capture
from otel_train.record.clock import GpuClock
from otel_train.record.epochs import Epochs
from otel_train.record.forwards import PausedForward
from otel_train.record.graphs import GraphContent, Graphs
from otel_train.record.inspections import Inspections, Probe
from otel_train.record.logs import Logs
from otel_train.record.loops import OpenLoops
from otel_train.record.manual import ManualPhases
from otel_train.record.recorder import Attributes, Recorder, RecordQueue
from otel_train.record.records import (
    Failure,
    Iteration,
    LoaderPass,
    Loop,
    Record,
    TraceWindow,
    Validation,
    now_ns,
)
from otel_train.record.rollouts import Rollouts, looks_like_rollout
from otel_train.record.rules import MAX_BACKWARDS, MAX_HELD, LoopRules, warn_of_no_iterations
from otel_train.record.samples import Sample
from otel_train.record.startup import SessionLink, Startup
from otel_train.record.steps import StepCount
from otel_train.record.updates import Updates
from otel_train.record.writes import Write
from otel_train.sensors.cuda import Mark
from otel_train.sensors.places import Place
from otel_train.sensors.streams import Streams

MAX_WAITS = 1000
"""A phase times this many waits at most, as each costs two CUDA events."""

_SHORTEST_WAIT_NS = 200_000
_CONTAIN_THEIR_WAITS = frozenset({*checkpoints.NAMES, *WAIT_PHASES, schema.COMPILE})


class LoopMachine:
    """The machine is the only way to change a thread's loop. Its methods are events and questions.

    A `begin_` event that returns a record is followed by `end`. The machine opens the phases.
    `LoopRules` infers the iterations around them, and `OpenLoops` keeps those.
    """

    def __init__(self, session: SessionLink, recorder: Recorder, first_step: int) -> None:
        self.recorder = recorder
        self.hooked = False
        """Hooks report to it, so it looks for the iterations that nobody places."""
        self.busy_ns = 0
        """The last sign of progress inside a phase: a call of the model in a rollout, or a fetch
        inside another, as when a resumed run skips batches."""
        self.loaded_from: str | None = None
        """The path of the last checkpoint that was loaded, which is empty if it had none."""
        self._startup = startup = Startup(session, recorder)
        self._steps = steps = StepCount(recorder, first_step)
        self._epochs = epochs = Epochs()
        self._paused = paused = PausedForward(recorder)
        self._logs = logs = Logs(recorder)
        self._updates, self._rollouts, self._graphs = Updates(), Rollouts(), Graphs()
        self._inspections = inspections = Inspections(session.settings.skip_first_steps)
        self._loops = loops = OpenLoops(recorder, startup, steps, epochs, paused, logs, inspections)
        self._rules = rules = LoopRules(recorder, loops, paused, startup, epochs, self._updates)
        self._manual = ManualPhases(recorder, loops, rules, paused, steps, epochs, self._rollouts)
        self._opens_loop = False
        """No call marks the training loop, so it starts with the first span."""
        self._step_at_hooks_on = 0
        self._held_fetch: Record | None = None

    # Questions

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

    def has_seen_optimizer_update(self) -> bool:
        """Return whether the loop is past the questions `lacks_optimizer` and `lacks_loader`."""
        return self._updates.seen and self._updates.has_optimizer

    def lacks_optimizer(self) -> bool:
        """Return whether only the weights can tell where this iteration ends."""
        iteration = self._loops.iteration
        return not self._updates.has_optimizer and iteration is not None and iteration.found

    def lacks_loader(self) -> bool:
        """Return whether the loop has just had its first backward pass, and fetched no batch."""
        if self._updates.seen or (iteration := self._loops.iteration) is None:
            return False
        return iteration.found and iteration.backwards == 1 and not iteration.fetched

    def may_be_resumed(self, optimizer: int | None = None) -> bool:
        """Return whether a state that is loaded now, or this optimizer's, would tell the step."""
        if self._steps.updates or self._steps.is_given:
            return False
        if optimizer is None:
            return self.iteration is None or not self.iteration.backwards
        return optimizer not in self._steps.loaded

    def awaits_batch(self) -> bool:
        """Return whether no loader feeds the training, and the next update has not begun."""
        self._updates.check_weights(iteration := self._loops.iteration)
        idle = iteration is None or iteration.updated or not (iteration.worked or iteration.fetched)
        return idle and not self._rules.has_loader

    # A new model

    def set_judge(self, judge: Judge) -> None:
        self._loops.judge = judge

    def note_load(self, path: str | None) -> None:
        """A checkpoint is loaded. With None, the last one has been used up."""
        self.loaded_from = path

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
        self._step_at_hooks_on, self._logs.last, self.loaded_from = 0, None, None
        boundary.move([*recorder.stack, *ended], self.window, loop)
        recorder.connect(queue)
        queue.records.extend(ended)
        self._startup.begin_again(session)

    # The hooks come and go

    def hooks_on(self, *, opens_loop: bool = False) -> None:
        self.hooked, self._opens_loop, self._step_at_hooks_on = True, opens_loop, self._steps.next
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
        self.hooked, loops = False, self._loops
        self._inspections.use(None, self._steps.updates)
        self._rules.settle()
        loops.close_boundary()
        self._updates.weights_moved = None
        self.recorder.end_pending_checkpoint()
        if loops.has_looped and not (loops.has_failed or self._opens_loop or self.has_trained()):
            warn_of_no_iterations()

    # Fetches

    def begin_fetch(self, loader: int, first: bool, grad: bool) -> Record | None:
        """A loader is asked for a batch, which may be the `first` of a pass over it."""
        recorder = self.recorder
        if recorder.clock.times_spans and not recorder.clock.is_sharing:
            return recorder.clock.with_shared_event(self.begin_fetch, loader, first, grad)
        if (inside := recorder.inside) is None:
            self._rules.before_fetch(loader, grad, first)
        elif inside is schema.DATALOADING:
            self.busy_ns = now_ns()
        else:
            return None
        if (iteration := self._loops.iteration) is not None:
            iteration.loader = iteration.loader or loader
            if first and iteration.loader == loader:
                iteration.new_pass = True
        return recorder.open(Record(), schema.DATALOADING, None, True) if inside is None else None

    def end_fetch(self, record: Record, batch: Any) -> None:
        """The loader has returned this batch."""
        self._rules.end(record)
        if (iteration := self._loops.iteration) is not None:
            iteration.fetched = iteration.unused_batch = True
            iteration.count_batch(batch, self.recorder.clock.read)

    def begin_guessed_fetch(self) -> Record | None:
        """A function or a queue seems to bring a batch.

        That starts the next iteration sooner than its forward would, but has no say in what is an
        iteration, or validation.
        """
        if self.recorder.inside is not None:
            return None
        self._updates.check_weights(self._loops.iteration)
        self._paused.end_rollout()
        self._paused.end()
        iteration = self._loops.iteration or self._loops.open_iteration(found=True)
        if iteration.found and iteration.updated:
            self._rules.start_next(iteration)
        return self.recorder.open(Record(), schema.DATALOADING, auto=True)

    def end_guessed_fetch(self, record: Record, error: BaseException | None) -> None:
        record.suppressed |= isinstance(error, StopIteration) and not record.shared
        self._rules.end(record, error)

    def fetched(self, batch: Any, *, first: bool) -> None:
        """A guessed fetch has returned this batch, and knows only now if it was the `first`."""
        if (iteration := self._loops.iteration) is not None:
            iteration.new_pass |= first
            iteration.count_batch(batch, self.recorder.clock.read)

    def loader_made(self) -> None:
        """A loader is made. If that follows a rollout, it hands out what was collected."""
        iteration = self._loops.iteration
        if iteration is None or not iteration.rollout or self.recorder.inside is not None:
            return
        last = iteration.validation and iteration.validation.last
        if not (last and last.loader == iteration.loader and not iteration.new_pass):
            iteration.rollout = "for learning"

    # Forwards and rollouts

    def begin_forward(
        self,
        module: int,
        *,
        learns: bool = False,
        evaluates: bool = False,
        trained: bool = False,
        weightless: bool = False,
        builds_graph: bool = False,
        without_grad: bool = False,
    ) -> Record | None:
        """The outermost module, or a compiled function, is called. Such calls in a row are one.

        It `learns` if it builds a graph for training, and `evaluates` if it is in eval mode
        instead. It is `trained` if it has ever learned in train mode. A metric or a loss is
        `weightless`, if another module has weights. A module that has trainable weights either
        `builds_graph`, or runs `without_grad`.
        """
        inside, paused = self.recorder.inside, self._paused
        if inside is None and not (weightless and self._is_between_batches()):
            self._rules.before_forward(module, evaluates, trained)
        elif inside is not schema.FORWARD:
            return None
        if learns:
            self._rules.decide_training()
        iteration = self._loops.iteration
        if inside is not None or iteration is None or iteration.forward_by_hand:
            return None
        calls = paused.count_call(module, builds_graph or learns, without_grad)
        if learns:
            iteration.rollout = None
            iteration.learning_calls += 1
        many = calls and looks_like_rollout(calls, paused.record, on_a_batch=iteration.fetched)
        if many and (trained or not self._steps.updates) and self._samples_to_learn():
            return self._open_rollout(iteration)
        return self._open_forward(iteration)

    def end_call(self, record: Record) -> None:
        """The module's call has returned. Another call may continue its record."""
        if not self._paused.take(record):
            self._rules.end(record)

    def progress(self) -> None:
        self.busy_ns = now_ns()

    def begin_generation(self, module: int) -> Record | None:
        """A language model is asked to write."""
        if self.recorder.inside is not None:
            return None
        self._rules.before_forward(module, evaluates=True, trained=True)
        if (iteration := self._loops.iteration) is None or iteration.forward_by_hand:
            return None
        if self._samples_to_learn(maybe_shown=not iteration.fetched):
            return self._open_rollout(iteration)
        return self._open_forward(iteration)

    def begin_environment_step(self) -> Record | None:
        if self.recorder.inside or self._rollouts.by_hand or self._loops.validates_by_hand:
            return None
        self._rules.before_rollout()
        return self.iteration and self._open_rollout(self.iteration, with_graph=True)

    def end_microbatch(self) -> None:
        """A pipeline's chunk ends, so the next call of a module is a new forward."""
        self._paused.end()

    def _is_between_batches(self) -> bool:
        """Return whether a backward pass has used up the last batch, and no other has begun."""
        iteration = self._loops.iteration
        if iteration is None or self._paused.record is not None:
            return False
        return iteration.backwards > 0 and not iteration.unused_batch

    def _samples_to_learn(self, *, maybe_shown: bool = False) -> bool:
        is_rollout = self._rollouts.is_rollout(self._steps.updates, maybe_shown=maybe_shown)
        return is_rollout and not self._loops.validates_by_hand

    def _open_forward(self, iteration: Iteration) -> Record:
        if self._paused.record is not None and (resumed := self._paused.resume()) is not None:
            return resumed
        iteration.unused_batch = False
        return self.recorder.open(Record(), schema.FORWARD, None, True)

    def _open_rollout(self, iteration: Iteration, *, with_graph: bool = False) -> Record:
        iteration.rollout, iteration.unused_batch = iteration.rollout or "unsure", False
        record = self._paused.resume_as_rollout(with_graph=with_graph)
        record = record or self.recorder.open(Record(), schema.ROLLOUT, auto=True)
        self._rollouts.note(record, self._steps.updates)
        return record

    # Backward passes

    def begin_backward(self, loss: Any = None) -> Record | None:
        """A backward pass begins, at `loss` if that is given: a plain tensor with one number."""
        recorder, stack = self.recorder, self.recorder.stack
        if self._graphs.captured is not None:
            self._graphs.captured.trains = True
        if (
            recorder.inside is schema.FORWARD
            and stack[-1].name is schema.FORWARD
            and stack[-1].auto
        ):
            # The module is a whole training step, as a LightningModule under DDP can be.
            self._rules.end(stack[-1])
        if recorder.inside is not None:
            return None
        iteration = self._rules.before_backward()
        iteration.backwards += 1
        record = self._updates.backward = recorder.open(Record(), schema.BACKWARD, None, True)
        if loss is not None and len(iteration.roots) < MAX_BACKWARDS:
            loss = loss.detach().reshape(()) if loss.ndim else loss
            iteration.roots += (
                loss.tolist() if loss.is_cpu else recorder.clock.read(loss, iteration),
            )
        return record

    def begin_gradient(self) -> Record | None:
        """A gradient is computed for the program's own use, as for a penalty or an attack. That is
        a backward pass, but no sign of training."""
        if self.recorder.inside is not None or self._loops.iteration is None:
            return None
        self._paused.end()
        return self.recorder.open(Record(), schema.BACKWARD, auto=True)

    def end_backward(self, backward: Record, wait: Record, error: BaseException | None) -> None:
        """A backward pass ends, together with its wait for the gradients."""
        if not self.recorder.clock.is_sharing:
            self.recorder.clock.with_shared_event(self.end_backward, backward, wait, error)
        else:
            self._rules.end(wait, error)
            self._rules.end(backward, error)

    def end_inner_wait(self, wait: Record) -> None:
        """An inner backward pass ends, in which DDP may have waited for the gradients."""
        # On a GPU, only the device's times will show whether it has.
        wait.suppressed = wait.start_mark is None and now_ns() - wait.start_ns < _SHORTEST_WAIT_NS
        self._rules.end(wait)

    def watch_weights(self, moved: Callable[[], bool]) -> None:
        """A backward pass has ended. From now on, `moved` says if an update has followed."""
        self._updates.weights_moved = moved

    # Optimizers

    def resumed(self, optimizer: int, counters: list[Any], *, loaded: bool = False) -> None:
        """An optimizer's state has these counts of its updates, as numbers or tensors."""
        self._steps.was_loaded |= loaded and not counters
        self._steps.load(optimizer, counters)

    def begin_step(self, optimizer: int) -> None:
        """An optimizer steps, until `end_step`. torch does not report the end if it raises."""
        updates = self._updates
        if updates.step is not None and not updates.step.end_ns:
            updates.inner_steps += 1
        else:
            updates.step, updates.inner_steps = self.begin_own_step(optimizer), 0

    def end_step(self) -> None:
        if self._updates.inner_steps:
            self._updates.inner_steps -= 1
        elif self._updates.step is not None:
            self._rules.end(self._updates.step)

    def begin_own_step(self, optimizer: int) -> Record | None:
        """An optimizer that is not torch's steps, until `end`."""
        if (record := self._open_step(optimizer)) is not None:
            return record
        outer = self.recorder.innermost(schema.OPTIMIZER_STEP)
        if outer is not None and outer.auto and outer.attributes:
            outer.attributes.pop(schema.SKIPPED, None)
        return None

    def begin_scaled_step(self, optimizer: int, *, scales: bool = True) -> Record | None:
        """A scaler steps. That ends the iteration even if it skips, so no `begin_step` follows."""
        if (iteration := self._loops.iteration) is not None:
            iteration.scaled = scales
        return self._open_step(optimizer, {schema.SKIPPED: True})

    def may_skip_step(self, overflowed: Any) -> None:
        """A fused optimizer skips the open step, on the device, if this tensor is not 0."""
        if (step := self.recorder.innermost(schema.OPTIMIZER_STEP)) is not None:
            step.set(schema.SKIPPED, self.recorder.clock.read(overflowed, step))

    def end_compiled_step(self, function: int, forward: Record | None) -> None:
        """A compiled function has returned, and has stepped an optimizer."""
        if forward is not None and forward in self.recorder.stack:
            # Only the first call shows what a function does, so its span was opened as a forward.
            forward.name = schema.OPTIMIZER_STEP
            if self.iteration is not None:
                self.iteration.stepped = forward
            self._rules.end(forward)
            self.end_update()
        elif (step := self._open_step(function)) is not None:
            # The function is a whole update, and its step is what came after the backward pass.
            backward = self._updates.backward
            if backward and step.parent and backward.end_ns >= step.parent.start_ns:
                step.start_ns, step.start_mark = backward.end_ns, backward.end_mark
            self._rules.end(step)

    def _open_step(self, optimizer: int, attributes: Attributes = None) -> Record | None:
        recorder, iteration = self.recorder, self._loops.iteration
        self._updates.seen = True
        if self._graphs.captured or self._graphs.replayed:
            self._graphs.note_step(iteration)
        if recorder.inside is schema.BACKWARD and iteration is not None:
            # The optimizer runs in gradient hooks, a parameter at a time.
            iteration.stepped = recorder.innermost(schema.BACKWARD)
        if recorder.inside is not None or recorder.innermost(schema.OPTIMIZER_STEP):
            return None
        if not self._rules.saw_forward and iteration is not None and iteration.backwards:
            warn_once(
                "no forward",
                "found a backward pass but no forward pass, which the hooks know by the call of "
                "a module: put yours in `with ot.forward():`",
            )
        self._rules.before_step(optimizer)
        record = recorder.open(Record(), schema.OPTIMIZER_STEP, attributes, True)
        if self._loops.iteration is not None:
            self._loops.iteration.stepped = record
            self._loops.iteration.takes_turns = self._updates.note_step(optimizer)
        return record

    # Checkpoints

    def begin_checkpoint(self, name: str, attributes: Mapping[str, Any]) -> Record | None:
        if name is schema.CHECKPOINT_LOAD:
            self.note_load(str(attributes.get(schema.CHECKPOINT_PATH, "")))
        if (outer := self.recorder.innermost(name)) is not None:
            # The user's own span may not know the path that we do.
            if schema.CHECKPOINT_PATH not in (outer.attributes or ()):
                self.recorder.describe(outer, {**attributes, **(outer.attributes or {})})
            return None
        if self.recorder.inside is not None:
            return None
        self._rules.before_pause(name)
        if (continued := checkpoints.add_file(self.recorder, name, attributes)) is not None:
            return continued
        self._ensure_loop()
        return self._loops.open_pause(name, attributes, auto=True)

    def begin_write(self) -> Write | None:
        """The open save goes on in the background."""
        if (save := self.recorder.innermost(schema.CHECKPOINT_SAVE)) is None:
            return None
        save.set(schema.CHECKPOINT_MODE, "async")
        return Write(self.recorder, save)

    def end_checkpoint(self, *, patient: bool = False) -> None:
        """End the pending checkpoint; if `patient`, only when it can get no further file.

        Any thread may call this.
        """
        if not (patient and checkpoints.may_get_file(self.recorder)):
            self.recorder.end_pending_checkpoint()

    # Waits for other ranks

    def begin_wait(self, operation: str) -> Record | None:
        """This rank starts to wait for others."""
        recorder, stack = self.recorder, self.recorder.stack
        for record in stack:
            if record.name in _CONTAIN_THEIR_WAITS:
                return None
        if self._loops.iteration is not None:
            stack[-1].waits += 1
            if stack[-1].waits > MAX_WAITS:
                self.hide_waits()
                return None
        if recorder.inside is None:
            self._loops.leave_finished_validation()
        self._ensure_loop()
        return recorder.open(Record(), schema.COLLECTIVE, {schema.COLLECTIVE_OP: operation}, True)

    def hide_waits(self, *also: str) -> None:
        """The open phase waits for other ranks where no hook sees it."""
        if self.iteration is not None:
            names = (record.name for record in reversed(self.recorder.stack))
            phase = next((name for name in names if name in WORK_PHASES), schema.OTHER)
            # Code that communicates in its forward pass does so in its backward pass too.
            mirrored = [schema.BACKWARD] if phase == schema.FORWARD else []
            self.iteration.hide_waits([phase, *mirrored, *also])

    # CUDA graphs

    def begin_capture(self, content: GraphContent) -> Record | None:
        """A CUDA graph is captured, until `end_capture`. That runs nothing, so it is no step."""
        if self.recorder.inside is None and self.iteration is not None and self.iteration.found:
            self.cut_iteration()
        self._graphs.captured = content
        return self.begin(schema.COMPILE)

    def end_capture(self, record: Record | None) -> None:
        self._graphs.captured = None
        if record is not None:
            self._rules.end(record)

    def begin_replay(self, graph: int, content: GraphContent) -> Record | None:
        """A CUDA graph is replayed, which counts for all that was captured in it."""
        if self.recorder.inside is not None or self.recorder.innermost(schema.OPTIMIZER_STEP):
            record = None
        elif content.trains:
            record = self._open_replay(graph, content)
        elif content.steps:
            record = self._open_step(graph)
        else:
            record = self.begin_forward(graph, evaluates=True)
        if content.has_collectives:
            self.hide_waits()
        return record

    def _open_replay(self, graph: int, content: GraphContent) -> Record:
        self._paused.end()
        if (last := self.iteration) is not None and last.found and graph in last.optimizers:
            self._rules.start_next(last)
        self._startup.wake(self.iteration)
        self._rules.before_forward()
        self._rules.decide_training()
        if content.steps:
            self._rules.before_step(graph)
        self._graphs.replayed = content
        record = self.recorder.open(Record(), schema.GRAPH_REPLAY, auto=True)
        if (iteration := self.iteration) is not None:
            iteration.backwards, iteration.unused_batch = iteration.backwards + 1, False
            iteration.stepped = record if content.steps else iteration.stepped
        return record

    # Other events of the hooks

    def begin(self, name: str) -> Record | None:
        """Something begins that says nothing about the iteration."""
        recorder = self.recorder
        if recorder.innermost(name) or (name is schema.OPTIMIZER_INIT and recorder.inside):
            return None
        if name is schema.OPTIMIZER_INIT:
            self._updates.has_optimizer = True
            self._loops.open_boundary()
            self._startup.wake(self.iteration)
        self._ensure_loop()
        return recorder.open(Record(), name, auto=True)

    def end(self, record: Record, error: BaseException | None = None) -> None:
        if record.name is schema.DATALOADING:
            exhausted = isinstance(error, StopIteration)
            record.suppressed |= exhausted and not record.shared
            self._rules.end(record, error)
            self._rules.after_fetch(exhausted=exhausted)
        elif error is not None or record.name is schema.BACKWARD or not self._paused.take(record):
            self._rules.end(record, error)

    def recompiled(self, function: Place, guard: str) -> None:
        if (iteration := self.iteration) is not None and len(iteration.recompiles) < MAX_HELD:
            iteration.recompiles += ((function, guard),)

    def watch_garbage(self, mark: Callable[[], Mark | None]) -> list[Callable[..., Any]]:
        """Return callbacks for `gc`. `mark` leads to `begin_full_collection`, in this thread."""
        return garbage.callbacks(self.recorder, mark)

    def begin_full_collection(self) -> Mark | None:
        return self.recorder.clock.mark()

    def _ensure_loop(self) -> None:
        if self._opens_loop and not self._loops.has_looped and not self.recorder.stack:
            self._loops.open_loop(auto=True)

    # Events from the user's code

    def enter(self, name: str, attributes: Attributes = None, step: int | None = None) -> None:
        """A phase is placed by hand. `step` is for an iteration."""
        if self._startup.dormant and self.hooked:
            self._startup.wake(self.iteration)
        self._manual.enter(name, attributes, step, self.hooked)

    def exit(self, name: str, error: BaseException | None = None) -> None:
        self._manual.exit(name, error)

    def end_forgotten(self, name: str) -> None:
        """`start` is called, so an open phase of this name was never stopped."""
        self._manual.end_forgotten(name)

    def log(self, given: Mapping[str, Any]) -> None:
        self._logs.add(given, self._loops.iteration, self._loops.validation)

    def set_step(self, step: int) -> None:
        self._steps.set(step, self._loops.iteration)

    def begin_batch(self, loader: LoaderPass) -> None:
        """`ot.iterations` asks its loader for a batch."""
        self._startup.wake(self._loops.iteration)
        self.recorder.clock.with_shared_event(self._manual.begin_batch, loader, self.hooked)

    def end_batch(
        self, loader: LoaderPass, error: BaseException | None = None, batch: Any = None
    ) -> None:
        """The loader has answered, with `StopIteration` if it has no more."""
        self._manual.end_batch(loader, error, batch)

    def leave_batches(self, loader: LoaderPass) -> None:
        """The `for` loop over `ot.iterations` is left early."""
        self._manual.leave_batches(loader)

    # Events from a trainer

    def adopt_loop(self) -> bool:
        """Take over a loop that `otel-train run` has begun, as the script made an optimizer."""
        window = self.window
        if window is None or not window.auto or window.loop.iterations:
            return False
        self.end_validation()
        self._startup.wake(self.iteration)
        window.auto = False
        return True

    def begin_update(self) -> None:
        """The trainer is about to work on an update, or on one of its batches."""
        if self.recorder.inside is None:
            self._paused.end()
            iteration = self._loops.iteration or self._loops.open_iteration(found=True)
            validated = iteration.worked and not (iteration.decided or iteration.rollout)
            if iteration.found and (iteration.stepped or validated):
                self._rules.start_next(iteration)

    def end_update(self) -> None:
        """An update is done, maybe by an optimizer that we cannot see."""
        self._updates.seen = True
        if self.recorder.inside is None:
            self._rules.before_step(None)
            if (iteration := self.iteration) and iteration.found and not iteration.stepped:
                self._rules.finish(iteration)

    def cut_iteration(self) -> None:
        """The last update is over, and what follows is no part of it."""
        self._paused.end()
        self._loops.cut(self.iteration)

    def set_epoch(self, epoch: int | None) -> None:
        """The trainer tells its epoch. With None, the passes over the loader count again."""
        self._epochs.set(epoch, self.iteration)

    def describe(self, name: str, attributes: Mapping[str, Any]) -> None:
        if (record := self.recorder.innermost(name)) is not None:
            self.recorder.describe(record, attributes)

    def hold_fetch(self) -> bool:
        """End the open fetch, if that is innermost. It gets a span only if `use_fetch` follows."""
        stack = self.recorder.stack
        self._held_fetch = stack[-1] if stack and stack[-1].name is schema.DATALOADING else None
        if self._held_fetch is not None:
            self.recorder.close(self._held_fetch, publish=False)
        return self._held_fetch is not None

    def use_fetch(self) -> None:
        fetch, self._held_fetch = self._held_fetch, None
        if fetch is not None:
            self.recorder.publish(fetch)

    # Events from the session and from `otel-train run`

    def end_validation(self) -> None:
        """End a validation loop that the hooks found, as nothing more will come of it."""
        self._rules.settle()
        if self.validation is not None and self.validation.auto:
            self._rules.end(self.validation)

    def end_captures(self) -> None:
        """The run ends, so no profiler of ours may go on."""
        while self.captures:
            self.captures.pop().run_ended()

    def end_program(self, error: BaseException | None = None) -> None:
        """The program ends. Without an error, the user's open blocks are left for `interrupt`."""
        stack = self.recorder.stack
        failure = Failure.of(error)
        if failure is not None and not stack:
            # Between two loops that the script has marked itself.
            if failure.is_error and self._startup.preparations and not self._loops.has_failed:
                self.fail_outside(failure)
                self._startup.session.loop_ended(failed=True)
        elif failure is not None or all(record.auto for record in stack):
            for record in stack[:]:
                self._rules.end(record, error)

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

    def interrupt(self, failure: Failure) -> None:
        """End all that is open, and record no more. Any thread may call this."""
        queue, end_ns = self.recorder.disconnect(), now_ns()
        if failure.exception_type:
            self._rules.blame_abandoned(failure)
        ended, stack = [*self.recorder.held, *self._paused.kept()], self.recorder.stack[::-1]
        if self.validation is not None and (part := self.validation.part) is not None:
            part.end_ns = end_ns
            ended.append(part)
        for record in stack:
            record.end_ns, record.failure, record.end_mark = end_ns, failure, None
            if isinstance(record, TraceWindow):
                record.last = True
            elif isinstance(record.parent, TraceWindow):
                # An undecided iteration may be waiting to open the next window.
                record.parent = self.window
        for record in [*ended, *stack]:
            queue.put(record)

    def fail_outside(self, failure: Failure) -> None:
        """The program dies of this while no record is open. Any thread may call this."""
        record = self.recorder.adopt(Record(), None)
        record.name, record.end_ns, record.failure = schema.FAILURE, record.start_ns, failure
        self.recorder.queue.put(record)

    def forked(self) -> None:
        """This is a forked child, which records nothing more for its parent's run."""
        while self.captures:
            self.captures.pop().forked()
        self.recorder.disconnect()
        self.recorder.stack.clear()
        self.recorder.find_opaque()
