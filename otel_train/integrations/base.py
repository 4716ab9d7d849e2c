"""All that a framework's file may use: the base classes, the trainer's loop, and batch counts."""

import functools
from typing import Any, TypeVar

from typing_extensions import Unpack

from otel_train.api import phases
from otel_train.base.settings import SettingKeywords, check
from otel_train.integrations import counts
from otel_train.integrations.loop import TrainerLoop, Write, guarded

__all__ = ["Callback", "ConfiguredCallback", "TrainerLoop", "Write", "counts", "guarded", "phases"]

C = TypeVar("C", bound="Callback")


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


class ConfiguredCallback(Callback):
    """What Cosmos and FastGen share: they hand a callback their `config`, and call every hook."""

    config: Any = None
    every_n: int | None = None
    """The metrics window, if the config names none."""

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return _ignore

    def on_optimizer_init_start(self, model: Any = None) -> None:
        self._running().switch(phases.optimizer_init())

    def on_load_checkpoint_start(self, model: Any = None) -> None:
        self._running().switch(phases.checkpoint_load())

    def on_training_step_end(self, *_: Any, **__: Any) -> None:
        # One of Cosmos's checkpointers never says that its save has ended.
        self._end_phase()
        self._running().end_update()

    def on_validation_step_end(
        self, model: Any, data_batch: Any, output_batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._end_phase()
        self._log(data_batch, output_batch, *args, **kwargs)
        self._running().end_validation_batch()

    def on_validation_end(self, *_: Any, **__: Any) -> None:
        self._running().end_validation()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._stop()

    def _end_phase(self, *_: Any, **__: Any) -> None:
        self._running().switch(None)

    on_optimizer_init_end = on_load_checkpoint_end = on_save_checkpoint_end = _end_phase

    def _begin_validation_batch(self, *_: Any, **__: Any) -> None:
        self._running().begin_validation_batch()
        self._running().switch(phases.forward())

    def _log(self, batch: Any, output: Any, *args: Any, **kwargs: Any) -> None:
        """Log a batch. The trainer passes its loss next."""
        raise NotImplementedError

    def _configured(self, section: str, name: str, default: Any = None) -> Any:
        return getattr(getattr(self.config, section, None), name, default)

    def _running(self) -> TrainerLoop:
        """Optimizers are made and checkpoints read before training is said to start."""
        if self._loop is None:
            log_every = self._configured("trainer", "logging_iter") or self.every_n
            self._loop = TrainerLoop({"log_every": log_every} | self._settings)
        return self._loop


@functools.cache
def _derive(declared: type, bases: tuple[type, ...]) -> Any:
    namespace = {"__module__": declared.__module__, "_declared": declared}
    return type(declared.__name__, (declared, *bases), namespace)


def _new(declared: type[C]) -> C:
    return declared.__new__(declared)


def _ignore(*args: Any, **kwargs: Any) -> None:
    """Stands for the hooks that have nothing to tell us."""
