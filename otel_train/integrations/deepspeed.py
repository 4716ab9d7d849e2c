"""Hooks for DeepSpeed, whose engine does much of its work around torch's calls."""

import os
from typing import TYPE_CHECKING, Any

from otel_train.base import schema
from otel_train.integrations.base import argument

if TYPE_CHECKING:
    from otel_train.hooks.frameworks import Hooks


def install(hooks: "Hooks") -> None:
    hooks.when_imported("deepspeed.runtime.engine", _install_engine)
    hooks.when_imported("deepspeed.comm.torch", _install_collectives)


def _install_engine(hooks: "Hooks", module: Any) -> None:
    engine = module.DeepSpeedEngine
    hooks.phase(engine, "__init__", schema.OPTIMIZER_INIT)
    # ZeRO reduces the gradients after torch's backward, and gathers the weights after its step.
    hooks.backward(engine, "backward", argument(1, "loss"))
    # It skips the step after an overflow, but the loss that we read is not scaled.
    hooks.skippable_step(engine, "_take_model_step", scales_loss=False)
    hooks.save(engine, "save_checkpoint", _checkpoint_folder)
    hooks.save(engine, "save_16bit_model", argument(1, "save_dir"))
    hooks.load(engine, "load_checkpoint", argument(1, "load_dir"))
    hooks.resume(engine, "load_checkpoint", lambda engine, /, *_, **__: engine.global_steps)


def _install_collectives(hooks: "Hooks", module: Any) -> None:
    """DeepSpeed keeps torch's functions for these two from its set-up, which may be before ours."""
    for name in ("all_gather_into_tensor", "reduce_scatter_tensor"):
        hooks.collective(module.TorchBackend, name)


def _checkpoint_folder(engine: Any, /, save_dir: Any, tag: Any = None, *_: Any, **__: Any) -> Any:
    return os.path.join(save_dir, f"global_step{engine.global_steps}" if tag is None else str(tag))
