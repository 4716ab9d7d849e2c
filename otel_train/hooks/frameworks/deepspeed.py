"""Hooks for DeepSpeed, whose engine does much of its work around torch's calls."""

import os
from typing import Any

from otel_train.base import schema
from otel_train.hooks.patching import Patches, threads
from otel_train.hooks.torch import checkpoints, distributed, training
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record

_SAVE, _LOAD = schema.CHECKPOINT_SAVE, schema.CHECKPOINT_LOAD


def install(patches: Patches) -> None:
    patches.when_imported("deepspeed.runtime.engine", _install_engine)
    patches.when_imported("deepspeed.comm.torch", _install_collectives)


def _install_engine(patches: Patches, module: Any) -> None:
    engine = module.DeepSpeedEngine
    patches.time(engine, "__init__", lambda m, /, *_, **__: m.begin(schema.OPTIMIZER_INIT))
    # ZeRO reduces the gradients after torch's backward, and gathers the weights after its step.
    patches.time(engine, "backward", _backward)
    patches.time(engine, "_take_model_step", _step)
    patches.time(engine, "save_checkpoint", _save)
    patches.time(engine, "save_16bit_model", checkpoints.by_argument(_SAVE, 1, "save_dir"))
    patches.time(engine, "load_checkpoint", checkpoints.by_argument(_LOAD, 1, "load_dir"))
    patches.after(engine, "load_checkpoint", _loaded)


def _install_collectives(patches: Patches, module: Any) -> None:
    """It keeps torch's functions for these two from when it was set up, which may be before us."""
    for name in ("all_gather_into_tensor", "reduce_scatter_tensor"):
        distributed.time_collective(patches, module.TorchBackend, name)


def _backward(
    machine: LoopMachine, _: Any, /, loss: Any, *args: Any, **kwargs: Any
) -> Record | None:
    return training.begin_backward(machine, loss)


def _step(machine: LoopMachine, engine: Any, /, *args: Any, **kwargs: Any) -> Record | None:
    # It skips the step after an overflow, but the loss that we read is not scaled.
    return machine.begin_scaled_step(id(engine), scales=False)


def _save(
    machine: LoopMachine, engine: Any, /, save_dir: Any, tag: Any = None, *_: Any, **__: Any
) -> Record | None:
    folder = f"global_step{engine.global_steps}" if tag is None else str(tag)
    return checkpoints.begin(machine, _SAVE, os.path.join(save_dir, folder))


def _loaded(_: Any, engine: Any, /, *args: Any, **kwargs: Any) -> None:
    if (machine := threads.machine) is not None and machine.may_be_resumed():
        machine.set_step(engine.global_steps)
