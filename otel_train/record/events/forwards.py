"""The hooks report the calls of a model, which make forward passes and rollouts."""

from dataclasses import dataclass

from otel_train.base import schema
from otel_train.record.forwards import PausedForward
from otel_train.record.loops import OpenLoops
from otel_train.record.recorder import Recorder
from otel_train.record.records import Iteration, Record, now_ns
from otel_train.record.rollouts import Rollouts, looks_like_rollout
from otel_train.record.rules import LoopRules
from otel_train.record.steps import StepCount


@dataclass(slots=True, eq=False, repr=False)
class ForwardEvents:
    _recorder: Recorder
    _loops: OpenLoops
    _rules: LoopRules
    _paused: PausedForward
    _steps: StepCount
    _rollouts: Rollouts

    def begin(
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
        inside, paused = self._recorder.inside, self._paused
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
        """A module is called inside an open forward or rollout."""
        self._recorder.busy_ns = now_ns()

    def begin_generation(self, module: int) -> Record | None:
        """A language model is asked to write."""
        if self._recorder.inside is not None:
            return None
        self._rules.before_forward(module, evaluates=True, trained=True)
        if (iteration := self._loops.iteration) is None or iteration.forward_by_hand:
            return None
        if self._samples_to_learn(maybe_shown=not iteration.fetched):
            return self._open_rollout(iteration)
        return self._open_forward(iteration)

    def begin_environment_step(self) -> Record | None:
        if self._recorder.inside or self._rollouts.by_hand or self._loops.validates_by_hand:
            return None
        self._rules.before_rollout()
        iteration = self._loops.iteration
        return iteration and self._open_rollout(iteration, with_graph=True)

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
        return self._recorder.open(Record(), schema.FORWARD, None, True)

    def _open_rollout(self, iteration: Iteration, *, with_graph: bool = False) -> Record:
        iteration.rollout, iteration.unused_batch = iteration.rollout or "unsure", False
        record = self._paused.resume_as_rollout(with_graph=with_graph)
        record = record or self._recorder.open(Record(), schema.ROLLOUT, auto=True)
        self._rollouts.note(record, self._steps.updates)
        return record
