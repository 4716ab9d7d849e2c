"""Times the hooks that others have put on modules and tensors.

A wrapper takes a hook's place while its module is called or, on a tensor, until the step ends.
"""

import operator
import weakref
from collections import OrderedDict
from itertools import cycle
from typing import Any, Protocol

from torch._dynamo import config
from torch._dynamo.utils import counters
from torch.nn.modules import module as torchs

from otel_train.hooks import missing
from otel_train.hooks.patching import safely, uncompiled
from otel_train.hooks.torch.inspection.names import OF_TORCH, function_of, module_of
from otel_train.record.inspected import (
    BACKWARD_HOOK,
    FORWARD_HOOK,
    GRADIENT_HOOK,
    PARALLEL_HOOK,
    UPDATE_HOOK,
)

Hooks = dict[int, Any]
_KINDS = {
    "_forward_pre_hooks": FORWARD_HOOK,
    "_forward_hooks": FORWARD_HOOK,
    "_backward_pre_hooks": BACKWARD_HOOK,
    "_backward_hooks": BACKWARD_HOOK,
}
_PARALLEL = ("torch.distributed.", "deepspeed.", "fairscale.", "megatron.")


class _Timer(Protocol):
    def enter_hook(self, hook: Any, kind: str) -> int | None: ...

    def leave(self, depth: int) -> None: ...


class _Watched:
    __slots__ = ("_hook", "_kind", "_timer")

    def __init__(self, hook: Any, kind: str, timer: _Timer) -> None:
        self._hook, self._kind, self._timer = hook, kind, timer

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        depth = safely(self._timer.enter_hook, self._hook, self._kind)
        try:
            return self._hook(*args, **kwargs)
        finally:
            if depth is not None:
                safely(self._timer.leave, depth)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hook, name)

    # Code that looks for its own hook must still find it.

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self._hook == other)

    def __hash__(self) -> int:
        return hash(self._hook)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._hook.__class__

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A module that is copied or saved meanwhile gets the hook itself."""
        return operator.getitem, ([self._hook], 0)


class WatchedHooks:
    def __init__(self, timer: _Timer) -> None:
        self._timer: _Timer | None = timer
        self.of_modules: list[tuple[int, Hooks]] = []
        """The hooks that are watched, each with the depth of its module's call."""
        self._of_tensors: list[weakref.ref[Hooks]] = []
        """These are held weakly, as a hook may be all that keeps a tensor alive."""
        self._global = [getattr(torchs, f"_global{name}", None) for name in _KINDS]

    def watch_module(self, module: Any, depth: int) -> None:
        own = vars(module)
        if not (any(map(own.get, _KINDS)) or any(self._global)):
            return
        for hooks, kind in zip((*map(own.get, _KINDS), *self._global), cycle(_KINDS.values())):
            if hooks:
                self._watch_call(hooks, kind, depth)

    def watch_tensor(self, hooks: Hooks | None, kind: str = GRADIENT_HOOK) -> None:
        if hooks and isinstance(hooks, OrderedDict) and self._watch(hooks, kind):
            self._of_tensors.append(weakref.ref(hooks))

    def watch_weight(self, weight: Any) -> None:
        if hooks := weight._backward_hooks:
            self.watch_tensor(hooks)
        if hooks := weight._post_accumulate_grad_hooks:
            self.watch_tensor(hooks, UPDATE_HOOK)

    def restore_modules(self, depth: int = 0) -> None:
        while self.of_modules and self.of_modules[-1][0] >= depth:
            _restore(self.of_modules.pop()[1])

    def restore_all(self) -> None:
        """Put all hooks back, and watch no more."""
        self._timer = None
        self.restore_modules()
        while self._of_tensors:
            _restore(self._of_tensors.pop()() or {})

    def _watch_call(self, hooks: Hooks, kind: str, depth: int) -> None:
        # Without all our hooks, we could miss that compiled code is about to see the wrappers.
        if not missing.names and self._watch(hooks, kind):
            self.of_modules.append((depth, hooks))

    def _watch(self, hooks: Hooks, kind: str) -> bool:
        """torch's own hooks, such as spectral norm's, are a part of their module."""
        if may_compile_backward():
            return False
        found = False
        for key, hook in list(hooks.items()):
            if type(hook) is _Watched or self._timer is None:
                continue
            origin = module_of(function_of(hook))
            if origin.startswith(_PARALLEL):
                hooks[key], found = _Watched(hook, PARALLEL_HOOK, self._timer), True
            elif not origin.startswith(OF_TORCH):
                hooks[key], found = _Watched(hook, kind, self._timer), True
        return found


def may_compile_backward() -> bool:
    """Compiled autograd traces the hooks, and is often turned on only around `backward`."""
    return bool(config.compiled_autograd or counters.get("compiled_autograd"))


def _restore(hooks: Hooks) -> None:
    for key, hook in list(hooks.items()):
        if type(hook) is _Watched:
            hooks[key] = hook._hook
