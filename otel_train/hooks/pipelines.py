"""Hooks for torch.distributed.pipelining, where each chunk of a batch is a micro-batch."""

import functools
from collections.abc import Callable
from typing import Any

from otel_train.hooks import layout
from otel_train.hooks.modules import modules
from otel_train.hooks.patching import Patches, threads
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record


def install(patches: Patches) -> None:
    patches.when_imported("torch.distributed.pipelining", _install)


def _install(patches: Patches, module: Any) -> None:
    stage = module.stage._PipelineStageBase
    patches.time(stage, "forward_one_chunk", _forward)
    # The zero-bubble schedules use autograd.grad, once for the inputs and once for the weights.
    for name in ("backward_one_chunk", "backward_weight_one_chunk"):
        patches.time(stage, name, _backward)
    for schedule in (
        module.schedules.PipelineScheduleSingle,
        module.schedules.PipelineScheduleMulti,
    ):
        patches.time(schedule, "step", _step)
        for name in ("_initialize_stage", "_initialize_stages"):
            patches.wrap(schedule, name, _without_phases)


def _step(machine: LoopMachine, /, *args: Any, **kwargs: Any) -> None:
    # A later stage fetches nothing, and begins its iteration by waiting for the one before.
    machine.begin_update()


def _forward(machine: LoopMachine, stage: Any, /, *args: Any, **kwargs: Any) -> Record | None:
    layout.from_stage(stage)
    machine.end_microbatch()
    return modules.begin_forward(machine, stage.submod)


def _backward(machine: LoopMachine, stage: Any, /, *args: Any, **kwargs: Any) -> Record | None:
    return machine.begin_backward() if stage.has_backward else None


def _without_phases(original: Callable[..., Any]) -> Callable[..., Any]:
    """A stage tries its module out to learn the shapes, which is no micro-batch."""

    @functools.wraps(original)
    def initialize(*args: Any, **kwargs: Any) -> Any:
        before = threads.machine, threads.outside_modules
        threads.machine = threads.outside_modules = None
        try:
            return original(*args, **kwargs)
        finally:
            threads.machine, threads.outside_modules = before

    return initialize
