"""Tracing for Hugging Face's `Trainer`, and the trainers that are built on it."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from otel_train.base.settings import SettingKeywords
from otel_train.integrations import trl
from otel_train.integrations.base import (
    Callback,
    Launch,
    TrainerLoop,
    argument,
    counts,
    guarded,
    phases,
)

if TYPE_CHECKING:
    from otel_train.hooks.frameworks import Hooks

_followed: set[type] = set()
_for_every_trainer = False


class TelemetryCallback(Callback):
    """Pass it in `Trainer(callbacks=[...])`. Keywords are settings (docs/settings.md).

    The trainer tells its callbacks nothing of batches, exceptions, or the start of an evaluation
    or a checkpoint. So making one wraps `Trainer.train` and `Trainer.evaluate`, which changes
    nothing for a trainer that does not have it.
    """

    def __init__(self, **settings: Unpack[SettingKeywords]) -> None:
        super().__init__(**settings)
        from transformers import Trainer

        follow(Trainer, _callbacks)

    @classmethod
    def _framework_classes(cls) -> list[type]:
        try:
            from transformers import TrainerCallback
        except ImportError as error:
            raise ImportError("this callback needs `pip install transformers[torch]`") from error
        return [TrainerCallback]

    def on_train_begin(
        self, args: Any = None, state: Any = None, control: Any = None, **_: Any
    ) -> None:
        loop = self._running()
        if state is not None:
            loop.set_step(state.global_step)

    def on_epoch_begin(
        self, args: Any = None, state: Any = None, control: Any = None, **_: Any
    ) -> None:
        if state is not None and state.epoch is not None:
            # With a dataset of unknown length, the trainer's own count lags behind.
            loop = self._running()
            loop.set_epoch(int(state.epoch) if loop.epoch is None else loop.epoch + 1)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._running().begin_update()

    def on_step_end(
        self, args: Any = None, state: Any = None, control: Any = None, **_: Any
    ) -> None:
        self._running().end_update(state.global_step if state else None)

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        if self._loop is not None:
            self._loop.cut_iteration()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._stop()

    def _running(self) -> TrainerLoop:
        """The loop, which starts here if the trainer's `train` is none that we have wrapped."""
        if self._loop is None:
            self._loop = self._start(trains=True)
        return self._loop

    def _start(self, *, trains: bool) -> TrainerLoop:
        return TrainerLoop(self._settings, trains=trains)

    @contextmanager
    def _around(self, trainer: Any, *, trains: bool) -> Iterator[None]:
        if self._loop is not None:
            yield
            return
        self._loop = loop = self._start(trains=trains)
        try:
            self._watch(loop, trainer)
            yield
        except BaseException as error:
            self._stop(error)
            raise
        self._stop()

    @guarded
    def _watch(self, loop: TrainerLoop, trainer: Any) -> None:
        batches = trl.Batches(loop, trainer)

        def trained(loss: Any, model: Any, inputs: Any, *_: Any, **__: Any) -> None:
            shares = getattr(trainer, "current_gradient_accumulation_steps", None)
            shares = shares or trainer.args.gradient_accumulation_steps
            counts.log_batch(inputs, counts.loss_in(loss, shares=shares), **batches.counts(inputs))

        def predicted(outputs: Any, model: Any, inputs: Any, *_: Any, **__: Any) -> None:
            counts.log_batch(inputs, counts.loss_in(outputs[0]), **batches.counts(inputs))

        def saving(model: Any, trial: Any, *_: Any, **__: Any) -> Any:
            folder = f"checkpoint-{trainer.state.global_step}"
            return phases.checkpoint_save(os.path.join(trainer._get_output_dir(trial), folder))

        loop.after(trainer, "training_step", trained)
        loop.after(trainer, "prediction_step", predicted)
        loop.time(trainer, "_save_checkpoint", saving)
        loop.time(trainer, "_load_from_checkpoint", loading)
        loop.time(trainer, "_load_optimizer_and_scheduler", loading)


def loading(folder: Any = None, *_: Any, **__: Any) -> AbstractContextManager[Any]:
    """The trainer also calls its loading methods when there is nothing to resume from."""
    return phases.checkpoint_load(folder) if folder else nullcontext()


def install(hooks: "Hooks") -> None:
    hooks.when_imported("transformers.generation.utils", _install_generation)
    hooks.when_imported("transformers.modeling_utils", _install_models)
    hooks.when_imported("transformers.trainer", _install_trainer)


def _install_generation(hooks: "Hooks", module: Any) -> None:
    hooks.generation(module.GenerationMixin, "generate")


def _install_models(hooks: "Hooks", module: Any) -> None:
    # A model's folder often also holds the folders of earlier checkpoints.
    folder = argument(1, "save_directory")
    hooks.save(module.PreTrainedModel, "save_pretrained", folder, nested=False)


def _install_trainer(hooks: "Hooks", module: Any) -> None:
    def folder(trainer: Any, /, output_dir: Any = None, *_: Any, **__: Any) -> Any:
        return output_dir or trainer.args.output_dir

    hooks.save(module.Trainer, "save_model", folder, nested=False)


def attach(launch: Launch) -> None:
    launch.when_imported("transformers.trainer", _attach_to_every_trainer)


def _attach_to_every_trainer(module: Any) -> None:
    global _for_every_trainer
    _for_every_trainer = True
    follow(module.Trainer, _callbacks)


def follow(trainer_class: type, callbacks: Callable[[Any], list[Any]]) -> None:
    """Wrap `train` and `evaluate`, for the trainers that have ours among their `callbacks`."""
    if trainer_class not in _followed:
        _followed.add(trainer_class)
        for name in ("train", "evaluate"):
            entry = _entry(getattr(trainer_class, name), callbacks, trains=name == "train")
            setattr(trainer_class, name, entry)


def _callbacks(trainer: Any) -> list[Any]:
    callbacks: list[Any] = trainer.callback_handler.callbacks
    if _for_every_trainer and not any(isinstance(each, TelemetryCallback) for each in callbacks):
        trainer.add_callback(TelemetryCallback())
    return callbacks


def _entry(
    original: Callable[..., Any], callbacks: Callable[[Any], list[Any]], *, trains: bool
) -> Callable[..., Any]:
    @guarded
    def find(trainer: Any) -> TelemetryCallback | None:
        return next((c for c in callbacks(trainer) if isinstance(c, TelemetryCallback)), None)

    @functools.wraps(original)
    def entry(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as blocks:
            if (ours := find(trainer)) is not None:
                blocks.enter_context(ours._around(trainer, trains=trains))
                if not trains:
                    blocks.enter_context(phases.validation())
            return original(trainer, *args, **kwargs)

    return entry
