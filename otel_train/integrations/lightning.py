"""Tracing for Lightning's `Trainer`."""

import importlib.util
import sys
from typing import Any

import wrapt

from otel_train.integrations.base import Callback, Launch, TrainerLoop, counts, guarded, phases

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_FETCHER = "_PrefetchDataFetcher"


class TelemetryCallback(Callback):
    """Pass it in `Trainer(callbacks=[...])`. Keywords are settings (docs/settings.md).

    It traces `fit` and `validate`, from `lightning` or from `pytorch_lightning`.
    """

    _updates = 0

    @classmethod
    def _framework_classes(cls) -> list[type]:
        if loaded := [sys.modules[name].Callback for name in PACKAGES if name in sys.modules]:
            return loaded
        for name in PACKAGES:
            if importlib.util.find_spec(name.partition(".")[0]):
                return [importlib.import_module(name).Callback]
        raise ImportError("this callback needs `pip install lightning`")

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stop()
        if stage not in ("fit", "validate"):
            return
        self._loop = loop = TrainerLoop(self._settings, trains=stage == "fit")
        loop.time(
            trainer, "save_checkpoint", lambda filepath, *_, **__: phases.checkpoint_save(filepath)
        )
        # One fetch for a batch of several loaders, and for iterables that are no DataLoader.
        for name in PACKAGES:
            if fetcher := getattr(sys.modules.get(f"{name}.loops.fetchers"), _FETCHER, None):
                loop.time_fetches(fetcher, "fetched")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop(exception)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._updates = trainer.global_step
        if self._loop is not None:
            self._loop.name_modules_after(pl_module)
            self._loop.set_step(self._updates)
            # After a resume in mid-epoch, there is no on_train_epoch_start.
            self._loop.set_epoch(trainer.current_epoch)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._loop is not None:
            self._loop.set_epoch(trainer.current_epoch)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._loop is not None:
            self._loop.cut_iteration()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if self._loop is not None:
            self._loop.begin_update()

    @guarded
    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._loop is None:
            return
        counts.log_batch(batch, counts.loss_in(outputs, shares=trainer.accumulate_grad_batches))
        if trainer.global_step != self._updates:
            self._updates = trainer.global_step
            self._loop.end_update(self._updates)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._loop is not None:
            self._loop.begin_validation()

    def on_validation_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if self._loop is not None:
            self._loop.begin_validation_batch()

    @guarded
    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        if self._loop is not None:
            counts.log_batch(batch, counts.loss_in(outputs))
            self._loop.end_validation_batch()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._loop is not None:
            self._loop.end_validation()


def attach(launch: Launch) -> None:
    for package in PACKAGES:
        connector = f"{package}.trainer.connectors.callback_connector"
        launch.when_imported(connector, _attach_to_every_trainer)


def _attach_to_every_trainer(module: Any) -> None:
    def with_ours(original: Any, connector: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        _add_callback(connector)

    wrapt.wrap_function_wrapper(module, "_CallbackConnector._attach_model_callbacks", with_ours)


@guarded
def _add_callback(connector: Any) -> None:
    callbacks = connector.trainer.callbacks
    if not any(isinstance(each, TelemetryCallback) for each in callbacks):
        callbacks.insert(0, TelemetryCallback())
