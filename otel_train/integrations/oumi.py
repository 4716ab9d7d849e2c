"""Tracing for Oumi, with the arguments, log keys and files of its own telemetry callback."""

import os
import sys
from typing import Any

from otel_train import schema
from otel_train.api import phases
from otel_train.integrations import huggingface
from otel_train.integrations.counts import log_batch, loss_in
from otel_train.integrations.loop import TrainerLoop
from otel_train.runtime import current
from otel_train.runtime.background import Deadline
from otel_train.runtime.guard import contained
from otel_train.settings import check

_OWN_TRAINER = "oumi.core.trainers.oumi_trainer"
_TIMERS_S = 0.5
"""The longest wait for our worker to count the latest steps."""


class TelemetryCallback(huggingface.TelemetryCallback):
    """For Oumi's own trainer, which passes no `state`, and for its Hugging Face trainers.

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

    @contained("a callback")
    def on_log(
        self, args: Any = None, state: Any = None, control: Any = None, logs: Any = None, **_: Any
    ) -> None:
        session, wanted = current.session, self._logs_timers or self._logs_temperature
        if logs is None or session is None or self._loop is None:
            return
        if wanted:
            self._loop.cut_iteration()
            session.worker.catch_up(Deadline(_TIMERS_S), session.metrics.meter.fold)
        rank = session.resource.attributes.get(schema.RANK, 0)
        if wanted and (rank == 0 or not self._rank_zero_only):
            summary = session.metrics.totals.statistics("")
            measured = dict(summary["timers"]) if self._logs_timers else {}
            if self._logs_temperature and "gpu_temperature" in summary:
                measured["gpu_temperature"] = summary["gpu_temperature"]
            for name, statistics in measured.items():
                for statistic, value in statistics.items():
                    logs[f"telemetry_rank{rank:03}_{name}_{statistic}"] = float(value)
        plain = {key: value for key, value in logs.items() if isinstance(value, int | float | str)}
        session.metrics.aggregator.trainer_logs = plain

    def _start(self, *, trains: bool) -> TrainerLoop:
        loop = super()._start(trains=trains)
        if current.session is not None:
            files = current.session.metrics.files
            files.all_ranks = not self._rank_zero_only
            files.summary_dir = self._output_dir or files.summary_dir
        return loop

    def _watch(self, loop: TrainerLoop, trainer: Any) -> None:
        if hasattr(trainer, "callback_handler"):
            super()._watch(loop, trainer)
            return

        def resumed(*_: Any, **__: Any) -> None:
            loop.set_step(trainer.state.global_step)

        @contained("a callback")
        def forwarded(model: Any, args: Any, batch: Any, output: Any) -> None:
            log_batch(batch, loss_in(output))

        resumed()
        loop.time(trainer, "_load_from_checkpoint", huggingface.loading)
        loop.after(trainer, "_load_from_checkpoint", resumed)
        loop.after(trainer, "_set_sampler_epoch", lambda _, epoch: loop.set_epoch(epoch))
        loop.time(trainer, "save_state", lambda: phases.checkpoint_save(trainer.params.output_dir))
        hook = trainer.model.register_forward_hook(forwarded, with_kwargs=True)
        loop.patches.callback(hook.remove)
