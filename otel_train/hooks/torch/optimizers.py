"""These hooks report the making of optimizers, their steps and their closures."""

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from otel_train.base import schema
from otel_train.hooks.patching import Patches, safely, threads, uncompiled
from otel_train.hooks.torch import inspection, models, resumes
from otel_train.hooks.torch.compiled import note_optimizer_step
from otel_train.hooks.torch.inspection import modes
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record

# Not any callable: some optimizers take a model in the closure's place.
_FUNCTIONS = (FunctionType, MethodType, partial)


def install(patches: Patches) -> None:
    patches.callback(register_optimizer_step_pre_hook(_before_step).remove)
    patches.callback(register_optimizer_step_post_hook(_after_step).remove)
    patches.time(torch.optim.Optimizer, "__init__", _optimizer_init)
    patches.time(torch.amp.GradScaler, "step", _scaler_step)
    patches.apply(modes.install)


def _optimizer_init(machine: LoopMachine, /, *args: Any, **kwargs: Any) -> Record | None:
    return machine.begin(schema.OPTIMIZER_INIT)


def _scaler_step(
    machine: LoopMachine, /, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Record | None:
    models.of(machine).note_step(machine, optimizer)
    return machine.optimizers.begin_scaled_step(id(optimizer), scales=scaler.is_enabled())


class _Closure:
    """This wrapper starts the step's span once the closure's first call has returned.

    Lightning does all its work in a closure, and should have the spans of any other loop.
    """

    @uncompiled
    def __init__(self, closure: Callable[..., Any], machine: LoopMachine, optimizer: Any) -> None:
        self.__wrapped__ = closure
        self.pending: Callable[[], None] | None = partial(_begin_update, machine, optimizer)

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loss = self.__wrapped__(*args, **kwargs)
        if not is_dynamo_compiling():
            safely(self.begin_step)
        return loss

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def begin_step(self) -> None:
        pending, self.pending = self.pending, None
        if pending is not None:
            pending()


@uncompiled
def _before_step(optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    if is_dynamo_compiling():
        note_optimizer_step()
        return None
    if (machine := threads.machine) is None:
        return None
    return safely(_begin_step, machine, optimizer, args, kwargs)  # type: ignore[no-any-return]


def _begin_step(
    machine: LoopMachine, optimizer: Any, args: Any, kwargs: Any
) -> tuple[Any, Any] | None:
    resumes.before_step(machine, optimizer)
    models.of(machine).note_step(machine, optimizer)
    if kwargs and callable(closure := kwargs.get("closure")):
        return args, {**kwargs, "closure": _Closure(closure, machine, optimizer)}
    if len(args) == 2 and isinstance(args[1], _FUNCTIONS):
        return (args[0], _Closure(args[1], machine, optimizer)), kwargs
    _begin_update(machine, optimizer)
    # `GradScaler` sets this for the time of the step.
    if type(overflowed := vars(optimizer).get("found_inf")) is torch.Tensor:
        machine.optimizers.may_skip_step(overflowed)
    return None


def _begin_update(machine: LoopMachine, optimizer: Any) -> None:
    machine.optimizers.begin_step(id(optimizer))
    if inspection.steps and (step := inspection.steps.get(machine)):
        step.setup.note_update(optimizer)


@uncompiled
def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not is_dynamo_compiling() and (machine := threads.machine) is not None:
        if type(closure := kwargs.get("closure") or args[-1]) is _Closure:
            safely(closure.begin_step)
        safely(machine.optimizers.end_step)
