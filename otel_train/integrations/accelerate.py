"""Hooks for Accelerate's loaders and checkpoints."""

from typing import TYPE_CHECKING, Any

from otel_train.integrations.base import argument

if TYPE_CHECKING:
    from otel_train.hooks.frameworks import Hooks


def install(hooks: "Hooks") -> None:
    hooks.when_imported("accelerate.data_loader", _install_loaders)
    hooks.when_imported("accelerate.accelerator", _install_checkpoints)


def _install_loaders(hooks: "Hooks", module: Any) -> None:
    # They read one batch ahead, move it to the device, and may receive it from rank 0.
    for name in ("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader"):
        hooks.batches(getattr(module, name), "__iter__")


def _install_checkpoints(hooks: "Hooks", module: Any) -> None:
    hooks.save(module.Accelerator, "save_state", argument(1, "output_dir"))
    hooks.load(module.Accelerator, "load_state", argument(1, "input_dir"))
