"""The base of our callbacks, which become subclasses of a framework's only when one is made."""

import functools
from typing import Any, TypeVar

from typing_extensions import Unpack

from otel_train import settings
from otel_train.integrations.loop import TrainerLoop
from otel_train.settings import SettingKeywords

C = TypeVar("C", bound="Callback")


class Callback:
    """Frameworks check the type of a callback, and importing ours must not import them."""

    def __new__(cls: type[C], *args: Any, **kwargs: Any) -> C:
        bases = tuple(base for base in cls._framework_classes() if not issubclass(cls, base))
        declared: type = cls
        return object.__new__(_derive(declared, bases) if bases else cls)

    def __init__(self, **arguments: Unpack[SettingKeywords]) -> None:
        settings.check(arguments)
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


class ConfiguredCallback(Callback):
    """For trainers that hand each callback their `config`, and call every hook on it."""

    config: Any = None

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return _ignore

    def _configured(self, section: str, name: str, default: Any = None) -> Any:
        return getattr(getattr(self.config, section, None), name, default)

    def _running(self) -> TrainerLoop:
        """Optimizers are made and checkpoints read before training is said to start."""
        if self._loop is None:
            log_every = self._configured("trainer", "logging_iter") or self._default_window()
            self._loop = TrainerLoop({"log_every": log_every} | self._settings)
        return self._loop

    def _default_window(self) -> int | None:
        return None


@functools.cache
def _derive(declared: type, bases: tuple[type, ...]) -> Any:
    namespace = {"__module__": declared.__module__, "_declared": declared}
    return type(declared.__name__, (declared, *bases), namespace)


def _new(declared: type[C]) -> C:
    return declared.__new__(declared)


def _ignore(*args: Any, **kwargs: Any) -> None:
    """Stands for the hooks that have nothing to tell us."""
