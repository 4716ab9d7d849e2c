"""Tracing for the trainer of NVIDIA's Cosmos models (`ImaginaireTrainer`)."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from typing_extensions import Unpack

from otel_train.base import schema
from otel_train.base.settings import SettingKeywords
from otel_train.integrations.base import counts, guarded, phases
from otel_train.integrations.configured import ConfiguredCallback

_MAX_WRITES = 8


class TelemetryCallback(ConfiguredCallback):
    """Add it to `config.trainer.callbacks`. Keywords are settings (docs/settings.md)."""

    def __init__(self, **settings: Unpack[SettingKeywords]) -> None:
        super().__init__(**settings)
        self._writes: dict[int, Callable[[float | None], None]] = {}
        """For each save that goes on in the background, the function that ends its span."""

    @classmethod
    def _framework_classes(cls) -> list[type]:
        # Each Cosmos repository has the trainer in a package of its own.
        names = [name for name in list(sys.modules) if name.endswith("utils.callback")]
        modules = [sys.modules[name] for name in names]
        return list({m.Callback: None for m in modules if hasattr(m, "CallBackGroup")})

    def on_load_checkpoint_end(
        self, model: Any = None, iteration: int = 0, checkpoint_path: Any = None
    ) -> None:
        self._running().describe_checkpoint(checkpoint_path)
        self._running().switch(None)

    def on_train_start(self, model: Any = None, iteration: int = 0) -> None:
        self._running().set_step(iteration)

    def on_before_dataloading(self, iteration: int = 0) -> None:
        self._running().switch(phases.dataloading())

    def on_after_dataloading(self, iteration: int = 0) -> None:
        # It also follows the fetch that ends an epoch, or training. Those get no span.
        self._running().hold_fetch()

    def on_training_step_batch_start(self, *_: Any, **__: Any) -> None:
        self._running().use_fetch()

    def on_before_forward(self, iteration: int = 0) -> None:
        self._running().use_fetch()
        self._running().switch(phases.forward())

    def on_before_backward(self, *_: Any, **__: Any) -> None:
        self._running().switch(phases.backward())

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._running().switch(phases.optimizer_step())

    on_after_forward = on_after_backward = on_before_zero_grad = ConfiguredCallback._end_phase

    def on_training_step_batch_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss: Any, iteration: int = 0
    ) -> None:
        self._log(data_batch, output_batch, loss)

    def on_validation_start(self, *_: Any, **__: Any) -> None:
        self._running().begin_validation()

    on_validation_step_start = ConfiguredCallback._begin_validation_batch

    def on_save_checkpoint_start(self, model: Any = None, iteration: int = 0) -> None:
        # With no `type`, the checkpointer is the plain one, which writes in a thread.
        threaded = self._configured("checkpoint", "type", "unknown") is None
        later = threaded or self._configured("checkpoint", "dcp_async_mode_enabled")
        interval = self._configured("checkpoint", "save_iter")
        attributes = {} if interval is None else {schema.CHECKPOINT_INTERVAL: interval}
        self._running().switch(
            phases.checkpoint_save(mode="async" if later else "sync", **attributes)
        )
        if later and (end := self._running().begin_write()) is not None:
            # Ranks that write nothing hear of no success.
            for stale in list(self._writes)[:-_MAX_WRITES]:
                self._writes.pop(stale, None)
            self._writes[iteration] = end

    @guarded
    def on_save_checkpoint_success(self, iteration: int = 0, elapsed_time: float = 0) -> None:
        """This can come from the writer's thread, or as late as the next save."""
        if (end := self._writes.pop(iteration, None)) is not None:
            end(elapsed_time or None)

    def on_app_end(self) -> None:
        self._stop()

    @guarded
    def _log(self, batch: Any, output: Any, loss: Any, *_: Any, **__: Any) -> None:
        """A model may give the mean, least and greatest number of tokens in its samples."""
        output = output if isinstance(output, Mapping) else {}
        samples = counts.count_samples(batch) or 1
        known: dict[str, Any] = {}
        for ours, theirs in (("tokens", "real"), ("assistant_tokens", "assistant")):
            if (mean := output.get(f"avg_num_{theirs}_tokens")) is not None:
                known |= {ours: mean * samples, "samples": samples}
        for extreme in ("min", "max"):
            if (length := output.get(f"{extreme}_num_real_tokens")) is not None:
                known[f"{extreme}_tokens"] = length
        counts.log_batch(batch, counts.loss_in(loss), **known)
