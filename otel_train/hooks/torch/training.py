"""These hooks report the forward and backward passes."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from otel_train.base import schema
from otel_train.base.phases import WORK_PHASES
from otel_train.hooks import missing
from otel_train.hooks.patching import Patches, in_backward, safely, threads, uncompiled
from otel_train.hooks.torch import batches, compiled, distributed, gradient_sync, updates
from otel_train.hooks.torch.modules import modules
from otel_train.hooks.torch.unseen import watch
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record


def install(patches: Patches) -> None:
    # Global module hooks would be the public way, but they break compiled graphs.
    patches.wrap(torch.nn.Module, "__call__", _outermost_call)
    patches.wrap(torch.autograd.profiler, "_enable_profiler", _with_torchs_call)
    patches.wrap(torch.autograd, "backward", _backward)
    patches.time(torch.autograd, "grad", lambda machine, /, *_, **__: machine.begin_gradient())


def _outermost_call(original: Callable[..., Any]) -> Callable[..., Any]:
    # The module must be called `self`: a profiler that takes this for torch's function reads that
    # variable, and crashes without it.
    @functools.wraps(original)
    @uncompiled
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (machine := threads.outside_modules) is None:
            return original(self, *args, **kwargs)
        record = safely(modules.begin_forward, machine, self)
        threads.outside_modules = None
        try:
            result = original(self, *args, **kwargs)
        except BaseException as error:
            if record is not None:
                safely(machine.end, record, error)
            raise
        finally:
            threads.outside_modules = threads.machine
        if record is not None:
            safely(machine.end_call, record)
        return result

    return call


def _with_torchs_call(enable_profiler: Callable[..., Any]) -> Callable[..., Any]:
    """The first profiler of a process looks up the code of `Module.__call__`, and every later one
    finds the modules by that code. So it must see torch's own, which outlasts our hooks."""

    @functools.wraps(enable_profiler)
    def enable(*args: Any, **kwargs: Any) -> Any:
        module_class: Any = torch.nn.Module
        hooked, module_class.__call__ = module_class.__call__, module_class._wrapped_call_impl
        try:
            return enable_profiler(*args, **kwargs)
        finally:
            module_class.__call__ = hooked

    return enable


def _backward(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    @uncompiled
    def backward(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        roots = args[0] if args else kwargs.get("tensors")
        if (machine := threads.machine) is None or machine in in_backward:
            inner = safely(gradient_sync.in_inner_pass, roots)
            try:
                return original(*args, **kwargs)
            finally:
                if inner is not None:
                    safely(inner.end_inner_pass)
        record = safely(begin_backward, machine, roots)
        sync = safely(gradient_sync.in_outer_pass, machine, roots) if modules.will_sync else None
        # DDP's own collectives are unseen too, but `gradient_sync` is the wait for them.
        if watch.has_met_any and sync is None and safely(watch.begin_backward, sys._getframe()):
            safely(machine.hide_waits)
        in_backward.append(machine)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            safely(_end_backward, machine, record, sync, error)
            raise
        finally:
            in_backward.remove(machine)
            # If a module's call holds this pass, the calls that follow in it are a new forward.
            threads.outside_modules = threads.machine
        safely(_end_backward, machine, record, sync, None)
        return result

    return backward


def _end_backward(
    machine: LoopMachine,
    record: Record | None,
    sync: gradient_sync.GradientSync | None,
    error: BaseException | None,
) -> None:
    if watch.frame is not None and watch.frame is sys._getframe(2) and watch.end_call():
        machine.hide_waits()
    wait = sync.end_outer_pass() if sync is not None else None
    if wait is not None and record is not None:
        machine.end_backward(record, wait, error)
    elif (only := wait or record) is not None:
        machine.end(only, error)
    if record is None:
        return
    if error is None and not machine.has_seen_optimizer_update():
        if machine.lacks_loader() and not compiled.is_running():
            batches.find_functions(sys._getframe())
        if machine.lacks_optimizer() and (module := modules.learner()) is not None:
            updates.watch(machine, module)
    if batches.queues.on_trial and machine.iteration is not None and machine.iteration.fetched:
        batches.queues.end_trial()
    if missing.names and distributed.waits_are_unhooked():
        machine.hide_waits(*set(WORK_PHASES) - {schema.DATALOADING})


def begin_backward(machine: LoopMachine, roots: Any) -> Record | None:
    loss = roots[0] if isinstance(roots, (list, tuple)) and roots else roots
    # Reading a subclass could run code of the user's, or wait for a collective.
    readable = type(loss) is torch.Tensor and loss.numel() == 1
    return machine.begin_backward(loss if readable else None)
