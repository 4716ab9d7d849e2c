"""Works out iterations and validation from the order of fetches, forwards and optimizer steps.

docs/hooks.md states the rules. Each `before_` method may end an iteration and start the next.
"""

import torch

from otel_train.hooks.forwards import PausedForward
from otel_train.record.records import Failure, Iteration
from otel_train.record.structure import Structure
from otel_train.runtime.guard import warn_once

ADVICE = (
    "wrap the batches in `ot.iterations(...)`, or each update in `with ot.iteration():`. "
    "The hooks need a `torch.optim` step in the thread of the instrumented call."
)
_MAX_HELD = 1000
_MAX_BACKWARDS = 2000


class Clues:
    """What has happened so far in one iteration."""

    found = False
    """The hooks began this iteration, so it is theirs to end."""
    source: int | None = None
    """The id of the iterator that its first batch came from."""
    fetched = False
    unused_batch = False
    new_pass = False
    worked = False
    forward_by_hand = False
    evaluated: tuple[int | None, ...] = ()
    optimizers: tuple[int, ...] = ()
    stepped_twice = False


class Boundaries:
    def __init__(self, structure: Structure, paused: PausedForward, trained: set[int]) -> None:
        self.counts_epochs = True
        """False while a trainer says which epoch it is in."""
        self.started = False
        """The hooks have begun an iteration."""
        self._structure = structure
        self._paused = paused
        self._trained = trained

    def clues(self) -> Clues | None:
        """Those of the open iteration."""
        iteration = self._structure.iteration
        if iteration is None:
            return None
        if iteration.clues is None:
            iteration.clues = Clues()
        clues: Clues = iteration.clues
        return clues

    def before_fetch(self, source: int | None) -> None:
        self._paused.end()
        iteration, clues = self._structure.iteration, self.clues()
        if iteration is None or clues is None:
            self._start()
            return
        clues.forward_by_hand = False
        validates = iteration.validation is not None or not iteration.decided
        if clues.found and (iteration.stepped or (clues.worked and validates)):
            self._next(iteration)
        elif self._structure.held > _MAX_HELD:
            self.training()
        elif source is not None and clues.source not in (None, source):
            # Another loader, in mid-iteration: more of the same update, or a validation loop.
            apart = clues.worked or not torch.is_grad_enabled()
            if apart and iteration.validation is None:
                self._set_aside(iteration, clues)
                self._start()

    def after_fetch(self, *, exhausted: bool) -> None:
        iteration, clues = self._structure.iteration, self.clues()
        if iteration is not None and clues is not None:
            if not exhausted:
                clues.fetched = clues.unused_batch = True
            elif clues.found and not clues.fetched and not clues.worked:
                self._structure.discard_iteration(iteration)

    def before_forward(self, module: int | None, evaluates: bool) -> None:
        """`evaluates` says that the module with this id is in eval mode, and gets no gradient."""
        iteration, clues = self._structure.iteration, self.clues()
        if iteration is None or clues is None:
            self._start()
        elif iteration.stepped and not iteration.stepped.end_ns:
            pass  # The optimizer calls its closure.
        elif clues.found and iteration.stepped:
            led_by_fetch = clues.fetched and not clues.unused_batch and not clues.stepped_twice
            if not led_by_fetch or (evaluates and module in self._trained):
                self._next(iteration)
        elif not clues.fetched and not iteration.decided and module in clues.evaluated:
            # Without a loader, the only sign of a new batch is that the model is called again.
            self._next(iteration)
        if (clues := self.clues()) is not None:
            clues.worked = True
            if evaluates and module not in clues.evaluated:
                clues.evaluated += (module,)

    def before_backward(self) -> None:
        self._paused.end()
        iteration, clues = self._structure.iteration, self.clues()
        if iteration is None or clues is None:
            self._start()
        elif clues.found and iteration.stepped and iteration.stepped.end_ns and not clues.fetched:
            self._next(iteration)
        self.training()
        iteration, clues = self._structure.iteration, self.clues()
        if iteration is not None and clues is not None:
            clues.worked, clues.forward_by_hand = True, False
            if clues.found and iteration.backwards >= _MAX_BACKWARDS:
                warn_once("no iterations", f"found no end of an iteration: {ADVICE}")

    def before_step(self, optimizer: int | None) -> None:
        self._paused.end()
        self.training()
        if (clues := self.clues()) is not None:
            clues.worked = True
            if optimizer in clues.optimizers:
                clues.stepped_twice = True
            elif optimizer is not None:
                clues.optimizers += (optimizer,)

    def before_iteration(self) -> None:
        """The user's iteration takes over one that has only fetched, and follows any other."""
        self._paused.end()
        iteration, clues = self._structure.iteration, self.clues()
        if iteration is not None and clues is not None and clues.found:
            if not clues.worked:
                self._count_pass(iteration, clues)
                return
            self._close(iteration)
        self.leave_finished_validation()

    def before_interlude(self, *, validation: bool = False) -> None:
        """A checkpoint starts, or a validation loop that is placed by hand."""
        self._paused.end()
        iteration, clues = self._structure.iteration, self.clues()
        if iteration is not None and clues is not None and clues.found:
            if not iteration.decided and clues.worked:
                self._close(iteration)
            elif validation:
                self._set_aside(iteration, clues)
        self.leave_finished_validation()

    def before_update(self) -> None:
        """A trainer says that it is about to work on an update. It may have fetched already."""
        self._paused.end()
        iteration, clues = self._structure.iteration, self.clues()
        if iteration is None or clues is None:
            self._start()
        elif clues.found and (iteration.stepped or (clues.worked and not iteration.decided)):
            self._next(iteration)

    def after_update(self) -> None:
        """A trainer says that an update is done, maybe by an optimizer that we cannot see."""
        self.before_step(None)
        iteration, clues = self._structure.iteration, self.clues()
        if iteration is not None and clues is not None and clues.found and not iteration.stepped:
            self._close(iteration)

    def settle(self, failure: Failure | None) -> None:
        """Decide what is still in doubt."""
        self._paused.end()
        iteration, clues = self._structure.iteration, self.clues()
        if iteration is None or clues is None or not clues.found or iteration.decided:
            return
        if failure is not None and iteration.validation is None:
            self.training()
        elif failure is not None or clues.worked:
            self._structure.make_validation(iteration)
        else:
            self._structure.discard_iteration(iteration)

    def training(self) -> None:
        """The open iteration has shown that it trains."""
        iteration = self._structure.iteration
        if iteration is None or iteration.decided:
            return
        clues: Clues | None = iteration.clues
        if clues is None or not clues.found:
            return
        validation = self._structure.validation
        if validation is not None and not validation.auto:
            self._structure.release(iteration)
            return
        self._count_pass(iteration, clues)
        self._structure.make_training(iteration)
        if (merged := self.clues()) is not None:
            merged.worked |= clues.worked

    def leave_finished_validation(self) -> None:
        validation = self._structure.validation
        if validation is not None and validation.auto and self._structure.iteration is None:
            self._structure.close_validation(validation)

    def _set_aside(self, iteration: Iteration, clues: Clues) -> None:
        """Validation may follow. A batch that was only fetched may never be trained on."""
        if iteration.decided or clues.worked:
            self.training()
        else:
            self._count_pass(iteration, clues)
            self._structure.discard_iteration(iteration)

    def _count_pass(self, iteration: Iteration, clues: Clues) -> None:
        validation = self._structure.validation
        if clues.new_pass and self.counts_epochs and (validation is None or validation.auto):
            self._structure.new_epoch()
            iteration.epoch = self._structure.epoch
        clues.new_pass = False

    def _start(self) -> None:
        self.started = True
        iteration = self._structure.open_iteration(decided=False)
        iteration.auto = True
        iteration.clues = Clues()
        iteration.clues.found = True

    def _next(self, iteration: Iteration) -> None:
        self._close(iteration)
        self._start()

    def _close(self, iteration: Iteration) -> None:
        self._paused.end()
        if not iteration.decided:
            self._structure.make_validation(iteration)
        elif iteration.validation is None:
            # With accumulation, a pass can begin in mid-iteration.
            epoch = iteration.epoch
            self._count_pass(iteration, iteration.clues)
            iteration.epoch = epoch
        self._structure.close_iteration(iteration)
