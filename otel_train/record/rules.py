"""When an iteration starts and ends, what is validation, and what an epoch is.

docs/hooks.md states these rules for users.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from otel_train.base import schema
from otel_train.base.guard import UNBALANCED, warn_once
from otel_train.base.phases import OPAQUE_PHASES
from otel_train.record.graphs import GraphContent
from otel_train.record.recorder import Attributes
from otel_train.record.records import Failure, Iteration, LoaderPass, Record, TraceWindow, now_ns
from otel_train.record.rollouts import Sampling
from otel_train.record.state import CHECKPOINTS, LoopState

_OPAQUE = frozenset({*OPAQUE_PHASES, schema.OPTIMIZER_INIT})
"""What torch does inside these is part of them: a transform is no forward, nor is recomputation."""
_REPLACEABLE = _OPAQUE | {schema.OPTIMIZER_STEP}
"""If a hook has opened one of these, the same phase placed by hand takes its place."""

MAX_HELD = 1000
MAX_BACKWARDS = 2000
_UNWINDING_NS = 200_000_000
_ADVICE = (
    "wrap the batches in `ot.iterations(...)`, or each update in `with ot.iteration():`. "
    "The hooks need to see the weights updated, in the thread of the instrumented call."
)


@dataclass(slots=True, eq=False, repr=False)
class LoopRules(LoopState):
    _opens_loop: bool = False
    """No call marks the training loop, so it starts with the first span."""
    _counts_epochs: bool = True
    """False while a trainer says which epoch it is in."""
    _updated: bool = False
    _saw_forward: bool = False
    _has_optimizer: bool = False
    _has_loader: bool = False
    _sampling: Sampling = field(default_factory=Sampling)
    _weights_moved: Callable[[], bool] | None = None
    """Whether they have changed since the last backward pass, while no optimizer is known."""
    _backward: Record | None = None
    """The last backward pass that the hooks saw."""
    _step: Record | None = None
    """The last optimizer step that the hooks opened."""
    _abandoned: Iteration | None = None
    """An iteration that ended as its `for` loop was left, by `break` or by an exception."""
    _captured: GraphContent | None = None
    _replayed: GraphContent | None = None

    def inside(self) -> str | None:
        """The outermost open phase that hides what torch does inside it."""
        for record in self.recorder.stack:
            if record.name in _OPAQUE and not record.suppressed:
                return record.name
        return None

    # Where an iteration that nobody has placed starts and ends

    def _before_fetch(self, source: int | None = None, *, grad: bool = True) -> None:
        if self._weights_moved is not None:
            self._notice_update()
        if self.iteration is not None and self.iteration.will_learn:
            self._paused.end_rollout()
        self._paused.end()
        step, recorder = self._step, self.recorder
        if step is not None and step in recorder.stack and not recorder.innermost(schema.FORWARD):
            self._close(step, Failure(message="the optimizer's step raised"))
        iteration = self.iteration or self._start()
        iteration.forward_by_hand = False
        if iteration.will_learn and not iteration.stepped:
            self._fetch_experience(iteration, source)
        elif iteration.found and (
            iteration.stepped or (iteration.worked and iteration.may_validate)
        ):
            self._next(iteration)
        elif len(recorder.held) > MAX_HELD:
            self._trains()
        elif (
            source is not None
            and iteration.source not in (None, source)
            and iteration.validation is None
            and (iteration.worked or not grad)
        ):
            # In mid-iteration, another loader brings more of the same update, or a validation loop.
            self._set_aside(iteration)
            self._start()

    def _after_fetch(self, *, exhausted: bool) -> None:
        if (iteration := self.iteration) is not None:
            if not exhausted:
                iteration.fetched = iteration.unused_batch = True
            elif iteration.found and not iteration.fetched and not iteration.worked:
                self._discard(iteration)

    def _before_forward(
        self, module: int | None = None, *, evaluates: bool = False, trained: bool = False
    ) -> None:
        self._saw_forward = True
        if self._weights_moved is not None:
            self._notice_update()
            # A forward may change weights too, as an embedding with `max_norm` does.
            self._weights_moved = None
        iteration = self.iteration or self._start()
        if iteration.stepped and not iteration.stepped.end_ns:
            pass  # The optimizer calls its closure.
        elif iteration.found and iteration.stepped:
            led_by_fetch = iteration.fetched and not iteration.unused_batch
            if not led_by_fetch or iteration.stepped_twice or (evaluates and trained):
                iteration = self._next(iteration)
        elif not iteration.fetched and not iteration.decided and module in iteration.evaluated:
            # Without a loader, the only sign of a new batch is that the model is called again.
            iteration = iteration if iteration.rolled_out else self._next(iteration)
        iteration.worked = True
        if evaluates and module not in iteration.evaluated:
            iteration.evaluated += (module,)

    def _before_backward(self) -> None:
        if self.dormant:
            self._wake()
        if self._weights_moved is not None:
            self._notice_update()
        self._paused.end(learning=True)
        iteration = self.iteration or self._start()
        if iteration.found and not iteration.fetched and iteration.updated:
            iteration = self._next(iteration)
        if not iteration.decided:
            self._trains()
            iteration = self.iteration or iteration
        iteration.worked, iteration.forward_by_hand = True, False
        self._has_loader |= iteration.fetched
        iteration.rolled_out = iteration.will_learn = False
        if iteration.found and iteration.backwards >= MAX_BACKWARDS:
            warn_once("no iterations", f"found no end of an iteration: {_ADVICE}")

    def _before_step(self, optimizer: int | None) -> None:
        self._updated = self._has_optimizer = True
        self._weights_moved = None
        if self.dormant:
            self._wake()
        self._paused.end()
        if self.iteration is not None and not self.iteration.decided:
            self._trains()
        if (iteration := self.iteration) is not None:
            iteration.worked = True
            if optimizer in iteration.optimizers:
                iteration.stepped_twice = True
            elif optimizer is not None:
                iteration.optimizers += (optimizer,)

    def _before_iteration(self) -> None:
        """The user's iteration takes over one that has only fetched, and follows any other."""
        self._updated = True
        self._paused.end(learning=True)
        if (iteration := self.iteration) is not None and iteration.found:
            iteration.will_learn = iteration.rolled_out and not iteration.decided
            if iteration.worked and not iteration.will_learn:
                self._finish(iteration)
            else:
                self._count_pass(iteration)
        self._leave_finished_validation()

    def _before_interlude(self, name: str) -> None:
        """A checkpoint starts, or a validation loop that is placed by hand."""
        self._notice_update()
        self._paused.end()
        if (iteration := self.iteration) is not None and iteration.found:
            if not iteration.decided and iteration.worked:
                self._finish(iteration)
            elif name is schema.VALIDATION_LOOP:
                self._set_aside(iteration)
        self._leave_finished_validation()

    def _before_by_hand(self, name: str) -> None:
        """A phase that is placed by hand is the same sign as its hook, and wins over that."""
        ours = self.recorder.innermost(name) if name in _REPLACEABLE else None
        if ours is not None and ours.auto:
            ours.suppressed = True
            if name is schema.BACKWARD and self.iteration is not None:
                self.iteration.backwards -= 1
        elif self.inside() is not None:
            return
        elif name is schema.DATALOADING:
            self._before_fetch()
            self._after_fetch(exhausted=False)
        elif name is schema.FORWARD:
            self._before_forward()
            self._paused.drop()
        elif name is schema.BACKWARD:
            self._before_backward()
        elif name is schema.OPTIMIZER_STEP:
            self._before_step(None)
        elif name is schema.ROLLOUT:
            self._paused.end()
            self._sampling.by_hand = True
            self._before_rollout()
        elif name is schema.ITERATION:
            self._before_iteration()
        elif name is schema.VALIDATION_LOOP or name in CHECKPOINTS:
            self._before_interlude(name)
        else:
            self._leave_finished_validation()
        if name is schema.FORWARD and self.iteration is not None:
            self.iteration.forward_by_hand, self.iteration.unused_batch = True, False

    def _notice_update(self) -> None:
        """Without an optimizer, weights that have changed are the only sign of an update."""
        if self._weights_moved is not None and self._weights_moved():
            self._weights_moved, self._updated = None, True
            if (iteration := self.iteration) is not None and iteration.backwards:
                iteration.stepped = iteration.stepped or self._backward

    def _between_batches(self) -> bool:
        """Whether a backward pass has used up the last batch, and nothing has begun on another."""
        iteration = self.iteration
        if iteration is None or self._paused.record is not None:
            return False
        return iteration.backwards > 0 and not iteration.unused_batch

    def _open_forward(self, iteration: Iteration) -> Record:
        if self._paused.record is not None and (resumed := self._paused.resume()) is not None:
            return resumed
        iteration.unused_batch = False
        return self._open_phase(schema.FORWARD, auto=True)

    def _open_step(self, optimizer: int, attributes: Attributes = None) -> Record | None:
        iteration, inside = self.iteration, self.inside()
        self._updated = True
        if self._captured is not None:
            self._captured.steps = True
        elif self._replayed is not None and self._replayed.guessed and iteration is not None:
            # An optimizer that follows a replay shows that the graph has none.
            self._replayed.steps &= getattr(iteration.stepped, "name", "") != schema.GRAPH_REPLAY
        if inside is schema.BACKWARD and iteration is not None:
            # The optimizer runs in gradient hooks, a parameter at a time.
            iteration.stepped = self.recorder.innermost(schema.BACKWARD)
        if inside is not None or self.recorder.innermost(schema.OPTIMIZER_STEP):
            return None
        if not self._saw_forward and iteration is not None and iteration.backwards:
            warn_once(
                "no forward",
                "found a backward pass but no forward pass, which the hooks know by the call of "
                "a module: put yours in `with ot.forward():`",
            )
        self._before_step(optimizer)
        return self._open_phase(schema.OPTIMIZER_STEP, attributes, auto=True)

    def _open_replay(self, graph: int, content: GraphContent) -> Record:
        self._paused.end()
        if (last := self.iteration) is not None and last.found and graph in last.optimizers:
            self._next(last)
        self._wake()
        self._before_forward()
        self._trains()
        if content.steps:
            self._before_step(graph)
        self._replayed, record = content, self._open_phase(schema.GRAPH_REPLAY, auto=True)
        if (iteration := self.iteration) is not None:
            iteration.backwards, iteration.unused_batch = iteration.backwards + 1, False
            iteration.stepped = record if content.steps else iteration.stepped
        return record

    def _start(self) -> Iteration:
        iteration = self._open_iteration(auto=True)
        iteration.found = True
        return iteration

    def _next(self, iteration: Iteration) -> Iteration:
        self._finish(iteration)
        return self._start()

    # What is a rollout

    def _samples_to_learn(self, *, maybe_shown: bool = False) -> bool:
        is_rollout = self._sampling.is_rollout(self._updates, maybe_shown=maybe_shown)
        return is_rollout and not self._validates_by_hand()

    def _before_rollout(self) -> None:
        """One begins that is surely no validation, unless the user says so."""
        self._notice_update()
        if (last := self.iteration) is not None and last.found:
            validated = last.validation is not None and last.fetched and last.worked
            if last.updated or (validated and not last.rolled_out):
                self._finish(last)
        self._leave_finished_validation()
        iteration = self.iteration or self._start()
        iteration.worked, iteration.unused_batch = True, False
        iteration.rolled_out = iteration.will_learn = not self._validates_by_hand()

    def _open_rollout(self, iteration: Iteration, *, with_graph: bool = False) -> Record:
        iteration.rolled_out, iteration.unused_batch = True, False
        record = self._paused.resume_as_rollout(with_graph=with_graph)
        record = record or self._open_phase(schema.ROLLOUT, auto=True)
        self._sampling.note(record, self._updates)
        return record

    def _fetch_experience(self, iteration: Iteration, source: int | None) -> None:
        """After a rollout, a loader brings what was collected, more prompts, or validation. What
        is done with this batch decides for both."""
        iteration.rolled_out = iteration.will_learn = iteration.worked = False
        if source not in (None, iteration.source):
            iteration.source = iteration.fetched_samples = None
        if len(self.recorder.held) > MAX_HELD:
            self._trains()

    # What is training, what is validation, and what is an epoch

    def _trains(self) -> None:
        """The open iteration has shown that it trains."""
        if (iteration := self.iteration) is not None and iteration.found and not iteration.decided:
            if iteration.new_pass:
                self._count_pass(iteration)
            self._make_training(iteration)

    def _finish(self, iteration: Iteration) -> None:
        """An iteration that ends without having shown that it trains is validation."""
        if iteration.will_learn and not iteration.decided:
            self._paused.end()
            self._discard(iteration)
            return
        if not iteration.decided:
            self._make_validation(iteration)
        elif iteration.new_pass and iteration.validation is None:
            # With accumulation, a pass can begin in mid-iteration.
            epoch = iteration.epoch
            self._count_pass(iteration)
            iteration.epoch = epoch
        self._close_iteration(iteration)

    def _set_aside(self, iteration: Iteration) -> None:
        """Validation may follow. A batch that was only fetched may never be trained on."""
        if iteration.decided or iteration.worked:
            self._trains()
        else:
            self._count_pass(iteration)
            self._discard(iteration)

    def _settle(self, failure: Failure | None = None) -> None:
        """A block ends that may hold iterations of ours: decide what is still in doubt."""
        self._notice_update()
        self._paused.end()
        if (iteration := self.iteration) is None or not iteration.found or iteration.decided:
            return
        if failure is not None and iteration.validation is None:
            self._trains()
        elif failure is not None or (iteration.worked and not iteration.will_learn):
            self._make_validation(iteration)
        else:
            self._discard(iteration)

    def _leave_finished_validation(self) -> None:
        if self.validation is not None and self.validation.auto and self.iteration is None:
            self._close_validation(self.validation)

    def _validates_by_hand(self) -> bool:
        return self.validation is not None and not self.validation.auto

    def _count_pass(self, iteration: Iteration) -> None:
        """Each new pass over the training loader is an epoch."""
        if iteration.new_pass and self._counts_epochs and not self._validates_by_hand():
            iteration.epoch = self._epoch = next(self._passes)
        iteration.new_pass = False

    # Loops and iterations that are placed by hand, and the end of any record

    def _ensure_loop(self) -> None:
        if self._opens_loop and not self._looped and not self.recorder.stack:
            self._open_loop(auto=True)

    def _enter_loop(self, attributes: Attributes) -> None:
        if self.window is not None and self.window.auto:
            self._end(self.window)
        if self.window is None and self.validation is None:
            self._open_loop(attributes)
        else:
            self._open_suppressed(schema.TRAINING_LOOP)

    def _enter_iteration(self, attributes: Attributes, step: int | None) -> None:
        iteration = self.iteration
        if iteration is None:
            iteration = self._open_iteration(attributes)
        elif iteration.decided:
            self._open_suppressed(schema.ITERATION)
        else:
            # The hooks began this iteration at its fetch, just before the user's block.
            iteration.auto = iteration.found = iteration.unused_batch = False
            iteration.source = None
            self._make_training(iteration)
            self.recorder.describe(iteration, attributes or {})
        if step is not None and iteration.validation is None:
            iteration.step, self._step_given = step, True
        elif step is not None:
            iteration.set(schema.BATCH, step)

    def _placed_by_hand(self, name: str) -> Record | None:
        for record in reversed(self.recorder.stack):
            if record.name == name and not record.auto:
                return record
        return None

    def _body_worked(self, loader: LoaderPass, iteration: Iteration) -> bool:
        """Whether anything was recorded since the last fetch."""
        moved = loader.fetch is None or self.recorder.moved_ns != loader.fetch.end_ns
        return moved or iteration.logs is not None

    def _end(self, record: Record, error: BaseException | Failure | None = None) -> None:
        """End `record` with all that is inside it, unless something else has ended it."""
        stack = self.recorder.stack
        if error is None and type(record) is Record and stack and stack[-1] is record:
            self._close_phase(record)
            return
        holds_iterations = type(record) is not Record
        failure = Failure.of(error) if isinstance(error, BaseException) else error
        if holds_iterations:
            self._settle(failure)
            if isinstance(record, TraceWindow):
                record = self.window or record
        if failure is not None:
            self._blame_abandoned(failure)
        if record in stack:
            for inner in reversed(stack[stack.index(record) + 1 :]):
                if not inner.auto and failure is None:
                    message = f"{inner.name!r} was still open when {record.name!r} ended"
                    warn_once(UNBALANCED, message)
                # The user's own spans need not line up with the iterations that we find.
                if holds_iterations or not inner.auto or type(inner) is Record:
                    self._end(inner, failure)
        if record in stack:
            self._close(record, failure)

    def _blame_abandoned(self, failure: Failure) -> None:
        iteration, self._abandoned = self._abandoned, None
        if iteration is not None and now_ns() - iteration.end_ns < _UNWINDING_NS:
            starts = (record.start_ns for record in self.recorder.stack[:])
            if max([self.recorder.moved_ns, *starts]) == iteration.end_ns:
                iteration.failure = failure


def warn_of_no_iterations() -> None:
    warn_once("no iterations", f"found no training iterations: {_ADVICE}")
