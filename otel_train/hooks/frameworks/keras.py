"""Hooks for Keras 3 on torch, which has optimizers and checkpoints of its own."""

from typing import Any

from otel_train.base import schema
from otel_train.hooks.patching import Patches, unhooked
from otel_train.hooks.torch import checkpoints, resumes
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record


def install(patches: Patches) -> None:
    patches.when_imported("keras.src.optimizers.base_optimizer", _install_optimizers)
    patches.when_imported("keras.src.optimizers.loss_scale_optimizer", _install_scaler)
    patches.when_imported("keras.src.saving.saving_api", _install_saving)
    patches.when_imported("keras.src.trainers.trainer", _install_trainer)


def _install_optimizers(patches: Patches, module: Any) -> None:
    patches.time(module.BaseOptimizer, "apply", _step)
    patches.after(module.BaseOptimizer, "load_own_variables", resumes.after_load(_counters))


def _install_scaler(patches: Patches, module: Any) -> None:
    def begin(machine: LoopMachine, scaler: Any, /, *args: Any, **kwargs: Any) -> Record | None:
        return machine.begin_scaled_step(id(scaler))

    patches.time(module.LossScaleOptimizer, "apply", begin)


def _install_saving(patches: Patches, module: Any) -> None:
    save, load = schema.CHECKPOINT_SAVE, schema.CHECKPOINT_LOAD
    for function, name, position in (
        ("save_model", save, 1),
        ("save_weights", save, 1),
        ("load_model", load, 0),
        ("load_weights", load, 1),
    ):
        begin = checkpoints.by_argument(name, position, "filepath")
        patches.time(module, function, begin)


def _install_trainer(patches: Patches, module: Any) -> None:
    # It fetches a batch and calls the model to learn the shapes.
    for name in patches.either(module, "BaseTrainer", "Trainer"):
        patches.wrap(getattr(module, name), "_symbolic_build", unhooked)


def _step(machine: LoopMachine, optimizer: Any, /, *args: Any, **kwargs: Any) -> Record | None:
    resumes.before_step(machine, optimizer, _counters)
    return machine.begin_own_step(id(optimizer))


def _counters(optimizer: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
    return [optimizer._iterations.value]
