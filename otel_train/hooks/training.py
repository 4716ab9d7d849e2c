"""Hooks for the phases of every iteration: fetch, forward, backward and optimizer."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter

from otel_train import schema
from otel_train.guard import contained
from otel_train.hooks.finder import Finder
from otel_train.hooks.patching import Patches, safely, threads, timed, uncompiled
from otel_train.record.records import Record


def install(patches: Patches) -> None:
    patches.wrap(_BaseDataLoaderIter, "__next__", lambda f: timed(f, _fetch, Finder.end_fetch))
    patches.wrap(torch.nn.Module, "__call__", _outermost_call)
    patches.wrap(torch.autograd, "backward", _backward)
    patches.wrap(torch.optim.Optimizer, "__init__", lambda f: timed(f, _optimizer_init))
    patches.wrap(torch.amp.GradScaler, "step", lambda f: timed(f, _scaler_step))
    patches.callback(register_optimizer_step_pre_hook(_before_step).remove)
    patches.callback(register_optimizer_step_post_hook(_after_step).remove)


def _fetch(finder: Finder, iterator: Any) -> Record | None:
    return finder.begin_fetch(iterator, first=getattr(iterator, "_num_yielded", None) == 0)


def _outermost_call(original: Callable[..., Any]) -> Callable[..., Any]:
    # Global module hooks would be the public way, but they break compiled graphs.
    @functools.wraps(original)
    @uncompiled
    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (finder := threads.outside_modules) is None:
            return original(module, *args, **kwargs)
        record = safely(finder.begin_forward, module)
        threads.outside_modules = None
        try:
            result = original(module, *args, **kwargs)
        except BaseException as error:
            if record is not None:
                safely(finder.end_forward, record, error)
            raise
        finally:
            threads.outside_modules = threads.finder
        if record is not None:
            safely(finder.end_forward, record, None)
        return result

    return call


def _backward(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    @uncompiled
    def with_sync(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (finder := threads.finder) is None or not finder.will_sync:
            return original(*args, **kwargs)
        sync = safely(_GradientSync, finder, args[0] if args else kwargs.get("tensors"))
        try:
            return original(*args, **kwargs)
        finally:
            if sync is not None:
                safely(sync.end)

    return timed(with_sync, lambda finder, *args, **kwargs: finder.begin_backward())


class _GradientSync:
    """Splits DDP's wait for the other ranks off this rank's own backward pass.

    The engine runs its callbacks in order once the graph is done. Ours is queued from the loss, so
    before the one in which DDP waits.
    """

    def __init__(self, finder: Finder, roots: Any) -> None:
        finder.will_sync = False
        self._finder = finder
        self._record: Record | None = None
        roots = roots if isinstance(roots, list | tuple) else [roots]
        losses = [root for root in roots if isinstance(root, torch.Tensor) and root.requires_grad]
        self._handles = [loss.register_hook(self._queue) for loss in losses[:1]]

    def _queue(self, gradient: torch.Tensor) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._begin)

    def _begin(self) -> None:
        # On a GPU this is one of the engine's threads, while the training thread waits for it.
        with contained("a torch hook"):
            self._record = self._finder.begin(schema.GRADIENT_SYNC)

    def end(self) -> None:
        for handle in self._handles:
            handle.remove()
        if self._record is not None:
            self._finder.end(self._record, None)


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


@uncompiled
def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not is_dynamo_compiling() and (finder := threads.finder) is not None:
        safely(_begin_step, finder, optimizer)


@uncompiled
def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not is_dynamo_compiling() and (finder := threads.finder) is not None:
        safely(_end_step, finder)


def _begin_step(finder: Finder, optimizer: Any) -> None:
    # One optimizer can wrap another, or call its base class's step.
    if finder.step is not None:
        finder.optimizer_depth += 1
        return
    finder.step = finder.begin_step(optimizer)
    outer = finder.recorder.innermost(schema.OPTIMIZER_STEP)
    if outer is not None and outer.auto and outer.attributes:
        outer.attributes.pop(schema.SKIPPED, None)


def _end_step(finder: Finder) -> None:
    if finder.optimizer_depth:
        finder.optimizer_depth -= 1
    elif (step := finder.step) is not None:
        finder.step = None
        finder.end(step, None)
