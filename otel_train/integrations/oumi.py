"""Tracing for Oumi, with the arguments, log keys and files of its own telemetry callback."""

import os
import sys
from typing import Any

from otel_train.base.settings import check
from otel_train.integrations import huggingface
from otel_train.integrations.base import TrainerLoop, counts, guarded, phases

_OWN_TRAINER = "oumi.core.trainers.oumi_trainer"


class TelemetryCallback(huggingface.TelemetryCallback):
    """Traces Oumi's own trainer, which passes no `state`, and its Hugging Face trainers.

    Further keywords are settings (docs/settings.md).
    """

    def __init__(
        self,
        skip_first_steps: int = 1,
        world_process_zero_only: bool = True,
        include_timer_metrics: bool = False,
        track_gpu_temperature: bool = False,
        output_dir: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        if skip_first_steps != 1:
            settings["skip_first_steps"] = skip_first_steps
        super().__init__(**settings)
        self._rank_zero_only = world_process_zero_only
        self._logs_timers = include_timer_metrics
        self._logs_temperature = track_gpu_temperature
        self._output_dir = check({"summary_dir": output_dir}).get("summary_dir")
        if (module := sys.modules.get(_OWN_TRAINER)) is not None:
            huggingface.follow(module.Trainer, lambda trainer: trainer.callbacks)

    @guarded
    def on_log(
        self, args: Any = None, state: Any = None, control: Any = None, logs: Any = None, **_: Any
    ) -> None:
        if logs is None or self._loop is None:
            return
        if (self._logs_timers or self._logs_temperature) and (timers := self._loop.timers()):
            rank, summary = timers
            measured = dict(summary["timers"]) if self._logs_timers else {}
            if self._logs_temperature and "gpu_temperature" in summary:
                measured["gpu_temperature"] = summary["gpu_temperature"]
            if rank == 0 or not self._rank_zero_only:
                for name, statistics in measured.items():
                    for statistic, value in statistics.items():
                        logs[f"telemetry_rank{rank:03}_{name}_{statistic}"] = float(value)
        self._loop.keep_trainer_logs(logs)

    def _start(self, *, trains: bool) -> TrainerLoop:
        loop = super()._start(trains=trains)
        loop.write_summaries(self._output_dir, all_ranks=not self._rank_zero_only)
        return loop

    @guarded
    def _watch(self, loop: TrainerLoop, trainer: Any) -> None:
        if hasattr(trainer, "callback_handler"):
            super()._watch(loop, trainer)
            return

        def resumed(*_: Any, **__: Any) -> None:
            loop.set_step(trainer.state.global_step)

        @guarded
        def forwarded(model: Any, args: Any, batch: Any, output: Any) -> None:
            counts.log_batch(batch, counts.loss_in(output))

        resumed()
        loop.time(trainer, "_load_from_checkpoint", huggingface.loading)
        loop.after(trainer, "_load_from_checkpoint", resumed)
        loop.after(trainer, "_set_sampler_epoch", lambda _, epoch: loop.set_epoch(epoch))
        loop.time(trainer, "save_state", lambda: phases.checkpoint_save(trainer.params.output_dir))
        hook = trainer.model.register_forward_hook(forwarded, with_kwargs=True)
        loop.patches.callback(hook.remove)
