"""These hooks report each chunk in torch.distributed.pipelining as a micro-batch."""

from typing import Any

from otel_train.hooks.patching import Patches, unhooked
from otel_train.hooks.torch import layout
from otel_train.hooks.torch.modules import modules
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
        # A stage tries its module out to learn the shapes, which is no micro-batch.
        for name in patches.either(schedule, "_initialize_stage", "_initialize_stages"):
            patches.wrap(schedule, name, unhooked)


def _step(machine: LoopMachine, /, *args: Any, **kwargs: Any) -> None:
    # A later stage fetches nothing, and begins its iteration by waiting for the one before.
    machine.trainer.begin_update()


def _forward(machine: LoopMachine, stage: Any, /, *args: Any, **kwargs: Any) -> Record | None:
    layout.from_stage(stage)
    machine.forwards.end_microbatch()
    return modules.begin_forward(machine, stage.submod)


def _backward(machine: LoopMachine, stage: Any, /, *args: Any, **kwargs: Any) -> Record | None:
    return machine.backwards.begin() if stage.has_backward else None
