"""Keeps the hooks in place for as long as an instrumented call runs, in any thread."""

import os
import threading

from otel_train.hooks import (
    checkpoints,
    compiled,
    distributed,
    loaders,
    optimizers,
    pipelines,
    training,
)
from otel_train.hooks.finder import Finder, warn_of_no_iterations
from otel_train.hooks.patching import Patches, in_backward, threads
from otel_train.hooks.pauses import Collections
from otel_train.record.structure import Structure
from otel_train.runtime.guard import contained

_MODULES = (loaders, training, optimizers, compiled, checkpoints, distributed, pipelines)

_lock = threading.Lock()
_patches = Patches()
_leases = 0


class Lease:
    """The hooks, for this thread, until `release`. A lease inside another does nothing."""

    def __init__(self, structure: Structure) -> None:
        global _leases
        self.finder: Finder | None = None
        if structure.recorder.observer is not None:
            return
        with _lock:
            _leases += 1
            if _leases == 1:
                _install()
        self._previous = threads.finder
        self._loops = structure.loops
        self.finder = structure.recorder.observer = Finder(structure)
        threads.finder = threads.outside_modules = self.finder
        self._collections = Collections(self.finder)

    def release(self, *, advise: bool = True) -> None:
        """With `advise`, warn if a loop has run in which the hooks found no iterations."""
        global _leases
        finder, self.finder = self.finder, None
        if finder is None:
            return
        self._collections.close()
        threads.finder = threads.outside_modules = self._previous
        finder.recorder.observer = None
        with _lock:
            _leases -= 1
            if _leases == 0:
                _patches.close()
        finder.settle()
        looped = finder.structure.loops > self._loops and not finder.structure.failed
        if advise and looped and not finder.trained:
            warn_of_no_iterations()


def _install() -> None:
    for module in _MODULES:
        with contained(module.__name__):
            module.install(_patches)
    _patches.patch_aliases()


def _forget_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    threads.finder = threads.outside_modules = None
    in_backward.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
