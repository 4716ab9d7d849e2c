"""The hooks report backward passes, and ask after each what the loop still lacks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from otel_train.base import schema
from otel_train.record.forwards import PausedForward
from otel_train.record.graphs import Graphs
from otel_train.record.loops import OpenLoops
from otel_train.record.recorder import Recorder
from otel_train.record.records import Record, now_ns
from otel_train.record.rules import MAX_BACKWARDS, LoopRules
from otel_train.record.updates import Updates

_SHORTEST_WAIT_NS = 200_000


@dataclass(slots=True, eq=False, repr=False)
class BackwardEvents:
    _recorder: Recorder
    _loops: OpenLoops
    _rules: LoopRules
    _paused: PausedForward
    _updates: Updates
    _graphs: Graphs

    def begin(self, loss: Any = None) -> Record | None:
        """A backward pass begins, at `loss` if that is given: a plain tensor with one number."""
        recorder, stack = self._recorder, self._recorder.stack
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
        if self._recorder.inside is not None or self._loops.iteration is None:
            return None
        self._paused.end()
        return self._recorder.open(Record(), schema.BACKWARD, auto=True)

    def end_with_wait(self, backward: Record, wait: Record, error: BaseException | None) -> None:
        """A backward pass ends, together with its wait for the gradients."""
        if not self._recorder.clock.is_sharing:
            self._recorder.clock.with_shared_event(self.end_with_wait, backward, wait, error)
        else:
            self._rules.end(wait, error)
            self._rules.end(backward, error)

    def end_inner_wait(self, wait: Record) -> None:
        """An inner backward pass ends, in which DDP may have waited for the gradients."""
        # On a GPU, only the device's times will show whether it has.
        wait.suppressed = wait.start_mark is None and now_ns() - wait.start_ns < _SHORTEST_WAIT_NS
        self._rules.end(wait)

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

    def watch_weights(self, moved: Callable[[], bool]) -> None:
        """A backward pass has ended. From now on, `moved` says if an update has followed."""
        self._updates.weights_moved = moved
