"""Keeps the hooks in place for as long as an instrumented call runs, in any thread."""

import importlib
import os
import threading
from functools import partial

from otel_train.hooks import frameworks, missing, patching
from otel_train.hooks.patching import Patches, in_backward, safely, threads
from otel_train.hooks.torch import (
    batches,
    checkpoints,
    compiled,
    distributed,
    gpu,
    inspection,
    loaders,
    models,
    optimizers,
    pipelines,
    resumes,
    training,
)
from otel_train.hooks.torch.modules import modules
from otel_train.hooks.torch.pauses import Collections
from otel_train.record.machine import LoopMachine

_MODULES = (
    *(loaders, batches, training, optimizers, models, resumes, compiled, checkpoints),
    *(distributed, pipelines, gpu, frameworks),
)

_lock = threading.Lock()
_patches = Patches(reused=True)
_leases = 0


class Lease:
    """The hooks, for this thread and a machine that has none, until `release`."""

    def __init__(self, machine: LoopMachine, *, opens_loop: bool = False) -> None:
        global _leases
        with _lock:
            _leases += 1
            if _leases == 1:
                _install()
        self.machine, self._previous = machine, threads.machine
        machine.hooks_on(opens_loop=opens_loop)
        modules.forget()
        threads.machine = threads.takes_calls = machine
        self._collections = Collections(machine)
        machine.inspect_with(partial(safely, inspection.Step, machine))

    def release(self) -> None:
        global _leases
        self._collections.close()
        threads.machine = threads.takes_calls = self._previous
        with _lock:
            _leases -= 1
            if _leases == 0:
                _patches.close()
        self.machine.hooks_off()


def missing_hooks() -> list[str]:
    """Return what the hooks cannot find in torch, or in a package that is imported. It needs a
    lease, and imports the parts of torch that have hooks."""
    for name in patching.awaited_modules():
        try:
            if name.startswith("torch."):
                importlib.import_module(name)
        except ImportError:
            missing.note(name)
    return sorted(missing.names)


def _install() -> None:
    for module in _MODULES:
        _patches.apply(module.install)


def _forget_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    threads.machine = threads.takes_calls = None
    in_backward.clear()
    inspection.forget_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
