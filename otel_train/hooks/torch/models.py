"""These hooks notice when training moves on to a new model, which gets a run of its own.

docs/hooks.md states the rules. Only modules and optimizers are remembered, and weakly: a weak
reference to a weight would make `torch.utils.swap_tensors` raise.
"""

import gc
import os
import threading
import time
import weakref
from collections.abc import Iterable
from itertools import islice
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from otel_train.hooks.patching import Patches, threads
from otel_train.record.boundary import Boundary
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Iteration
from otel_train.runtime import current

_TURN_STEPS = 20
"""Weights whose updates are no further apart than this are trained together, as in a GAN."""
_MOST_WEIGHTS = 64

_Known = WeakValueDictionary[int, Any]


class _Sightings:
    """The sightings are what the hooks have seen since a boundary."""

    def __init__(self, boundary: Boundary | None = None) -> None:
        self.boundary = boundary
        self.called: _Known = WeakValueDictionary()
        self.learners: _Known = WeakValueDictionary()
        self.optimizers: _Known = WeakValueDictionary()
        self.stepped_s: float | None = None
        self.has_new_weights = False
        self.continues = False
        """The weights are the old ones, are part of one model with those, or were resumed."""
        self.returns = False
        """An optimizer of an earlier run has stepped."""


class Models:
    """Knows the weights that a thread has trained, and judges its machine's boundaries."""

    def __init__(self, machine: LoopMachine) -> None:
        self.machine = weakref.ref(machine)
        self._optimizers: _Known = WeakValueDictionary()
        """Those that have stepped in this run."""
        self._steady: set[int] = set()
        """The ids of those among them whose steps are no news."""
        self._learners: _Known = WeakValueDictionary()
        """The outermost modules whose parts are in `_trained`."""
        self._trained: _Known = WeakValueDictionary()
        """The modules that directly hold weights that have been trained."""
        self._loose: set[int] = set()
        """The ids of trained weights whose modules are unseen, as inside a compiled function."""
        self._former: _Known = WeakValueDictionary()
        """The optimizers of earlier runs."""
        self._may_collect = True
        """False once a garbage collection has been in vain, as each one stops training."""
        self._began_s = time.time()
        """When this run first updated its weights. An older file is no checkpoint of it."""
        self._rebuilt = self._may_be_rebuilt = False
        """A module has got this run's weights, or those of a file whose age is unknown."""
        self._seen, self._changed_at = _Sightings(), 0

    # What the hooks report

    def note_learner(self, machine: LoopMachine, module: nn.Module) -> None:
        if id(module) not in self._learners:
            if machine.boundary is None:
                self._add_learners([module])
            else:
                self._since(machine.boundary).learners[id(module)] = module

    def note_call(self, boundary: Boundary, module: nn.Module) -> None:
        self._since(boundary).called[id(module)] = module

    def note_made(self, machine: LoopMachine, optimizer: Any) -> None:
        if machine.boundary is not None and (weights := _weights(optimizer)):
            seen, shared = self._since(machine.boundary), self._shares_weights(weights)
            seen.continues |= shared
            seen.has_new_weights |= not shared

    def note_load(self, machine: LoopMachine, module: nn.Module, state: Any) -> None:
        """A module that gets what this run has trained is the same model, rebuilt."""
        if not machine.updates:
            return
        if self._has_trained_part(module):
            # The checkpoint was for this model, and not for the next.
            machine.checkpoints.note_load(None)
        elif self._is_own_checkpoint(machine.checkpoints.loaded_from) or self._is_live_state(state):
            self._add_learners([module])
            self._rebuilt = True

    def note_step(self, machine: LoopMachine, optimizer: Any) -> None:
        if (key := id(optimizer)) in self._steady:
            return
        if key in self._optimizers:
            self._steady.add(key)
            if machine.updates - self._changed_at <= _TURN_STEPS and current.session is not None:
                current.session.resource.rejoin_models()
            return
        if not machine.updates:
            self._began_s = time.time()
        # Without a boundary, the new module has already been taken for one of the run's.
        weights, learners = _weights(optimizer), machine.boundary is not None
        is_new = bool(weights) and not self._shares_weights(weights, learners=learners)
        if machine.boundary is not None:
            seen = self._since(machine.boundary)
            seen.optimizers[key], seen.stepped_s = optimizer, time.time()
            seen.has_new_weights |= is_new
            seen.continues |= bool(weights) and not is_new
            seen.continues |= _has_history(optimizer) and key not in self._former
            seen.returns |= key in self._former
            return
        if is_new and machine.updates >= _TURN_STEPS:
            self._stay(machine, machine.next_step, apart=True)
        self._add_optimizers([optimizer])

    # What the machine asks

    def judge(self, boundary: Boundary, first: Iteration | None, *, failed: bool) -> None:
        """The first iteration after the boundary is about to end, or else the loop is."""
        machine, seen, self._seen = self.machine(), self._seen, _Sightings()
        if machine is None or seen.boundary is not boundary:
            return
        rebuilt, unsure = self._rebuilt, self._may_be_rebuilt or seen.returns
        self._rebuilt = self._may_be_rebuilt = False
        # Perhaps only this rank has loaded the checkpoint, so the others must hear of it.
        if (seen.has_new_weights or rebuilt) and (seen.stepped_s or failed):
            old = [each for each in seen.called.values() if self._has_trained_part(each)]
            stepped = first.optimizers if first is not None else ()
            same = seen.continues or any(each in self._optimizers for each in stepped)
            same |= machine.is_told_to_go_on(first) or _hold_weights(old, seen.optimizers.values())
            # Such an id may have been used again, so it proves nothing.
            unsure |= any(self._loose & {*map(id, _weights(o))} for o in seen.optimizers.values())
            # An old model that is still called may be trained again, as a generator is.
            ended = not (same or old or unsure) and self._has_ended(boundary)
            if current.follow_model(machine, boundary, is_new=ended, failed=failed):
                self._former.update(self._optimizers)
                for known in (self._optimizers, self._learners, self._trained):
                    known.clear()
                self._steady.clear()
                self._loose.clear()
                self._began_s, self._may_collect = seen.stepped_s or time.time(), True
            elif seen.has_new_weights:
                self._stay(machine, first.step if first else machine.next_step, apart=not same)
                self._add_learners(old)
        self._add_learners(seen.learners.values())
        self._add_optimizers(seen.optimizers.values())

    def _has_ended(self, boundary: Boundary) -> bool:
        """Return whether the old weights are surely no longer trained."""
        if (
            boundary.window is not None
            and self._optimizers
            and self._may_collect
            and gc.isenabled()
        ):
            # A scheduler, a trainer or a traceback often keeps an optimizer in a cycle.
            gc.collect()
            self._may_collect = not self._optimizers
        return boundary.window is None or not self._optimizers

    def _stay(self, machine: LoopMachine, step: int, *, apart: bool) -> None:
        """The run goes on with other weights. They are `apart` until the old ones step again."""
        if current.session is not None:
            current.session.resource.change_model(step, apart=apart)
        self._changed_at = machine.updates
        self._steady.clear()

    def _since(self, boundary: Boundary) -> _Sightings:
        if self._seen.boundary is not boundary:
            self._seen = _Sightings(boundary)
        return self._seen

    def _add_optimizers(self, optimizers: Iterable[Any]) -> None:
        for optimizer in optimizers:
            if not _hold_weights(self._trained.values(), [optimizer]):
                self._loose.update(map(id, _weights(optimizer)))
            self._optimizers[id(optimizer)] = optimizer
            self._steady.add(id(optimizer))
            weakref.finalize(optimizer, self._steady.discard, id(optimizer)).atexit = False

    def _add_learners(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            self._learners[id(module)] = module
            parts = (each for each in module.modules() if any(_trainable_weights(each)))
            self._trained.update((id(each), each) for each in parts)

    def _has_trained_part(self, module: nn.Module) -> bool:
        return any(id(each) in self._trained for each in module.modules())

    def _old_weights(self, *, learners: bool = True) -> list[Any]:
        stepped = [each for optimizer in self._optimizers.values() for each in _weights(optimizer)]
        modules = self._trained.values() if learners else ()
        return [*stepped, *(each for part in modules for each in part.parameters(recurse=False))]

    def _shares_weights(self, weights: list[Any], *, learners: bool = True) -> bool:
        return not {*map(id, weights)}.isdisjoint(map(id, self._old_weights(learners=learners)))

    def _is_own_checkpoint(self, path: str | None) -> bool:
        if not path:
            return path is not None  # It was in memory.
        try:
            return os.stat(path).st_mtime >= self._began_s
        except (OSError, ValueError):
            self._may_be_rebuilt = True
            return False

    def _is_live_state(self, state: Any) -> bool:
        return not _addresses(self._old_weights()).isdisjoint(_addresses(state.values()))


def _weights(optimizer: Any) -> list[Any]:
    """Other tensors, such as an attack's perturbation, are no model."""
    groups = getattr(optimizer, "param_groups", ())
    return [each for group in groups for each in group["params"] if isinstance(each, nn.Parameter)]


def _hold_weights(modules: Iterable[nn.Module], optimizers: Iterable[Any]) -> bool:
    held = {id(each) for module in modules for each in module.parameters()}
    return any(id(each) in held for owner in optimizers for each in _weights(owner))


def _trainable_weights(module: nn.Module) -> Iterable[bool]:
    return (each.requires_grad for each in module.parameters(recurse=False))


def _addresses(tensors: Iterable[Any]) -> set[int]:
    plain = (each for each in tensors if type(each) in (torch.Tensor, nn.Parameter))
    return {each.data_ptr() for each in plain if each.layout is torch.strided} - {0}


def _has_history(optimizer: Any) -> bool:
    """Return whether an optimizer has been given a state. Adagrad makes one, with a count of 0."""
    states = islice(getattr(optimizer, "state", {}).values(), _MOST_WEIGHTS)
    for state in (each for each in states if isinstance(each, dict)):
        tensors = [each for each in state.values() if isinstance(each, torch.Tensor)]
        step = state.get("step")
        if tensors and not (isinstance(step, torch.Tensor) and step.is_cpu and not step.any()):
            return True
    return False


class _Threads(threading.local):
    models: Models | None = None


_threads = _Threads()


def of(machine: LoopMachine) -> Models:
    """Return what is known of the machine's models. It outlasts the hooks."""
    if (models := _threads.models) is None or models.machine() is not machine:
        models = _threads.models = Models(machine)
        machine.set_judge(models)
    return models


def install(patches: Patches) -> None:
    patches.after(torch.optim.Optimizer, "__init__", _made)
    patches.after(nn.Module, "load_state_dict", _loaded)


def _made(_: None, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    if (machine := threads.machine) is not None:
        of(machine).note_made(machine, optimizer)


def _loaded(_: Any, module: nn.Module, /, state_dict: Any, *args: Any, **kwargs: Any) -> None:
    if (machine := threads.machine) is not None:
        of(machine).note_load(machine, module, state_dict)
