"""Reads the step of a resumed run off its optimizers."""

import os
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch

from otel_train.hooks.patching import Patches, threads
from otel_train.record.machine import LoopMachine
from otel_train.runtime import current

_MOST_WEIGHTS = 64
_RESTARTS = ("TORCHELASTIC_MAX_RESTARTS", "SLURM_RESTART_COUNT")


Count = Callable[[Any], int | None]
"""Returns the updates that an optimizer has made, by its state."""


def install(patches: Patches) -> None:
    patches.after(torch.optim.Optimizer, "load_state_dict", after_load(_updates))


def after_load(count: Count) -> Callable[..., None]:
    """Return a listener for the method that loads an optimizer's state."""

    def loaded(_: None, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        if (machine := threads.machine) is not None and machine.may_be_resumed():
            machine.resumed(id(optimizer), count(optimizer))

    return loaded


def before_step(machine: LoopMachine, optimizer: Any, count: Count | None = None) -> None:
    """Its state may have been loaded before the hooks were in place, or in place of its tensors."""
    if machine.may_be_resumed(id(optimizer)):
        machine.resumed(id(optimizer), (count or _updates)(optimizer) if _run_may_go_on() else None)


def _run_may_go_on() -> bool:
    """In any other run, an optimizer that has stepped before has only been warmed up."""
    named = current.session is not None and current.session.settings.run_id is not None
    return named or any(os.environ.get(name, "0").strip() not in ("", "0") for name in _RESTARTS)


def _updates(optimizer: Any) -> int | None:
    """Adam and most others count for each weight, some for each group, and SGD not at all."""
    states = [*optimizer.param_groups, *islice(optimizer.state.values(), _MOST_WEIGHTS)]
    steps = [each.get("step") for each in states if isinstance(each, dict)]
    steps = [
        each.item() if type(each) is torch.Tensor and each.numel() == 1 else each for each in steps
    ]
    return max((int(each) for each in steps if isinstance(each, int | float)), default=0) or None
