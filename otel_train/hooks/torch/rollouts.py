"""These hooks report rollouts: a language model's `generate`, and Gymnasium's steps."""

from typing import Any

from torch.utils.data import DataLoader

from otel_train.hooks.patching import Patches
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record


def install(patches: Patches) -> None:
    patches.time(DataLoader, "__init__", lambda machine, /, *_, **__: machine.loader_made())
    patches.when_imported("transformers.generation.utils", _install_transformers)
    patches.when_imported("gymnasium", _install_gymnasium)


def _install_transformers(patches: Patches, module: Any) -> None:
    def begin(machine: LoopMachine, model: Any, /, *args: Any, **kwargs: Any) -> Record | None:
        return machine.begin_generation(id(model))

    patches.time(module.GenerationMixin, "generate", begin)


def _install_gymnasium(patches: Patches, module: Any) -> None:
    # Each environment has a `step` of its own, but `gymnasium.make` always puts wrappers around it.
    for owner in (module.Wrapper, module.vector.SyncVectorEnv, module.vector.AsyncVectorEnv):
        patches.time(owner, "step", lambda machine, /, *_, **__: machine.begin_environment_step())
