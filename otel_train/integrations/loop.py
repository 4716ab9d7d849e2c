"""A trainer's loop, as its callback sees it: torch's hooks, and what the trainer adds to them."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from typing import Any, TypeVar

from otel_train.api import phases, run
from otel_train.api.decorator import hooked
from otel_train.api.phase import Phase
from otel_train.base import schema
from otel_train.base.guard import contain, contained
from otel_train.record.events.trainer import TrainerEvents
from otel_train.runtime import current

T = TypeVar("T")

_TIMERS_S = 0.5
"""The longest wait for our worker to count the latest steps."""

guarded = contained("a callback")
"""A decorator for code of ours whose faults must not reach the trainer."""


class TrainerLoop:
    """Traces a trainer from now until `stop`. Only a wrong setting raises an error."""

    def __init__(self, settings: Mapping[str, Any], *, trains: bool = True) -> None:
        """Without `trains` there is no `training_loop` span: the trainer only validates."""
        current.start(settings)
        self._hooks = ExitStack()
        self._hooks.enter_context(hooked())
        with contained("a callback"):
            from otel_train.hooks.patching import Patches

            self.patches = self._hooks.enter_context(closing(Patches()))
            """Replacements that last as long as the loop."""
        self.phase: Phase | None = None
        """What `switch` has open."""
        self.epoch: int | None = None
        self._validation: Phase | None = None
        self._batch: Phase | None = None
        self._span = phases.training_loop() if trains else None
        if self._span is not None and not _report(TrainerEvents.adopt_loop):
            self._span.start()

    @guarded
    def stop(self, error: BaseException | None = None) -> None:
        with self._hooks:
            self.end_validation(error)
            if self._span is not None:
                self._span.stop(error)
            _report(TrainerEvents.set_epoch, None)

    @guarded
    def name_modules_after(self, model: Any) -> None:
        """The trainer does not call `model`, but its parts."""
        from otel_train.hooks.torch.inspection.names import note_model

        note_model(model)

    def switch(self, phase: Phase | None, error: BaseException | None = None) -> None:
        """End the phase that the last call began, and begin this one."""
        if self.phase is not None:
            self.phase.stop(error)
        self.phase = phase and phase.start()

    def hold_fetch(self) -> None:
        """End the fetch that `switch` began. It gets a span only if `use_fetch` follows."""
        if self.phase is not None and _report(TrainerEvents.hold_fetch):
            self.phase = None
        self.switch(None)

    def use_fetch(self) -> None:
        _report(TrainerEvents.use_fetch)

    def describe_checkpoint(self, path: Any) -> None:
        """Trainers name the path only at the end."""
        if path and self.phase:
            _report(TrainerEvents.describe, self.phase.name, {schema.CHECKPOINT_PATH: path})

    @guarded
    def begin_write(self) -> Callable[[float | None], None] | None:
        """Let the open save go on in the background. Any thread may end it with the returned
        function, which takes the save's duration if the trainer knows that."""
        machine = current.threads.machine
        write = machine.checkpoints.begin_write() if machine and machine.hooked else None
        return None if write is None else lambda duration_s: write.end(duration_s=duration_s)

    def begin_update(self) -> None:
        """The trainer starts on an update, or on one of its batches."""
        _report(TrainerEvents.begin_update)

    def end_update(self, updates: int | None = None) -> None:
        """An update is done, which makes `updates` by the trainer's count."""
        _report(TrainerEvents.end_update, updates)

    def begin_validation(self) -> None:
        self.switch(None)
        self._validation = phases.validation().start()

    def begin_validation_batch(self) -> None:
        """Begin the batch's iteration, which takes over a fetch that the hooks have seen."""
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

    @guarded
    def set_step(self, updates: int) -> None:
        run.set_step(updates)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        _report(TrainerEvents.set_epoch, epoch)

    def cut_iteration(self) -> None:
        """What follows is no part of the last update."""
        _report(TrainerEvents.cut_iteration)

    @guarded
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

        if hasattr(owner, method):
            self.patches.wrap(owner, method, make)

    @guarded
    def after(self, owner: object, method: str, listener: Callable[..., None]) -> None:
        """Give `listener` the method's result, and then its arguments, if `owner` has it."""
        if hasattr(owner, method):
            self.patches.after(owner, method, listener)

    @guarded
    def time_fetches(self, iterator_class: type, counter: str) -> None:
        """Make each `next` of these iterators a fetch. `counter` is 0 at the start of a pass."""
        from otel_train.hooks.torch.loaders import time_fetches

        time_fetches(self.patches, iterator_class, counter)

    # The run's metrics

    def timers(self) -> tuple[int, dict[str, Any]] | None:
        """This rank and its summary of timers, with the last update counted."""
        if (session := current.session) is None:
            return None
        self.cut_iteration()
        session.worker.catch_up(session.metrics.meter.fold, _TIMERS_S)
        rank = session.resource.attributes.get(schema.RANK, 0)
        return rank, session.metrics.totals.statistics()

    def keep_trainer_logs(self, logs: Mapping[str, Any]) -> None:
        """The trainer's latest logs go into the summary files."""
        if current.session is not None:
            plain = {key: each for key, each in logs.items() if isinstance(each, int | float | str)}
            current.session.metrics.aggregator.trainer_logs = plain

    def write_summaries(self, folder: str | None, *, all_ranks: bool) -> None:
        if current.session is not None:
            files = current.session.metrics.files
            files.summary_dir, files.all_ranks = folder or files.summary_dir, all_ranks

    def limit_wandb(self, keys: frozenset[str]) -> None:
        if current.session and (sink := current.session.metrics.wandb):
            sink.only = keys


def _report(event: Callable[..., T], *arguments: Any) -> T | None:
    """Tell this thread's machine, unless tracing is off or its run has ended."""
    machine = current.threads.machine
    try:
        if machine is not None and machine.hooked:
            return event(machine.trainer, *arguments)
    except Exception as fault:
        contain("a callback", fault)
    return None
