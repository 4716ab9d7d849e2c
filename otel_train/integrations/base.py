"""Holds what a framework's file uses: base classes, the trainer's loop, and batch counts.

`hooks/registry.py` says what such a file defines.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from typing_extensions import Unpack

from otel_train.api import phases
from otel_train.base.settings import SettingKeywords, check
from otel_train.integrations import counts
from otel_train.integrations.loop import TrainerLoop, guarded

__all__ = ["Callback", "Launch", "TrainerLoop", "argument", "counts", "guarded", "phases"]

C = TypeVar("C", bound="Callback")


class Launch(Protocol):
    """What `otel-train run` gives to a framework's `attach`."""

    def when_imported(self, module: str, attach: Callable[[Any], None]) -> None:
        """Call `attach` with that module, now or when the user imports it."""

    def traced_in_worker(self, function: Callable[[], Any]) -> Callable[[], Any]:
        """Return `function` so that it is traced in whichever process it is sent to."""


def argument(position: int, keyword: str) -> Callable[..., Any]:
    """Return a function that picks one argument of a call. A method's `self` has position 0."""
    return lambda *args, **kwargs: args[position] if args[position:] else kwargs.get(keyword)


class Callback:
    """Becomes a subclass of the framework's callback only when one is made.

    Frameworks check the type of a callback, and importing ours must not import them.
    """

    def __new__(cls: type[C], *args: Any, **kwargs: Any) -> C:
        bases = tuple(base for base in cls._framework_classes() if not issubclass(cls, base))
        declared: type = cls
        return object.__new__(_derive(declared, bases) if bases else cls)

    def __init__(self, **arguments: Unpack[SettingKeywords]) -> None:
        check(arguments)
        self._settings = arguments
        self._loop: TrainerLoop | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Trainers pickle their callbacks for the ranks that they spawn.
        declared = vars(type(self)).get("_declared", type(self))
        return _new, (declared,), vars(self) | {"_loop": None}

    @classmethod
    def _framework_classes(cls) -> list[type]:
        """The framework's base class for callbacks; several, if it goes by several names."""
        raise NotImplementedError

    def _stop(self, error: BaseException | None = None) -> None:
        loop, self._loop = self._loop, None
        if loop is not None:
            loop.stop(error)


@functools.cache
def _derive(declared: type, bases: tuple[type, ...]) -> Any:
    namespace = {"__module__": declared.__module__, "_declared": declared}
    return type(declared.__name__, (declared, *bases), namespace)


def _new(declared: type[C]) -> C:
    return declared.__new__(declared)
