"""Tracing for NVIDIA's FastGen, whose trainer marks only where each phase begins."""

import sys
from typing import Any

from typing_extensions import Unpack

from otel_train.base import schema
from otel_train.base.settings import SettingKeywords, check
from otel_train.integrations.base import counts, guarded, phases
from otel_train.integrations.configured import ConfiguredCallback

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

    def on_train_begin(self, model: Any = None, iteration: int = 0) -> None:
        import torch

        loop = self._running()
        loop.set_step(iteration)
        loop.after(torch.autograd, "backward", self._after_backward)

    def on_training_step_begin(self, model: Any = None, iteration: int = 0) -> None:
        self._batches_left = self._configured("trainer", "grad_accum_rounds", 1)
        self._running().switch(phases.dataloading())
        self._limit_wandb()

    def on_training_accum_step_begin(self, *_: Any, **__: Any) -> None:
        self._batches_left -= 1
        self._running().switch(phases.forward())

    def on_backward_begin(
        self, model: Any, data_batch: Any, output_batch: Any, loss_dict: Any, *_: Any, **__: Any
    ) -> None:
        self._running().switch(None)
        self._log(data_batch, output_batch, loss_dict)
        self._running().switch(phases.backward())

    def on_optimizer_step_begin(self, model: Any = None, iteration: int = 0) -> None:
        self._running().switch(phases.optimizer_step())

    def on_validation_begin(self, *_: Any, **__: Any) -> None:
        self._running().begin_validation()
        self._limit_wandb()

    on_validation_step_begin = ConfiguredCallback._begin_validation_batch

    def on_save_checkpoint_start(self, model: Any = None, iteration: int = 0) -> None:
        self._running().switch(phases.checkpoint_save())

    def on_save_checkpoint_success(
        self, model: Any = None, iteration: int = 0, path: str | None = None
    ) -> None:
        self._running().describe_checkpoint(path)

    def _after_backward(self, *_: Any, **__: Any) -> None:
        """The next batch is fetched and encoded right away, with no hook to say so."""
        import torch

        loop = self._loop
        # Activation checkpointing runs backward passes inside the backward pass.
        outermost = torch._C._current_graph_task_id() == -1
        if outermost and loop and loop.phase and loop.phase.name is schema.BACKWARD:
            loop.switch(phases.dataloading() if self._batches_left > 0 else None)

    def _limit_wandb(self) -> None:
        if not self.detailed:
            self._running().limit_wandb(_BRIEF)

    @guarded
    def _log(self, batch: Any, output: Any, loss_dict: Any, *_: Any, **__: Any) -> None:
        counts.log_batch(batch, counts.loss_in(loss_dict, "total_loss"))
