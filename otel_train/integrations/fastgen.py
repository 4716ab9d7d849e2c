"""Tracing for NVIDIA's FastGen, whose trainer marks only where each phase begins."""

import sys
from typing import Any

from typing_extensions import Unpack

from otel_train import schema
from otel_train.api import phases
from otel_train.integrations.base import ConfiguredCallback
from otel_train.integrations.counts import log_batch, loss_in
from otel_train.runtime import current
from otel_train.runtime.guard import contained
from otel_train.settings import SettingKeywords, check

_BRIEF = frozenset({"profiler/avg_iteration_time"})


class TelemetryCallback(ConfiguredCallback):
    """Add it to `config.trainer.callbacks`. Further keywords are settings (docs/settings.md).

    `config.trainer.logging_iter` overrides `every_n`. Without `detailed`, wandb gets the iteration
    time alone.
    """

    def __init__(
        self, every_n: int = 100, detailed: bool = True, **settings: Unpack[SettingKeywords]
    ) -> None:
        super().__init__(**settings)
        check({"log_every": every_n})
        self.every_n = every_n
        self.detailed = detailed
        self._batches_left = 0

    @classmethod
    def _framework_classes(cls) -> list[type]:
        module = sys.modules.get("fastgen.callbacks.callback")
        return [module.Callback] if module else []

    def on_optimizer_init_start(self, model: Any = None) -> None:
        self._running().switch(phases.optimizer_init())

    def on_optimizer_init_end(self, model: Any = None) -> None:
        self._running().switch(None)

    def on_load_checkpoint_start(self, model: Any = None) -> None:
        self._running().switch(phases.checkpoint_load())

    def on_load_checkpoint_end(self, model: Any = None, iteration: int = 0) -> None:
        self._running().switch(None)

    def on_train_begin(self, model: Any = None, iteration: int = 0) -> None:
        import torch

        loop = self._running()
        loop.set_step(iteration)
        loop.after(torch.autograd, "backward", self._after_backward)

    def on_training_step_begin(self, model: Any = None, iteration: int = 0) -> None:
        self._batches_left = self._configured("trainer", "grad_accum_rounds", 1)
        self._running().switch(phases.dataloading())
        self._limit_mirror()

    def on_training_accum_step_begin(self, *_: Any, **__: Any) -> None:
        self._batches_left -= 1
        self._running().switch(phases.forward())

    def on_backward_begin(
        self, model: Any, data_batch: Any, output_batch: Any, loss_dict: Any, *_: Any, **__: Any
    ) -> None:
        self._running().switch(None)
        _log(data_batch, loss_dict)
        self._running().switch(phases.backward())

    def on_optimizer_step_begin(self, model: Any = None, iteration: int = 0) -> None:
        self._running().switch(phases.optimizer_step())

    def on_training_step_end(self, *_: Any, **__: Any) -> None:
        self._running().switch(None)
        self._running().end_update()

    def on_validation_begin(self, *_: Any, **__: Any) -> None:
        self._running().begin_validation()
        self._limit_mirror()

    def on_validation_step_begin(self, *_: Any, **__: Any) -> None:
        self._running().begin_validation_batch()
        self._running().switch(phases.forward())

    def on_validation_step_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss_dict: Any, *_: Any, **__: Any
    ) -> None:
        self._running().switch(None)
        _log(data_batch, loss_dict)
        self._running().end_validation_batch()

    def on_validation_end(self, *_: Any, **__: Any) -> None:
        self._running().end_validation()

    def on_save_checkpoint_start(self, model: Any = None, iteration: int = 0) -> None:
        self._running().switch(phases.checkpoint_save())

    def on_save_checkpoint_success(
        self, model: Any = None, iteration: int = 0, path: str | None = None
    ) -> None:
        self._running().describe_checkpoint(path)

    def on_save_checkpoint_end(self, model: Any = None, iteration: int = 0) -> None:
        self._running().switch(None)

    def on_train_end(self, model: Any = None, iteration: int = 0) -> None:
        self._stop()

    def _default_window(self) -> int:
        return self.every_n

    def _after_backward(self, *_: Any, **__: Any) -> None:
        """The next batch is fetched and encoded right away, with no hook to say so."""
        import torch

        loop = self._loop
        # Activation checkpointing runs backward passes inside the backward pass.
        outermost = torch._C._current_graph_task_id() == -1
        if outermost and loop and loop.phase and loop.phase.name is schema.BACKWARD:
            loop.switch(phases.dataloading() if self._batches_left > 0 else None)

    def _limit_mirror(self) -> None:
        if not self.detailed and current.session and (mirror := current.session.metrics.mirror):
            mirror.only = _BRIEF


@contained("a callback")
def _log(batch: Any, losses: Any) -> None:
    log_batch(batch, loss_in(losses, "total_loss"))
