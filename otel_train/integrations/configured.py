"""Holds the base class that the callbacks of Cosmos and FastGen share."""

from typing import Any

from otel_train.integrations.base import Callback, TrainerLoop, phases


class ConfiguredCallback(Callback):
    """A callback for a trainer that hands it a `config`, and calls every hook."""

    config: Any = None
    every_n: int | None = None
    """The metrics window, if the config names none."""

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return _ignore

    def on_optimizer_init_start(self, model: Any = None) -> None:
        self._running().switch(phases.optimizer_init())

    def on_load_checkpoint_start(self, model: Any = None) -> None:
        self._running().switch(phases.checkpoint_load())

    def on_training_step_end(self, *_: Any, **__: Any) -> None:
        # One of Cosmos's checkpointers never says that its save has ended.
        self._end_phase()
        self._running().end_update()

    def on_validation_step_end(
        self, model: Any, data_batch: Any, output_batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._end_phase()
        self._log(data_batch, output_batch, *args, **kwargs)
        self._running().end_validation_batch()

    def on_validation_end(self, *_: Any, **__: Any) -> None:
        self._running().end_validation()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._stop()

    def _end_phase(self, *_: Any, **__: Any) -> None:
        self._running().switch(None)

    on_optimizer_init_end = on_load_checkpoint_end = on_save_checkpoint_end = _end_phase

    def _begin_validation_batch(self, *_: Any, **__: Any) -> None:
        self._running().begin_validation_batch()
        self._running().switch(phases.forward())

    def _log(self, batch: Any, output: Any, *args: Any, **kwargs: Any) -> None:
        """Log a batch. The trainer passes its loss next."""
        raise NotImplementedError

    def _configured(self, section: str, name: str, default: Any = None) -> Any:
        return getattr(getattr(self.config, section, None), name, default)

    def _running(self) -> TrainerLoop:
        """Optimizers are made and checkpoints read before training is said to start."""
        if self._loop is None:
            log_every = self._configured("trainer", "logging_iter") or self.every_n
            self._loop = TrainerLoop({"log_every": log_every} | self._settings)
        return self._loop


def _ignore(*args: Any, **kwargs: Any) -> None:
    """Stands for the hooks that have nothing to tell us."""
