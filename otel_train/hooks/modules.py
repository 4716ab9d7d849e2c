"""What the hooks have learned about the modules that a loop calls."""

from torch import is_grad_enabled, nn

from otel_train.hooks import layout

_MAX_MODULES = 1000


class Modules:
    """Keeps ids only, so that it keeps no model alive."""

    def __init__(self) -> None:
        self.trained: set[int] = set()
        """The modules that were called in train mode, with gradients."""
        self._trainable: dict[int, bool] = {}

    def learns(self, module: object) -> bool:
        """Whether this call of `module` builds a graph that is meant for training."""
        if not is_grad_enabled() or not isinstance(module, nn.Module):
            return False
        key = id(module)
        if key not in self._trainable:
            if len(self._trainable) >= _MAX_MODULES:
                self._trainable.clear()
                self.trained.clear()
            self._trainable[key] = any(each.requires_grad for each in module.parameters())
            layout.from_module(module)
        if not self._trainable[key]:
            return False
        if module.training:
            self.trained.add(key)
        return module.training or key not in self.trained

    def is_accessory(self, module: object) -> bool:
        """Whether `module` has no weights, like a metric or a loss, where another one has."""
        if not self.trained or id(module) in self.trained or not isinstance(module, nn.Module):
            return False
        return next(module.parameters(), None) is None


def in_eval_mode(module: object) -> bool:
    """A compiled function has no mode, so there the lack of gradients stands for it."""
    if isinstance(module, nn.Module):
        return not module.training
    return not is_grad_enabled()
