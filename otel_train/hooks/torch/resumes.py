"""These hooks read the step of a resumed run from its optimizers."""

import os
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

import torch

from otel_train.hooks.patching import Patches, threads
from otel_train.record.machine import LoopMachine
from otel_train.runtime import current

_MOST_WEIGHTS = 64
_RESTARTS = ("TORCHELASTIC_MAX_RESTARTS", "SLURM_RESTART_COUNT")


Counters = Callable[..., list[Any]]
"""Such a function returns an optimizer's counts of its updates, and reads no tensor's value."""


def install(patches: Patches) -> None:
    patches.after(torch.optim.Optimizer, "load_state_dict", after_load(_loaded_counters))


def after_load(counters: Counters) -> Callable[..., None]:
    """Return a listener for the method that loads a state. `counters` gets the same arguments."""

    def loaded(_: None, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        if (machine := threads.machine) is not None and machine.optimizers.may_be_resumed():
            found = counters(optimizer, *args, **kwargs)
            machine.optimizers.resumed(id(optimizer), found, loaded=_is_resume(machine, optimizer))

    return loaded


def _is_resume(machine: LoopMachine, optimizer: Any) -> bool:
    """Accelerate and Lightning also give a fresh optimizer its own, empty state."""
    return machine.checkpoints.loaded_from is not None or bool(getattr(optimizer, "state", None))


def before_step(machine: LoopMachine, optimizer: Any, counters: Counters | None = None) -> None:
    """Read an optimizer's count at its first step, as the hooks may have missed its load."""
    if machine.optimizers.may_be_resumed(id(optimizer)):
        found = (counters or _own_counters)(optimizer) if _run_may_go_on() else []
        machine.optimizers.resumed(id(optimizer), found)


def _run_may_go_on() -> bool:
    """Return whether this may be a resumed run. If not, earlier steps were only a warm-up."""
    named = current.session is not None and current.session.settings.run_id is not None
    return named or any(os.environ.get(name, "0").strip() not in ("", "0") for name in _RESTARTS)


def _own_counters(optimizer: Any) -> list[Any]:
    return _counters(optimizer.param_groups, optimizer.state)


def _loaded_counters(optimizer: Any, state_dict: Any) -> list[Any]:
    """Return the counters after a load, from the host if they are there.

    A fused or capturable optimizer moves them to the GPU, but the given state may still have them.
    """
    if _on_host(own := _own_counters(optimizer)):
        return own
    given = _counters(state_dict.get("param_groups", ()), state_dict.get("state", {}))
    return given if given and _on_host(given) else own


def _counters(groups: Iterable[Any], state: Mapping[Any, Any]) -> list[Any]:
    """Adam and most others count for each weight, some for each group, and SGD not at all."""
    states = [*groups, *islice(state.values(), _MOST_WEIGHTS)]
    steps = [each.get("step") for each in states if isinstance(each, dict)]
    tensors = [each for each in steps if isinstance(each, torch.Tensor) and each.numel() == 1]
    numbers = [each for each in steps if isinstance(each, int | float)]
    return [*numbers, *(each.detach().reshape(()) for each in tensors)]


def _on_host(counters: list[Any]) -> bool:
    return all(each.is_cpu for each in counters if isinstance(each, torch.Tensor))
