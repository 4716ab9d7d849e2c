"""`instrument`: the one decorator."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar, overload

from typing_extensions import Unpack

from otel_train.api import phases
from otel_train.api.phase import Phase, require_plain
from otel_train.base import origin, settings
from otel_train.base.guard import contained
from otel_train.base.settings import SettingError, SettingKeywords
from otel_train.runtime import current

T = TypeVar("T", bound=Callable[..., Any])

_METHODS = {
    "fit": "training_loop",
    "train": "training_loop",
    "run": "training_loop",
    "validate": "validation",
    "evaluate": "validation",
    "save_checkpoint": "checkpoint_save",
    "load_checkpoint": "checkpoint_load",
}
_PHASES = phases.BY_NAME | {"validation": phases.validation}


@overload
def instrument(target: T, /) -> T: ...


@overload
def instrument(
    *,
    hooks: bool = True,
    methods: Mapping[str, str] | None = None,
    **arguments: Unpack[SettingKeywords],
) -> Callable[[T], T]: ...


def instrument(
    target: Any = None,
    /,
    *,
    hooks: bool = True,
    methods: Mapping[str, str] | None = None,
    **arguments: Unpack[SettingKeywords],
) -> Any:
    """Trace a training function, or a trainer class.

    A function becomes the training loop. On a class, `fit`, `train` and `run` do, and `validate`,
    `evaluate`, `save_checkpoint` and `load_checkpoint` become their phases; `methods` maps further
    method names to phases. While such a call runs, hooks in torch find the phases inside it,
    unless `hooks` is False. Other keywords are settings (docs/settings.md), and a wrong one raises
    here.
    """
    settings.check(arguments)
    if not isinstance(hooks, bool):
        raise SettingError(f"hooks={hooks!r} must be True or False")

    def decorate(target: Any) -> Any:
        if isinstance(target, type):
            return _instrument_class(target, methods or {}, hooks, arguments)
        if methods:
            raise SettingError("methods is for a class, and this is a function")
        return _traced(target, phases.training_loop, hooks, arguments)

    return decorate if target is None else decorate(target)


@contextmanager
def hooked() -> Iterator[None]:
    """Let torch's hooks find this thread's phases for the length of the block."""
    machine = current.attach()
    lease = None
    if machine is not None and not machine.hooked:
        with contained("installing the hooks"):
            from otel_train.hooks import leasing

            lease = leasing.lease(machine)
    try:
        yield
    finally:
        if lease is not None:
            with contained("removing the hooks"):
                lease.release()


def _traced(
    function: Any, phase: Callable[..., Phase], hooks: bool, arguments: Mapping[str, Any]
) -> Any:
    require_plain(function)
    takes_path = phase in (phases.checkpoint_save, phases.checkpoint_load)

    @functools.wraps(function)
    def traced(*args: Any, **kwargs: Any) -> Any:
        origin.note_function(function)
        current.start(arguments)
        span = phase(_path_among(*args, *kwargs.values())) if takes_path else phase()
        with hooked() if hooks else nullcontext(), span:
            return function(*args, **kwargs)

    return traced


def _instrument_class(
    cls: type, methods: Mapping[str, str], hooks: bool, arguments: Mapping[str, Any]
) -> type:
    import torch

    chosen = {name: phase for name, phase in _METHODS.items() if hasattr(cls, name)}
    if getattr(cls, "train", None) is torch.nn.Module.train:
        del chosen["train"]
    for name, phase in methods.items():
        if not hasattr(cls, name):
            raise SettingError(f"methods: {settings.unknown('method', name, dir(cls))}")
        if phase not in _PHASES:
            raise SettingError(f"methods: {settings.unknown('phase', str(phase), _PHASES)}")
        chosen[name] = phase
    if not chosen:
        raise SettingError(
            f"{cls.__name__} has none of the methods {', '.join(_METHODS)}: "
            "name its loop, as in methods={'my_loop': 'training_loop'}"
        )
    for name, phase in chosen.items():
        method = inspect.getattr_static(cls, name)
        if isinstance(method, staticmethod | classmethod):
            traced = _traced(method.__func__, _PHASES[phase], hooks, arguments)
            setattr(cls, name, type(method)(traced))
        elif callable(method) or name in methods:
            setattr(cls, name, _traced(method, _PHASES[phase], hooks, arguments))
    return cls


def _path_among(*values: Any) -> Any:
    return next((value for value in values if isinstance(value, str | os.PathLike)), None)
