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
from otel_train.hooks.patching import (
    Patches,
    current_machine,
    in_backward,
    safely,
    threads,
    uncompiled,
)
from otel_train.hooks.torch import (
    batches,
    compiled,
    distributed,
    gradient_sync,
    inspection,
    updates,
)
from otel_train.hooks.torch.modules import modules
from otel_train.hooks.torch.unseen import watch
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record
from otel_train.sensors import profiler

_GRAPH_ARGUMENTS = ("retain_graph", "create_graph")
_BACKWARD_ARGUMENTS = ("tensors", "grad_tensors", *_GRAPH_ARGUMENTS, "grad_variables", "inputs")
_GRAD_ARGUMENTS = ("outputs", "inputs", "grad_outputs", *_GRAPH_ARGUMENTS)


def install(patches: Patches) -> None:
    # Global module hooks would be the public way, but they break compiled graphs.
    patches.wrap(torch.nn.Module, "__call__", _outermost_call)
    patches.wrap(torch.autograd.profiler, "_enable_profiler", _with_torchs_call)
    if profiler.borrows_threads():
        for name in ("_enable_profiler", "_disable_profiler"):
            patches.wrap(torch.autograd.profiler, name, profiler.without_collections)
    patches.wrap(torch.autograd, "backward", _backward)
    patches.time(torch.autograd, "grad", _begin_gradient, _end_gradient)


def _outermost_call(original: Callable[..., Any]) -> Callable[..., Any]:
    # The module must be called `self`: a profiler that takes this for torch's function reads that
    # variable, and crashes without it.
    @functools.wraps(original)
    @uncompiled
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (machine := threads.takes_calls) is None:
            return original(self, *args, **kwargs)
        if not isinstance(machine, LoopMachine):
            depth = safely(machine.enter, self)
            try:
                return original(self, *args, **kwargs)
            finally:
                if depth is not None:
                    safely(machine.leave, depth)
        record = safely(modules.begin_forward, machine, self)
        threads.takes_calls = None
        leave = inspection.steps and safely(inspection.begin_call, machine, self, args, kwargs)
        try:
            try:
                result = original(self, *args, **kwargs)
            finally:
                threads.takes_calls = threads.machine
                if leave:
                    safely(leave)
        except BaseException as error:
            if record is not None:
                safely(machine.end, record, error)
            raise
        if record is not None:
            safely(machine.forwards.end_call, record)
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
            timed = inspection.steps and safely(inspection.begin_inner_pass, roots)
            inner = safely(gradient_sync.in_inner_pass, roots)
            try:
                return original(*args, **kwargs)
            finally:
                if timed:
                    safely(inspection.end_pass, current_machine())
                if inner is not None:
                    safely(inner.end_inner_pass)
        record = safely(begin_backward, machine, roots)
        sync = safely(gradient_sync.in_outer_pass, machine, roots) if modules.will_sync else None
        # DDP's own collectives are unseen too, but `gradient_sync` is the wait for them.
        if watch.has_met_any and sync is None and safely(watch.begin_backward, sys._getframe()):
            safely(machine.waits.hide)
        timed = inspection.steps and safely(_inspect_pass, machine, args, kwargs)
        in_backward.append(machine)
        try:
            try:
                result = original(*args, **kwargs)
            finally:
                if timed:
                    safely(inspection.end_pass, machine)
        except BaseException as error:
            safely(_end_backward, machine, record, sync, error)
            raise
        finally:
            in_backward.remove(machine)
            # If a module's call holds this pass, the calls that follow in it are a new forward.
            threads.takes_calls = threads.machine
        safely(_end_backward, machine, record, sync, None)
        return result

    return backward


def _inspect_pass(machine: LoopMachine, args: Any, kwargs: Any) -> bool:
    given = dict(zip(_BACKWARD_ARGUMENTS, args, strict=False), **kwargs)
    is_timed = inspection.begin_pass(machine, given.get("tensors"), given, compiled.is_running())
    inspection.note_graph(machine, given)
    return is_timed


def _begin_gradient(machine: LoopMachine, /, *args: Any, **kwargs: Any) -> Record | None:
    record = machine.backwards.begin_gradient()
    if inspection.steps:
        given = dict(zip(_GRAD_ARGUMENTS, args, strict=False), **kwargs)
        if record is not None:
            inspection.begin_pass(machine, given.get("outputs"), given, compiled.is_running())
        inspection.note_graph(machine, given)
    return record


def _end_gradient(machine: LoopMachine, record: Record, error: BaseException | None) -> None:
    if inspection.steps:
        inspection.end_pass(machine)
    machine.end(record, error)


def _end_backward(
    machine: LoopMachine,
    record: Record | None,
    sync: gradient_sync.GradientSync | None,
    error: BaseException | None,
) -> None:
    if watch.frame is not None and watch.frame is sys._getframe(2) and watch.end_call():
        machine.waits.hide()
    wait = sync.end_outer_pass() if sync is not None else None
    if wait is not None and record is not None:
        machine.backwards.end_with_wait(record, wait, error)
    elif (only := wait or record) is not None:
        machine.end(only, error)
    if record is None:
        return
    if error is None and not machine.backwards.has_seen_optimizer_update():
        if machine.backwards.lacks_loader() and not compiled.is_running():
            batches.find_functions(sys._getframe())
        if machine.backwards.lacks_optimizer() and (module := modules.learner()) is not None:
            updates.watch(machine, module)
    if batches.queues.on_trial and machine.iteration is not None and machine.iteration.fetched:
        batches.queues.end_trial()
    if missing.names and distributed.waits_are_unhooked():
        machine.waits.hide(*set(WORK_PHASES) - {schema.DATALOADING})


def begin_backward(machine: LoopMachine, roots: Any) -> Record | None:
    loss = roots[0] if isinstance(roots, (list, tuple)) and roots else roots
    # Reading a subclass could run code of the user's, or wait for a collective.
    readable = type(loss) is torch.Tensor and loss.numel() == 1
    return machine.backwards.begin(loss if readable else None)
