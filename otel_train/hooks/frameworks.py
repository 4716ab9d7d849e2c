"""Gives a framework's file the means to say which of its functions is which phase."""

import functools
from collections.abc import Callable
from typing import Any

from otel_train.base import schema
from otel_train.hooks import registry
from otel_train.hooks.patching import Begin, End, Patches, threads, unhooked
from otel_train.hooks.torch import checkpoints, distributed, loaders, resumes, training
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record

Reader = Callable[..., Any]
"""Gets the arguments of the hooked function, and returns the value that a hook needs."""

_SAVE, _LOAD = schema.CHECKPOINT_SAVE, schema.CHECKPOINT_LOAD


def install(patches: Patches) -> None:
    for each in registry.functions("install"):
        patches.apply(functools.wraps(each)(lambda patches, each=each: each(Hooks(patches))))


class Hooks:
    """Each method hooks `owner.name`, where `owner` is a class or a module.

    A name that the installed version lacks is reported, and an error in a reader is only logged.
    """

    def __init__(self, patches: Patches) -> None:
        self._patches = patches

    def when_imported(self, module: str, install: Callable[["Hooks", Any], None]) -> None:
        """Call `install` with that module, now or when the user imports it."""
        self._patches.when_imported(
            module, functools.wraps(install)(lambda _, found: install(self, found))
        )

    def either(self, owner: Any, *names: str) -> list[str]:
        """Return the names that `owner` has, of those that versions give to one thing."""
        return self._patches.either(owner, *names)

    def ignore(self, owner: Any, name: str) -> None:
        """Make the hooks see nothing of what the function does."""
        self._patches.wrap(owner, name, unhooked)

    def phase(self, owner: Any, name: str, phase: str) -> None:
        """Each call is that phase. The phases that have a method below need that method."""
        self._time(owner, name, lambda machine, read: machine.begin(phase))

    def fetch(self, iterator_class: type, counter: str) -> None:
        """Each `next` fetches a batch. The attribute `counter` is 0 at the start of a pass."""
        loaders.time_fetches(self._patches, iterator_class, counter)

    def batches(self, owner: Any, name: str) -> None:
        """The function is a generator of batches."""
        self._patches.wrap(owner, name, loaders.timed_generator)

    def backward(self, owner: Any, name: str, loss: Reader) -> None:
        self._time(owner, name, lambda machine, read: training.begin_backward(machine, read(loss)))

    def optimizer_step(self, owner: Any, name: str, counters: resumes.Counters) -> None:
        """The method updates the weights. `counters` returns an optimizer's counts of updates."""

        def begin(machine: LoopMachine, optimizer: Any, /, *_: Any, **__: Any) -> Record | None:
            resumes.before_step(machine, optimizer, counters)
            return machine.optimizers.begin_own_step(id(optimizer))

        self._patches.time(owner, name, begin)

    def skippable_step(self, owner: Any, name: str, *, scales_loss: bool) -> None:
        """The method calls an optimizer's step, unless the gradients have overflowed."""

        def begin(machine: LoopMachine, scaler: Any, /, *_: Any, **__: Any) -> Record | None:
            return machine.optimizers.begin_scaled_step(id(scaler), scales=scales_loss)

        self._patches.time(owner, name, begin)

    def optimizer_load(self, owner: Any, name: str, counters: resumes.Counters) -> None:
        """The method loads an optimizer's state, whose `counters` then tell the step."""
        self._patches.after(owner, name, resumes.after_load(counters))

    def resume(self, owner: Any, name: str, updates: Reader) -> None:
        """Once the function has returned, the framework itself knows the `updates` done."""

        def loaded(_: Any, /, *args: Any, **kwargs: Any) -> None:
            if (machine := threads.machine) is not None and machine.optimizers.may_be_resumed():
                machine.set_step(updates(*args, **kwargs))

        self._patches.after(owner, name, loaded)

    def collective(self, owner: Any, name: str) -> None:
        distributed.time_collective(self._patches, owner, name)

    def generation(self, owner: Any, name: str) -> None:
        """The method lets a language model write."""
        self._patches.time(
            owner,
            name,
            lambda machine, model, /, *_, **__: machine.forwards.begin_generation(id(model)),
        )

    def environment_step(self, owner: Any, name: str) -> None:
        self._time(owner, name, lambda machine, read: machine.forwards.begin_environment_step())

    def save(self, owner: Any, name: str, path: Reader, *, nested: bool = True) -> None:
        """The function saves a checkpoint. Unless `nested`, folders inside it are no part of it."""
        end = LoopMachine.end if nested else checkpoints.end_without_subfolders
        self._time(
            owner, name, lambda machine, read: checkpoints.begin(machine, _SAVE, read(path)), end
        )

    def save_or_wait(self, owner: Any, name: str, path: Reader, operation: str) -> None:
        """The function saves a checkpoint if it has a path, and else waits for the other ranks."""

        def begin(machine: LoopMachine, read: Callable[[Reader], Any]) -> Record | None:
            if (target := read(path)) is None:
                return machine.waits.begin(operation)
            return checkpoints.begin(machine, _SAVE, target)

        self._time(owner, name, begin)

    def load(self, owner: Any, name: str, path: Reader) -> None:
        self._time(owner, name, lambda machine, read: checkpoints.begin(machine, _LOAD, read(path)))

    def load_while_open(self, module: Any, name: str) -> None:
        """The function opens a checkpoint, which is loaded in a `with` block of that module."""
        self._patches.wrap(module, name, functools.partial(checkpoints.timed_opener, module))

    def _time(self, owner: Any, name: str, begin: Begin, end: End = LoopMachine.end) -> None:
        """`begin` gets the machine, and a function that applies a reader to the call."""

        def reading(machine: LoopMachine, /, *args: Any, **kwargs: Any) -> Record | None:
            return begin(machine, lambda read: read(*args, **kwargs))

        self._patches.time(owner, name, reading, end)
