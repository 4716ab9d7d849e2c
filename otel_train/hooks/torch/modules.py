"""The hooks remember which of a loop's modules have weights, and which have been trained."""

import threading
import weakref
from collections.abc import Callable

from torch import is_grad_enabled, nn

from otel_train.base import schema
from otel_train.hooks.torch import layout, models
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record

_MAX_MODULES = 1000


class _Modules(threading.local):
    """Each thread knows its modules by their ids, which keeps no model alive."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.will_sync = False
        """The last call went through DDP, whose backward will wait for the other ranks."""
        self._trained: set[int] = set()
        """The modules that were called in train mode, with gradients."""
        self._trainable: dict[int, bool] = {}
        self._unsure: set[int] = set()
        self.learner: Callable[[], nn.Module | None] = lambda: None
        """The last module that was called to learn."""

    def begin_forward(self, machine: LoopMachine, module: object) -> Record | None:
        """Report the call of a module or a compiled function, with what we know about it."""
        if (inside := machine.inside()) is not None:
            # Transforms and recomputed layers are called often, and are not worth a look.
            if inside is schema.FORWARD or inside is schema.ROLLOUT:
                machine.forwards.progress()
            if inside is not schema.FORWARD:
                return None
        key, grad = id(module), is_grad_enabled()
        if isinstance(module, nn.Module):
            if machine.boundary is not None:
                models.of(machine).note_call(machine.boundary, module)
            trainable = self._is_trainable(module)
            learns = grad and trainable and self._learns(machine, module)
            evaluates = not learns and not module.training
            weightless = not learns and bool(self._trained) and not _has_weights(module)
        else:
            # A compiled function has no mode, so the lack of gradients stands for it.
            trainable, learns, evaluates, weightless = True, False, not grad, False
        return machine.forwards.begin(
            key,
            learns=learns,
            evaluates=evaluates,
            trained=key in self._trained,
            weightless=weightless,
            builds_graph=trainable and grad,
            without_grad=trainable and not grad,
        )

    def _is_trainable(self, module: nn.Module) -> bool:
        key, trainable = id(module), self._trainable
        # It may be frozen only until it is first called with gradients.
        if key not in trainable or (key in self._unsure and is_grad_enabled()):
            if len(trainable) >= _MAX_MODULES:
                self.forget()
            trainable = self._trainable
            trainable[key] = any(each.requires_grad for each in module.parameters())
            (self._unsure.discard if is_grad_enabled() else self._unsure.add)(key)
            layout.from_module(module)
        return trainable[key]

    def _learns(self, machine: LoopMachine, module: nn.Module) -> bool:
        if module.training:
            self._trained.add(id(module))
        if self.learner() is not module:
            self.learner = weakref.ref(module)
            models.of(machine).note_learner(machine, module)
        return module.training or id(module) not in self._trained


def _has_weights(module: nn.Module) -> bool:
    # `parameters` is slow, and a loss is called in every step.
    return bool(module._parameters or module._modules) and any(True for _ in module.parameters())


modules = _Modules()
