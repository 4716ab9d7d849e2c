"""Trace PyTorch training with OpenTelemetry. Importing this starts nothing."""

from otel_train.api.decorator import instrument
from otel_train.api.notebook import report
from otel_train.api.phase import Phase
from otel_train.api.phases import (
    backward,
    checkpoint_load,
    checkpoint_save,
    dataloading,
    forward,
    iteration,
    iterations,
    optimizer_init,
    optimizer_step,
    rollout,
    span,
    training_loop,
    validation,
)
from otel_train.api.run import (
    flush,
    init,
    log,
    profile,
    set_layout,
    set_step,
    shutdown,
    span_processor,
)
from otel_train.base.settings import SettingError

__all__ = [
    "Phase",
    "SettingError",
    "backward",
    "checkpoint_load",
    "checkpoint_save",
    "dataloading",
    "flush",
    "forward",
    "init",
    "instrument",
    "iteration",
    "iterations",
    "log",
    "optimizer_init",
    "optimizer_step",
    "profile",
    "report",
    "rollout",
    "set_layout",
    "set_step",
    "shutdown",
    "span",
    "span_processor",
    "training_loop",
    "validation",
]
