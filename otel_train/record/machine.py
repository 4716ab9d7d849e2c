"""The state machine of one thread's loop: its events, by who reports them.

A `begin_` event that returns a record is followed by `end`. rules.py says what events mean.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from otel_train.base import schema
from otel_train.base.guard import UNBALANCED, warn_once
from otel_train.base.phases import MARKED_PHASES, WAIT_PHASES, WORK_PHASES
from otel_train.record import files, garbage, rollouts, values
from otel_train.record.graphs import GraphContent
from otel_train.record.recorder import Attributes
from otel_train.record.records import Failure, Iteration, LoaderPass, Record, TraceWindow, now_ns
from otel_train.record.rules import (
    MAX_BACKWARDS,
    MAX_HELD,
    LoopRules,
    warn_of_no_iterations,
)
from otel_train.record.samples import Sample
from otel_train.record.state import CHECKPOINTS
from otel_train.record.writes import Write
from otel_train.sensors.cuda import Mark
from otel_train.sensors.places import Place
from otel_train.sensors.streams import Streams

MAX_DEPTH = 100
MAX_WAITS = 1000
"""In one phase. Each costs two CUDA events, so further ones are not timed."""

_HIDE_WAITS = frozenset({*CHECKPOINTS, *WAIT_PHASES, schema.COMPILE})
_NEVER_NESTED = frozenset({*MARKED_PHASES, schema.OPTIMIZER_INIT})
_LOOPS = (schema.TRAINING_LOOP, schema.VALIDATION_LOOP)


@dataclass(slots=True, eq=False, repr=False)
class LoopMachine(LoopRules):
    """The only writer of the loop's state. Its public methods are events, and a few questions."""

    hooked: bool = False
    """Hooks report to it, so it looks for the iterations that nobody places."""
    busy_ns: int = 0
    """The last sign of progress inside a phase: a call of the model in a rollout, or a fetch
    inside another, as when a resumed run skips batches."""
    _step_at_hooks_on: int = 0
    _inner_steps: int = 0
    _held_fetch: Record | None = None

    def has_trained(self) -> bool:
        """Whether there has been an update since `hooks_on`."""
        return self._updated or self.next_step > self._step_at_hooks_on + 1

    def streams(self) -> Streams | None:
        """What is known of the GPU's streams, if one is in use. A capture runs nothing on them."""
        timeline = self.recorder.timeline
        return timeline.streams if timeline is not None and self._captured is None else None

    def sample(self, place: Place, seconds: float) -> Sample:
        """Where this loop stands, for a look at its stack. Any thread may ask."""
        inside, paused = next(iter(self.recorder.stack[-1:]), None), self._paused.record
        mark = timeline.last if (timeline := self.recorder.timeline) else None
        return Sample(now_ns(), place, seconds, inside, paused, mark)

    def seeks_updates(self) -> bool:
        """Whether nothing else tells where this iteration ends."""
        return not self._has_optimizer and self.iteration is not None and self.iteration.found

    def may_be_resumed(self, optimizer: int | None = None) -> bool:
        """Whether a state that is loaded now, or that of this optimizer, would tell the step."""
        if self._updates or self._step_given:
            return False
        if optimizer is None:
            return self.iteration is None or not self.iteration.backwards
        return optimizer not in self._loaded_steps

    def lacks_loader(self) -> bool:
        """Whether the loop has just had its first backward pass, and has fetched no batch."""
        if self._updated or (iteration := self.iteration) is None:
            return False
        return iteration.found and iteration.backwards == 1 and not iteration.fetched

    def awaits_batch(self) -> bool:
        """Whether no loader feeds the training, and no work has begun on the next update."""
        self._notice_update()
        iteration = self.iteration
        idle = iteration is None or iteration.updated or not (iteration.worked or iteration.fetched)
        return idle and not self._has_loader

    # Events from the hooks. Loaders, modules and optimizers are known by their ids.

    def hooks_on(self, *, opens_loop: bool = False) -> None:
        self.hooked, self._opens_loop, self._step_at_hooks_on = True, opens_loop, self.next_step
        self._updated = self._saw_forward = self._looped = False
        self._counts_epochs, self._sampling = True, rollouts.Sampling()
        self.dormant = opens_loop and not (self._searches or self.recorder.queue.records)

    def hooks_off(self) -> None:
        self.hooked = False
        self._settle()
        self._weights_moved = None
        self.recorder.end_pending_checkpoint()
        if self._looped and not (self._failed or self._opens_loop or self.has_trained()):
            warn_of_no_iterations()

    def begin_fetch(self, source: int, *, first: bool, grad: bool) -> Record | None:
        """A loader is asked for a batch; `first` if that begins a pass over it."""
        if self.recorder.timeline is not None and self.recorder.at_once is None:
            return self.recorder.with_one_mark(self.begin_fetch, source, first=first, grad=grad)
        inside = self.inside()
        if inside is None:
            self._before_fetch(source, grad=grad)
        elif inside is schema.DATALOADING:
            self.busy_ns = now_ns()
        else:
            return None
        if (iteration := self.iteration) is not None:
            iteration.source = iteration.source or source
            if first and iteration.source == source:
                iteration.new_pass = True
        return self._open_phase(schema.DATALOADING, auto=True) if inside is None else None

    def end_fetch(self, record: Record, batch: Any) -> None:
        """The loader has returned this."""
        self._end(record)
        if (iteration := self.iteration) is not None:
            iteration.fetched = iteration.unused_batch = True
            self.fetched(batch)

    def begin_guessed_fetch(self) -> Record | None:
        """A function or a queue seems to bring a batch. That starts the next iteration sooner
        than its forward would, but has no say in what is an iteration, or validation."""
        if self.inside() is not None:
            return None
        self._notice_update()
        self._paused.end_rollout()
        self._paused.end()
        if (iteration := self.iteration or self._start()).found and iteration.updated:
            self._next(iteration)
        return self._open_phase(schema.DATALOADING, auto=True)

    def end_guessed_fetch(self, record: Record, error: BaseException | None) -> None:
        record.suppressed |= isinstance(error, StopIteration) and not record.shared
        self._end(record, error)

    def fetched(self, batch: Any, *, first: bool = False) -> None:
        """The open fetch has returned this. A guessed one knows only now if it was the `first`."""
        if (iteration := self.iteration) is None:
            return
        iteration.new_pass |= first
        if (count := values.count_packed_tokens(batch)) is not None:
            iteration.fetched_tokens += count
        elif (count := values.count_samples(batch)) is not None:
            iteration.fetched_samples = (iteration.fetched_samples or 0) + count

    def loader_made(self) -> None:
        """If that follows a rollout, it hands out what was collected."""
        if (iteration := self.iteration) is None or self.inside() is not None:
            return
        last = iteration.validation and iteration.validation.last
        if not (last and last.source == iteration.source and not iteration.new_pass):
            iteration.will_learn |= iteration.rolled_out

    def begin_forward(
        self,
        module: int,
        *,
        learns: bool,
        evaluates: bool,
        trained: bool,
        accessory: bool,
        builds_graph: bool = False,
        acts: bool = False,
    ) -> Record | None:
        """The outermost module, or a compiled function, is called. Such calls in a row are one.

        It `learns` if it builds a graph for training, and `evaluates` if it is in eval mode
        instead. It is `trained` if it has ever learned in train mode. An `accessory`, such as a
        metric or a loss, has no weights where another module has. It `acts` if it could learn,
        and gradients are off.
        """
        inside = self.inside()
        if inside is None and not (accessory and self._between_batches()):
            self._before_forward(module, evaluates=evaluates, trained=trained)
        elif inside is not schema.FORWARD:
            return None
        if learns:
            self._trains()
        iteration = self.iteration
        if inside is not None or iteration is None or iteration.forward_by_hand:
            return None
        calls = self._paused.count(module, builds_graph=builds_graph or learns, acts=acts)
        if learns:
            iteration.rolled_out = iteration.will_learn = False
        enough = calls and rollouts.is_many(
            calls, self._paused.record, on_a_batch=iteration.fetched
        )
        if enough and (trained or not self._updates) and self._samples_to_learn():
            return self._open_rollout(iteration)
        return self._open_forward(iteration)

    def end_call(self, record: Record) -> None:
        """The call has returned. Another may continue its record."""
        if not self._paused.take(record):
            self._end(record)

    def progress(self) -> None:
        self.busy_ns = now_ns()

    def begin_generation(self, module: int) -> Record | None:
        """A language model is asked to write."""
        if self.inside() is not None:
            return None
        self._before_forward(module, evaluates=True, trained=True)
        if (iteration := self.iteration) is None or iteration.forward_by_hand:
            return None
        if self._samples_to_learn(maybe_shown=not iteration.fetched):
            return self._open_rollout(iteration)
        return self._open_forward(iteration)

    def begin_environment_step(self) -> Record | None:
        if self.inside() is not None or self._sampling.by_hand or self._validates_by_hand():
            return None
        self._before_rollout()
        return self.iteration and self._open_rollout(self.iteration, with_graph=True)

    def end_microbatch(self) -> None:
        """The next call of a module is a new forward."""
        self._paused.end()

    def begin_backward(self) -> Record | None:
        inside, stack = self.inside(), self.recorder.stack
        if self._captured is not None:
            self._captured.trains = True
        if inside is schema.FORWARD and stack[-1].name is schema.FORWARD and stack[-1].auto:
            # The module is a whole training step, as a LightningModule under DDP can be.
            self._end(stack[-1])
            inside = self.inside()
        if inside is not None:
            return None
        self._before_backward()
        self._backward = self._open_phase(schema.BACKWARD, auto=True)
        return self._backward

    def backward_from(self, loss: Any) -> None:
        """The open backward pass begins at this tensor, which has one number."""
        if (iteration := self.iteration) is not None and len(iteration.roots) < MAX_BACKWARDS:
            loss = loss.detach().reshape(()) if loss.ndim else loss
            iteration.roots += (
                loss.tolist() if loss.is_cpu else self.recorder.read(iteration, loss),
            )

    def watch_weights(self, moved: Callable[[], bool]) -> None:
        """A backward pass has ended. From now on, `moved` says if an update has followed."""
        self._weights_moved = moved

    def resumed(self, optimizer: int, counters: list[Any]) -> None:
        """The largest of these numbers or tensors is an optimizer's updates before this run.

        Those on a GPU count only if they reach the host before the first iteration ends.
        """
        self._loaded_steps[optimizer] = None
        counts = [
            each if isinstance(each, int | float) else self.recorder.read_soon(each)
            for each in counters
        ]
        # A mark without a value stands for one that cannot be read.
        self._coming_steps[optimizer] = [Mark() if each is None else each for each in counts]
        self._receive_steps()

    def recompiled(self, function: Place, guard: str) -> None:
        if (iteration := self.iteration) is not None and len(iteration.recompiles) < MAX_HELD:
            iteration.recompiles += ((function, guard),)

    def begin_step(self, optimizer: int) -> None:
        """An optimizer steps, until `end_step`. torch does not report the end if it raises."""
        if self._step is not None and not self._step.end_ns:
            # One optimizer can wrap another, or call its base class's step.
            self._inner_steps += 1
            return
        self._step, self._inner_steps = self.begin_own_step(optimizer), 0

    def begin_own_step(self, optimizer: int) -> Record | None:
        """The same, until `end`."""
        if (record := self._open_step(optimizer)) is not None:
            return record
        outer = self.recorder.innermost(schema.OPTIMIZER_STEP)
        if outer is not None and outer.auto and outer.attributes:
            outer.attributes.pop(schema.SKIPPED, None)
        return None

    def end_step(self) -> None:
        if self._inner_steps:
            self._inner_steps -= 1
        elif self._step is not None:
            self._end(self._step)

    def begin_scaled_step(self, optimizer: int, *, scales: bool = True) -> Record | None:
        """A scaler's step ends the iteration even if it is skipped: if no `begin_step` follows."""
        if self.iteration is not None:
            self.iteration.scaled = scales
        return self._open_step(optimizer, {schema.SKIPPED: True})

    def end_compiled_step(self, function: int, forward: Record | None) -> None:
        """A compiled function has returned, and has stepped an optimizer."""
        if forward is not None and forward in self.recorder.stack:
            # Only the first call shows what a function does, so its span was opened as a forward.
            forward.name = schema.OPTIMIZER_STEP
            if self.iteration is not None:
                self.iteration.stepped = forward
            self._end(forward)
            self.end_update()
        elif (step := self._open_step(function)) is not None:
            # The function is a whole update, and its step is what came after the backward pass.
            backward = self._backward
            if backward and step.parent and backward.end_ns >= step.parent.start_ns:
                step.start_ns, step.start_mark = backward.end_ns, backward.end_mark
            self._end(step)

    def begin_checkpoint(self, name: str, attributes: Mapping[str, Any]) -> Record | None:
        if (outer := self.recorder.innermost(name)) is not None:
            # The user's own span may not know the path that we do.
            if schema.CHECKPOINT_PATH not in (outer.attributes or ()):
                self.recorder.describe(outer, {**attributes, **(outer.attributes or {})})
            return None
        if self.inside() is not None:
            return None
        self._before_interlude(name)
        if (continued := self._add_file(name, attributes)) is not None:
            return continued
        self._ensure_loop()
        return self._open_checkpoint(name, attributes, auto=True)

    def begin_write(self) -> Write | None:
        """The open save goes on in the background."""
        if (save := self.recorder.innermost(schema.CHECKPOINT_SAVE)) is None:
            return None
        save.set(schema.CHECKPOINT_MODE, "async")
        return Write(self.recorder, save)

    def begin_wait(self, operation: str) -> Record | None:
        """This rank starts to wait for others."""
        stack = self.recorder.stack
        for record in stack:
            if record.name in _HIDE_WAITS:
                return None
        if self.iteration is not None:
            stack[-1].waits += 1
            if stack[-1].waits > MAX_WAITS:
                self.hide_waits()
                return None
        if self.inside() is None:
            self._leave_finished_validation()
        self._ensure_loop()
        return self._open_phase(schema.COLLECTIVE, {schema.COLLECTIVE_OP: operation}, auto=True)

    def hide_waits(self, *also: str) -> None:
        """The open phase waits for other ranks where no hook sees it."""
        if self.iteration is not None:
            names = (record.name for record in reversed(self.recorder.stack))
            phase = next((name for name in names if name in WORK_PHASES), schema.OTHER)
            # Code that communicates in its forward pass does so in its backward pass too.
            mirrored = [schema.BACKWARD] if phase == schema.FORWARD else []
            self.iteration.hide_waits([phase, *mirrored, *also])

    def begin_capture(self, content: GraphContent) -> Record | None:
        """A CUDA graph is captured, until `end_capture`. That runs nothing, so it is no step."""
        if self.inside() is None and self.iteration is not None and self.iteration.found:
            self.cut_iteration()
        self._captured = content
        return self.begin(schema.COMPILE)

    def end_capture(self, record: Record | None) -> None:
        self._captured = None
        if record is not None:
            self._end(record)

    def begin_replay(self, graph: int, content: GraphContent) -> Record | None:
        """A CUDA graph is replayed, which counts for all that was captured in it."""
        if self.inside() is not None or self.recorder.innermost(schema.OPTIMIZER_STEP):
            record = None
        elif content.trains:
            record = self._open_replay(graph, content)
        elif content.steps:
            record = self._open_step(graph)
        else:
            record = self.begin_forward(
                graph, learns=False, evaluates=True, trained=False, accessory=False
            )
        if content.has_collectives:
            self.hide_waits()
        return record

    def begin(self, name: str) -> Record | None:
        """Something begins that says nothing about the iteration."""
        if self.recorder.innermost(name) or (name is schema.OPTIMIZER_INIT and self.inside()):
            return None
        if name is schema.OPTIMIZER_INIT:
            self._has_optimizer = True
            self._wake()
        self._ensure_loop()
        return self._open_phase(name, auto=True)

    def end(self, record: Record, error: BaseException | None = None) -> None:
        if record.name is schema.DATALOADING:
            exhausted = isinstance(error, StopIteration)
            record.suppressed |= exhausted and not record.shared
            self._end(record, error)
            self._after_fetch(exhausted=exhausted)
        elif error is not None or record.name is schema.BACKWARD or not self._paused.take(record):
            self._end(record, error)

    def end_together(self, inner: Record, outer: Record, error: BaseException | None) -> None:
        """As a wait for the gradients ends with its backward pass."""
        if self.recorder.at_once is None:
            self.recorder.with_one_mark(self.end_together, inner, outer, error)
        else:
            self.end(inner)
            self.end(outer, error)

    def watch_garbage(self, mark: Callable[[], Mark | None]) -> list[Callable[..., Any]]:
        """Return callbacks for `gc`. `mark` leads to `begin_full_collection`, in this thread."""
        return garbage.callbacks(self.recorder, mark)

    def begin_full_collection(self) -> Mark | None:
        return self.recorder.mark()

    # Events from the user's code

    def enter(self, name: str, attributes: Attributes = None, step: int | None = None) -> None:
        """A phase is placed by hand. `step` is for an iteration."""
        if self.hooked:
            self._wake()
            self._before_by_hand(name)
        if name in _NEVER_NESTED:
            stack = self.recorder.stack
            if stack and stack[-1].name is name and not stack[-1].suppressed:
                self._open_suppressed(name)
            else:
                self._open_phase(name, attributes)
        elif name is schema.ITERATION:
            self._enter_iteration(attributes, step)
        elif name is schema.TRAINING_LOOP:
            self._enter_loop(attributes)
        elif name is not schema.VALIDATION_LOOP and name not in CHECKPOINTS:
            self._open_phase(name, attributes)
        elif self.recorder.innermost(name):
            self._open_suppressed(name)
        elif name is schema.VALIDATION_LOOP:
            self._open_validation(attributes)
        else:
            self._open_checkpoint(name, attributes)

    def exit(self, name: str, error: BaseException | None = None) -> None:
        if (record := self._placed_by_hand(name)) is not None:
            self._end(record, error)
        elif name is schema.ITERATION and self._cut_short:
            self._cut_short -= 1
        else:
            warn_once(UNBALANCED, f"{name!r} was stopped, but was not open")

    def end_forgotten(self, name: str) -> None:
        """`start` is called, so an open phase of this name was never stopped."""
        # A callback may start its loop inside an instrumented function. And an iteration outside
        # an open validation loop is not this one's predecessor.
        if name in _LOOPS or (name is schema.ITERATION and self.iteration is None):
            return
        stack, forgotten = self.recorder.stack, self._placed_by_hand(name)
        if forgotten is None and len(stack) >= MAX_DEPTH:
            forgotten = stack[-1]
        if forgotten is not None:
            warn_once(UNBALANCED, f"{forgotten.name!r} was never stopped, so it ends here")
            self._end(forgotten)

    def log(self, given: Mapping[str, Any]) -> None:
        self._logs.add(given, self.iteration, self.validation)

    def set_step(self, step: int) -> None:
        self.next_step, self._step_given = step, True
        if self.iteration is not None and not self.iteration.decided:
            self.iteration.step = step
        else:
            self._step_was_set = any(type(r) is Iteration for r in self.recorder.stack)

    def begin_batch(self, loader: LoaderPass) -> None:
        """`ot.iterations` asks its loader for a batch."""
        if self.recorder.timeline is not None and self.recorder.at_once is None:
            self.recorder.with_one_mark(self.begin_batch, loader)
            return
        self._wake()
        if (iteration := loader.open_iteration) is not None:
            loader.body_works = loader.body_works or self._body_worked(loader, iteration)
            if loader.batches >= loader.accumulate:
                self._end(iteration)
        if loader.open_iteration is None:
            if self.hooked:
                self._before_by_hand(schema.ITERATION)
            if self.iteration is not None and self.iteration.auto:
                self._end(self.iteration)
            loader.batches = 0
            if self.iteration is None:
                if loader.fetch is None and self.validation is None:
                    self._epoch = next(self._passes)
                # Undecided until the loader shows that it has another batch.
                loader.iteration = self._open_iteration(auto=True)
        if self.hooked:
            self._before_by_hand(schema.DATALOADING)
        loader.fetch = self._open_phase(schema.DATALOADING)

    def end_batch(
        self, loader: LoaderPass, error: BaseException | None = None, batch: Any = None
    ) -> None:
        """The loader has answered, with `StopIteration` if it has no more."""
        if (fetch := loader.fetch) is None:
            return
        iteration = loader.open_iteration
        if isinstance(error, StopIteration):
            fetch.suppressed = not fetch.shared
            self._end(fetch)
            if iteration is not None and iteration.decided:
                self._end(iteration)
            elif iteration is not None:
                self._discard(iteration)
            return
        loader.batches += 1
        self.fetched(batch)
        if iteration is not None and not iteration.decided:
            self._make_training(iteration)
        self._end(fetch if error is None else iteration or fetch, error)

    def leave_batches(self, loader: LoaderPass) -> None:
        """The `for` loop over `ot.iterations` is left early."""
        if (iteration := loader.open_iteration) is not None:
            # A `break` at the top of the body: the batch was fetched, but no update was done.
            idle = loader.batches == 1 and not self._body_worked(loader, iteration)
            left = Failure(message="break", interrupted=True, is_error=False)
            self._end(iteration, left if idle and loader.body_works else None)
            # Python does not tell a generator why its loop was left. If it was an exception, that
            # reaches the enclosing span next, and then marks this iteration too.
            self._abandoned = iteration

    # Events from a trainer

    def adopt_loop(self) -> bool:
        """Take over a loop that `otel-train run` has begun, as the script made an optimizer."""
        window = self.window
        if window is None or not window.auto or window.loop.iterations:
            return False
        self.end_validation()
        self._wake()
        window.auto = False
        return True

    def begin_update(self) -> None:
        """It is about to work on an update, or on one of its batches. It may have fetched."""
        if self.inside() is None:
            self._paused.end()
            iteration = self.iteration or self._start()
            validated = iteration.worked and not (iteration.decided or iteration.rolled_out)
            if iteration.found and (iteration.stepped or validated):
                self._next(iteration)

    def end_update(self) -> None:
        """An update is done, maybe by an optimizer that we cannot see."""
        self._updated = True
        if self.inside() is None:
            self._before_step(None)
            if (iteration := self.iteration) and iteration.found and not iteration.stepped:
                self._finish(iteration)

    def cut_iteration(self) -> None:
        """What follows is no part of the last update."""
        self._paused.end()
        self._cut(self.iteration)

    def set_epoch(self, epoch: int | None) -> None:
        """With None, the passes over the loader count again."""
        self._counts_epochs = epoch is None
        if epoch is not None:
            self._epoch = epoch
            if self.iteration is not None and not self.iteration.decided:
                self.iteration.epoch = epoch

    def describe(self, name: str, attributes: Mapping[str, Any]) -> None:
        if (record := self.recorder.innermost(name)) is not None:
            self.recorder.describe(record, attributes)

    def hold_fetch(self) -> bool:
        """End the open fetch, if that is innermost. It gets a span only if `use_fetch` follows."""
        stack = self.recorder.stack
        self._held_fetch = stack[-1] if stack and stack[-1].name is schema.DATALOADING else None
        if self._held_fetch is not None:
            self.recorder.pause(self._held_fetch)
        return self._held_fetch is not None

    def use_fetch(self) -> None:
        fetch, self._held_fetch = self._held_fetch, None
        if fetch is not None:
            self.recorder.publish(fetch)

    # Events from the session and from `otel-train run`

    def end_validation(self) -> None:
        """End a validation loop that the hooks found, as nothing more will come of it."""
        self._settle()
        if self.validation is not None and self.validation.auto:
            self._end(self.validation)

    def end_checkpoint(self, *, patient: bool = False) -> None:
        """If `patient`, only when no further file can come. Any thread may call this."""
        recorder = self.recorder
        if not patient or not (
            recorder.holds or any(map(files.may_go_on, recorder.pending_checkpoint.copy()))
        ):
            recorder.end_pending_checkpoint()

    def end_program(self, error: BaseException | None = None) -> None:
        """Without an error, the user's open blocks are left for `interrupt`."""
        stack = self.recorder.stack
        if Failure.of(error) is not None or all(record.auto for record in stack):
            for record in stack[:]:
                self._end(record, error)

    def forget_if_idle(self) -> None:
        """Drop all records, if they hold nothing but the set-up of another run."""
        stack, ended = self.recorder.stack, self.recorder.queue.records
        by_hand = any(not r.auto and r.name != schema.GC for r in [*stack, *ended.copy()])
        if not (self.has_trained() or self._searches or stack[1:] or by_hand):
            for record in stack[:]:
                self.recorder.pause(record)
            self.window, self._looped = None, False
            self.recorder.pending_checkpoint.clear()
            ended.clear()

    def interrupt(self, failure: Failure) -> None:
        """End all that is open, and record no more. Any thread may call this."""
        tape, end_ns = self.recorder.disconnect(), now_ns()
        if failure.exception_type:
            self._blame_abandoned(failure)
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
            tape.put(record)

    def fail_outside(self, failure: Failure) -> None:
        """The program dies of this while no record is open. Any thread may call this."""
        record = self.recorder.adopt(Record(), None)
        record.name, record.end_ns, record.failure = schema.FAILURE, record.start_ns, failure
        self.recorder.queue.put(record)

    def forked(self) -> None:
        """In a forked child: record nothing more for the parent's run."""
        self.recorder.disconnect()
        self.recorder.stack.clear()
