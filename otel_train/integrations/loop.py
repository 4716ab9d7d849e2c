"""A trainer's loop, as its callback sees it: torch's hooks, and what the trainer adds to them."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any

from otel_train import schema
from otel_train.api import phases, run
from otel_train.api.decorator import hooked
from otel_train.api.phase import Phase
from otel_train.record.records import Record
from otel_train.runtime import current
from otel_train.runtime.guard import contained

if TYPE_CHECKING:
    from otel_train.hooks.finder import Finder


class TrainerLoop:
    """Runs from its making until `stop`. Only a wrong setting raises."""

    def __init__(self, settings: Mapping[str, Any], *, trains: bool = True) -> None:
        """Without `trains` there is no `training_loop` span: the trainer only validates."""
        current.start(settings)
        self._hooks = ExitStack()
        self._hooks.enter_context(hooked())
        with contained("a callback"):
            from otel_train.hooks.patching import Patches

            self.patches = self._hooks.enter_context(Patches())
            """Replacements that last as long as the loop."""
        self.phase: Phase | None = None
        """What `switch` has open."""
        self.epoch: int | None = None
        self._validation: Phase | None = None
        self._batch: Phase | None = None
        self._span = phases.training_loop() if trains else None
        if self._span is not None and not _adopt_loop():
            self._span.start()

    @contained("a callback")
    def stop(self, error: BaseException | None = None) -> None:
        with self._hooks:
            self.end_validation(error)
            if self._span is not None:
                self._span.stop(error)
            if (finder := _finder()) is not None:
                finder.boundaries.counts_epochs = True

    def switch(self, phase: Phase | None, error: BaseException | None = None) -> None:
        """End the phase that the last call began, and begin this one."""
        if self.phase is not None:
            self.phase.stop(error)
        self.phase = phase and phase.start()

    def hold_phase(self) -> Record | None:
        """End the phase that `switch` began. It gets a span only if its record is published."""
        structure = current.threads.structure
        with contained("a callback"):
            if self.phase and structure and structure.recorder.stack[-1].name is self.phase.name:
                self.phase, record = None, structure.recorder.stack[-1]
                structure.recorder.pause(record)
                return record
        self.switch(None)
        return None

    @contained("a callback")
    def describe_checkpoint(self, path: Any) -> None:
        """Trainers name the path only at the end."""
        structure, phase = current.threads.structure, self.phase
        if path and phase and structure and (record := structure.recorder.innermost(phase.name)):
            structure.recorder.describe(record, {schema.CHECKPOINT_PATH: path})

    @contained("a callback")
    def begin_update(self) -> None:
        """The trainer starts on an update, or on one of its batches."""
        if (finder := _finder()) is not None:
            finder.begin_update()

    @contained("a callback")
    def end_update(self, updates: int | None = None) -> None:
        """An update is done, which makes `updates` by the trainer's count."""
        if (finder := _finder()) is not None:
            finder.end_update()
            if updates is not None:
                finder.structure.set_step(updates)

    def begin_validation(self) -> None:
        self.switch(None)
        self._validation = phases.validation().start()

    def begin_validation_batch(self) -> None:
        """Its iteration takes over the fetch, if the hooks have seen one."""
        self._batch = phases.iteration().start()

    def end_validation_batch(self, error: BaseException | None = None) -> None:
        self.switch(None, error)
        batch, self._batch = self._batch, None
        if batch is not None:
            batch.stop(error)

    def end_validation(self, error: BaseException | None = None) -> None:
        self.end_validation_batch(error)
        validation, self._validation = self._validation, None
        if validation is not None:
            validation.stop(error)

    @contained("a callback")
    def set_step(self, updates: int) -> None:
        run.set_step(updates)

    @contained("a callback")
    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        if (finder := _finder()) is not None:
            finder.boundaries.counts_epochs = False
            structure = finder.structure
            structure.epoch = epoch
            if structure.iteration is not None and not structure.iteration.decided:
                structure.iteration.epoch = structure.epoch

    @contained("a callback")
    def cut_iteration(self) -> None:
        """What follows is no part of the last update."""
        if (finder := _finder()) is not None:
            finder.paused.end()
            finder.structure.cut_iteration()

    @contained("a callback")
    def time(
        self, owner: object, method: str, phase: Callable[..., AbstractContextManager[Any]]
    ) -> None:
        """Put the method in the phase that `phase` makes of its arguments, if `owner` has it."""

        def make(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            def timed(*args: Any, **kwargs: Any) -> Any:
                with ExitStack() as span:
                    with contained("a callback"):
                        span.enter_context(phase(*args, **kwargs))
                    return original(*args, **kwargs)

            return timed

        self.patches.wrap(owner, method, make)

    @contained("a callback")
    def after(self, owner: object, method: str, listener: Callable[..., None]) -> None:
        """Give `listener` the method's result, and then its arguments, if `owner` has it."""

        def make(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            def followed(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                with contained("a callback"):
                    listener(result, *args, **kwargs)
                return result

            return followed

        self.patches.wrap(owner, method, make)


def _finder() -> "Finder | None":
    from otel_train.hooks.patching import threads

    finder = threads.finder
    return finder if finder is not None and finder.structure is current.threads.structure else None


def _adopt_loop() -> bool:
    """Under `otel-train run`, the loop has begun already if the script has made an optimizer."""
    with contained("a callback"):
        finder = _finder()
        window = finder.structure.window if finder else None
        if finder and window and window.auto and not window.loop.iterations:
            finder.end_validation()
            window.auto = False
            return True
    return False
