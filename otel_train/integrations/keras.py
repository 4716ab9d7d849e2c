"""Hooks for Keras 3 on torch, which has optimizers and checkpoints of its own."""

from typing import TYPE_CHECKING, Any

from otel_train.integrations.base import argument

if TYPE_CHECKING:
    from otel_train.hooks.frameworks import Hooks


def install(hooks: "Hooks") -> None:
    hooks.when_imported("keras.src.optimizers.base_optimizer", _install_optimizers)
    hooks.when_imported("keras.src.optimizers.loss_scale_optimizer", _install_scaler)
    hooks.when_imported("keras.src.saving.saving_api", _install_saving)
    hooks.when_imported("keras.src.trainers.trainer", _install_trainer)


def _install_optimizers(hooks: "Hooks", module: Any) -> None:
    hooks.optimizer_step(module.BaseOptimizer, "apply", _counters)
    hooks.optimizer_load(module.BaseOptimizer, "load_own_variables", _counters)


def _install_scaler(hooks: "Hooks", module: Any) -> None:
    hooks.skippable_step(module.LossScaleOptimizer, "apply", scales_loss=True)


def _install_saving(hooks: "Hooks", module: Any) -> None:
    hooks.save(module, "save_model", argument(1, "filepath"))
    hooks.save(module, "save_weights", argument(1, "filepath"))
    hooks.load(module, "load_model", argument(0, "filepath"))
    hooks.load(module, "load_weights", argument(1, "filepath"))


def _install_trainer(hooks: "Hooks", module: Any) -> None:
    # It fetches a batch and calls the model to learn the shapes.
    for name in hooks.either(module, "BaseTrainer", "Trainer"):
        hooks.ignore(getattr(module, name), "_symbolic_build")


def _counters(optimizer: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
    return [optimizer._iterations.value]
