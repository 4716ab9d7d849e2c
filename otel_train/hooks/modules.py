"""What the hooks know about the modules that a loop calls."""

import threading

from torch import is_grad_enabled, nn

from otel_train import schema
from otel_train.hooks import layout
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record

_MAX_MODULES = 1000


class _Modules(threading.local):
    """Keeps ids only, so that it keeps no model alive."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.will_sync = False
        """The last call went through DDP, whose backward will wait for the other ranks."""
        self._trained: set[int] = set()
        """The modules that were called in train mode, with gradients."""
        self._trainable: dict[int, bool] = {}

    def begin_forward(self, machine: LoopMachine, module: object) -> Record | None:
        """Report the call of a module or a compiled function, with what we know about it."""
        # Transforms and recomputed layers are called often, and are not worth a look.
        if machine.inside() not in (None, schema.FORWARD):
            return None
        key, learns, accessory = id(module), False, False
        if isinstance(module, nn.Module):
            learns = is_grad_enabled() and self._learns(module)
            evaluates = not learns and not module.training
            accessory = not learns and bool(self._trained) and not _has_weights(module)
        else:
            # A compiled function has no mode, so the lack of gradients stands for it.
            evaluates = not is_grad_enabled()
        trained = key in self._trained
        return machine.begin_forward(
            key, learns=learns, evaluates=evaluates, trained=trained, accessory=accessory
        )

    def _learns(self, module: nn.Module) -> bool:
        key, trainable = id(module), self._trainable
        if key not in trainable:
            if len(trainable) >= _MAX_MODULES:
                trainable.clear()
                self._trained.clear()
            trainable[key] = any(each.requires_grad for each in module.parameters())
            layout.from_module(module)
        if trainable[key] and module.training:
            self._trained.add(key)
        return trainable[key] and (module.training or key not in self._trained)


def _has_weights(module: nn.Module) -> bool:
    # `parameters` is slow, and a loss is called in every step.
    return bool(module._parameters or module._modules) and any(True for _ in module.parameters())


modules = _Modules()
