"""Hooks for the steps of Gymnasium's environments."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from otel_train.hooks.frameworks import Hooks


def install(hooks: "Hooks") -> None:
    hooks.when_imported("gymnasium", _install)


def _install(hooks: "Hooks", module: Any) -> None:
    # Each environment has a `step` of its own, but `gymnasium.make` always puts wrappers around it.
    for owner in (module.Wrapper, module.vector.SyncVectorEnv, module.vector.AsyncVectorEnv):
        hooks.environment_step(owner, "step")
