"""Gives each module and hook of an inspected step its number and its name.

Modules are known by their ids, so that none is kept alive.
"""

import functools
import inspect
import weakref
from collections import Counter
from types import CodeType
from typing import Any

import torch
from torch._dynamo import OptimizedModule

from otel_train.base import skips
from otel_train.record.inspected import OUTSIDE, PARALLEL_HOOK, Inspected, Owner
from otel_train.sensors.places import Place

OF_TORCH = ("torch.", "otel_train.")
"""How the module of a function begins, if that function is torch's or ours."""
_trainers_model: list["weakref.ref[Any]"] = []


def note_model(model: Any) -> None:
    """A trainer calls the parts of this model one by one. They keep the names that it gives."""
    _trainers_model[:] = [weakref.ref(model)]


class Names:
    def __init__(self, seen: Inspected) -> None:
        self._seen = seen
        self._paths: dict[int, tuple[str, int]] = {}
        """Each module's name, and the number of the outermost module that has given it."""
        self._types: dict[int, type] = {}
        """A module that is made for one call may get the id of an earlier one."""
        self._numbers: dict[object, int] = {}
        self._codes: dict[type, Place | None] = {}
        self._refused: set[int] = set()
        self._models: list[int] = []
        """The outermost modules that have others inside."""

    def root(self, root: Any, *, on_gpu: bool) -> int | None:
        """Return the number of an outermost module or compiled function, if it can be timed."""
        key, owners = id(root), self._seen.owners
        if self._types.get(key) is type(root):
            return None if key in self._refused else self.inner(root, OUTSIDE)
        tree = list(root.named_modules()) if isinstance(root, torch.nn.Module) else [("", root)]
        if not owners and (whole := _whole_around(root)) is not None:
            self.root(whole, on_gpu=on_gpu)
            return self.inner(root, OUTSIDE) if owners else None
        self._types[key] = type(root)
        if on_gpu and _is_on_several_gpus(root):
            self._seen.skipped.add(skips.SEVERAL_DEVICES)
            self._refused.add(key)
            return None
        number = self._numbers[key] = len(owners)
        owners.append(Owner("", _kind(root), number, OUTSIDE, _code(root)))
        self._models += [number] if tree[1:] else []
        for path, module in tree[1:]:
            part = id(module)
            if self._types.get(part) is not type(module):
                self._numbers.pop(part, None)
            elif (known := self._numbers.get(part)) is not None and not owners[known].label:
                # It was called by itself first, as an embedding can be.
                self._adopt(known, number, path)
            self._paths[part], self._types[part] = (path, number), type(module)
        return number

    def inner(self, module: Any, call: int) -> int | None:
        """Return None for a module that is no part of the model. Its time is its caller's."""
        key = id(module)
        if self._types.get(key) is not type(module):
            return None
        if (number := self._numbers.get(key)) is None:
            number = self._numbers[key] = len(self._seen.owners)
            name, root = self._paths[key]
            if (kind := type(module)) not in self._codes:
                self._codes[kind] = _code(module)
            owner = Owner(name, _kind(module), root, self._owner_of(call), self._codes[kind])
            self._seen.owners.append(owner)
        return number

    def hook(self, hook: Any, kind: str, call: int) -> int:
        """One function is one hook, on however many modules or tensors it is."""
        function = function_of(hook)
        # The hooks that shard a model are one part, as only their sum means anything.
        key = (
            kind
            if kind == PARALLEL_HOOK
            else (id(getattr(function, "__code__", type(function))), kind)
        )
        if (number := self._numbers.get(key)) is None:
            number = self._numbers[key] = len(self._seen.owners)
            name = getattr(function, "__qualname__", type(function).__name__)
            name, place = name.rpartition("<locals>.")[2], _place(function)
            name, place = (kind, None) if kind == PARALLEL_HOOK else (name, place)
            self._seen.owners.append(Owner(name, kind, OUTSIDE, self._owner_of(call), place, True))
        return number

    def settle(self) -> None:
        """Put its class before the names of each outermost module, unless it is the one model."""
        owners, counts = self._seen.owners, Counter[str]()
        roots = [number for number, each in enumerate(owners) if each.root == number]
        models = [each for each in roots if each in self._models] or roots
        prefixes = {}
        for number in roots:
            if models != [number]:
                counts[kind := owners[number].kind] += 1
                prefixes[number] = kind if counts[kind] == 1 else f"{kind}#{counts[kind]}"
        for owner in owners:
            if owner.root in prefixes:
                owner.label = ".".join(filter(None, (prefixes[owner.root], owner.label)))

    def _owner_of(self, call: int) -> int:
        return self._seen.calls[call][0] if call >= 0 else OUTSIDE

    def _adopt(self, known: int, root: int, path: str) -> None:
        for owner in self._seen.owners:
            if owner.root == known:
                owner.root, owner.label = root, ".".join(filter(None, (path, owner.label)))


def function_of(hook: Any) -> Any:
    """Return the function behind a partial, a method or an object that can be called."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    return hook if inspect.isroutine(hook) else type(hook).__call__


def module_of(function: Any) -> str:
    return f"{getattr(function, '__module__', None)}."


def without_compile(model: Any) -> Any:
    """Return the module that `torch.compile` has wrapped, or else `model` itself."""
    return model._orig_mod if isinstance(model, OptimizedModule) else model


def _whole_around(part: Any) -> Any:
    whole = _trainers_model[0]() if _trainers_model else None
    if whole is None or whole is part:
        return None
    return whole if any(each is part for each in whole.modules()) else None


def _kind(module: Any) -> str:
    if not isinstance(module, torch.nn.Module):
        return str(getattr(module, "__name__", type(module).__name__))
    return type(without_compile(module)).__name__


def _code(module: Any) -> Place | None:
    if not isinstance(module, torch.nn.Module):
        return _place(module)
    # TorchScript's `forward` raises when it is read from the class.
    return _place(next(vars(c)["forward"] for c in type(module).__mro__ if "forward" in vars(c)))


def _place(function: Any) -> Place | None:
    if module_of(function).startswith(OF_TORCH):
        return None
    code = getattr(inspect.unwrap(function), "__code__", None)
    if not isinstance(code, CodeType):
        return None
    return Place.start_of(code)


def _is_on_several_gpus(root: Any) -> bool:
    if isinstance(root, torch.nn.DataParallel):
        return len(root.device_ids) > 1
    weights = root.parameters() if isinstance(root, torch.nn.Module) else ()
    return len({each.get_device() for each in weights if each.is_cuda}) > 1
