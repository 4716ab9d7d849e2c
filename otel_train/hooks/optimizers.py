"""Hooks for optimizers: their making, their steps and their closures."""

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

from otel_train import schema
from otel_train.hooks.compiled import note_optimizer_step
from otel_train.hooks.finder import Finder
from otel_train.hooks.patching import Patches, safely, threads, timed, uncompiled
from otel_train.record.records import Record

# Not any callable: some optimizers take a model in the closure's place.
_FUNCTIONS = (FunctionType, MethodType, partial)


def install(patches: Patches) -> None:
    patches.wrap(torch.optim.Optimizer, "__init__", lambda f: timed(f, _optimizer_init))
    patches.wrap(torch.amp.GradScaler, "step", lambda f: timed(f, _scaler_step))
    patches.callback(register_optimizer_step_pre_hook(_before_step).remove)
    patches.callback(register_optimizer_step_post_hook(_after_step).remove)


def _optimizer_init(finder: Finder, /, *args: Any, **kwargs: Any) -> Record | None:
    return None if finder.inside() else finder.begin(schema.OPTIMIZER_INIT)


def _scaler_step(
    finder: Finder, /, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Record | None:
    # An update ends the iteration even when the scaler skips it for infinite gradients.
    record = finder.begin_step(optimizer)
    if record is not None:
        record.set(schema.SKIPPED, True)
    return record


class _Closure:
    """Starts the step's span once the closure's first forward and backward passes are done.

    Lightning does all its work in a closure, and should have the spans of any other loop.
    """

    @uncompiled
    def __init__(self, closure: Callable[..., Any], finder: Finder, optimizer: Any) -> None:
        self.__wrapped__ = closure
        self.pending: tuple[Finder, Any] | None = (finder, optimizer)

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
            _begin_step(*pending)


@uncompiled
def _before_step(optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    if is_dynamo_compiling():
        note_optimizer_step()
        return None
    if (finder := threads.finder) is None:
        return None
    if callable(closure := kwargs.get("closure")):
        return args, {**kwargs, "closure": _Closure(closure, finder, optimizer)}
    if len(args) == 2 and isinstance(args[1], _FUNCTIONS):
        return (args[0], _Closure(args[1], finder, optimizer)), kwargs
    safely(_begin_step, finder, optimizer)
    return None


@uncompiled
def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not is_dynamo_compiling() and (finder := threads.finder) is not None:
        safely(_end_step, finder, kwargs.get("closure") or args[-1])


def _begin_step(finder: Finder, optimizer: Any) -> None:
    # One optimizer can wrap another, or call its base class's step.
    if finder.step is not None:
        finder.optimizer_depth += 1
        return
    finder.step = finder.begin_step(optimizer)
    outer = finder.recorder.innermost(schema.OPTIMIZER_STEP)
    if outer is not None and outer.auto and outer.attributes:
        outer.attributes.pop(schema.SKIPPED, None)


def _end_step(finder: Finder, closure: object) -> None:
    if isinstance(closure, _Closure):
        closure.begin_step()
    if finder.optimizer_depth:
        finder.optimizer_depth -= 1
    elif (step := finder.step) is not None:
        finder.step = None
        finder.end(step, None)
