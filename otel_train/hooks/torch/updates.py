"""An update that no optimizer reports is noticed by the weights that it changes."""

import weakref
from typing import Any

import torch
from torch import nn

from otel_train.record.machine import LoopMachine

_MOST_WEIGHTS, _MOST_NUMBERS = 4, 64
_SHARDED = ("_get_fsdp_state", "_fsdp_wrapped_module")
"""FSDP itself swaps the weights, also in the middle of an update."""


def watch(machine: LoopMachine, module: nn.Module) -> None:
    """Start to watch the weights of `module`, as a backward pass through it ends."""
    if any(hasattr(each, name) for each in module.modules() for name in _SHARDED):
        return
    weights = [each for each in module.parameters() if each.grad is not None][-_MOST_WEIGHTS:]
    before = [(weakref.ref(each), _state(each)) for each in weights]

    def moved() -> bool:
        return any((each := known()) is not None and _state(each) != was for known, was in before)

    machine.backwards.watch_weights(moved)


def _state(weight: Any) -> tuple[Any, ...]:
    # A change through `.data` leaves the version as it is. On a GPU, to look would be to wait.
    readable = type(weight) is nn.Parameter and weight.is_cpu and weight.layout is torch.strided
    numbers = weight.detach().reshape(-1)[:_MOST_NUMBERS].tolist() if readable else None
    # As text, so that NaN equals itself.
    return weight._version, repr(numbers)
