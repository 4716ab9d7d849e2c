"""What `ot.forward()` and its like return: a context manager, a decorator, and start and stop."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, TypeVar, cast

from otel_train.base import dynamo
from otel_train.base.guard import contain, contained
from otel_train.runtime import current, saves

F = TypeVar("F", bound=Callable[..., Any])
P = TypeVar("P", bound="Phase")


class Phase:
    """A span that is placed by hand. Use it in `with`, as a decorator, or by `start` and `stop`.

    It holds no state, so one object can be used again and in several threads, and `stop` may be
    called on another object of the same name than `start` was.
    """

    __slots__ = ("_attributes", "_step", "name")

    def __init__(
        self, name: str, attributes: Mapping[str, Any] | None = None, step: int | None = None
    ) -> None:
        self.name = name
        self._attributes = attributes
        self._step = step

    def __enter__(self: P) -> P:
        if (machine := current.threads.machine or current.attach()) is not None:
            try:
                machine.manual.enter(self.name, self._attributes, self._step)
            except Exception as fault:
                contain(self.name, fault)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if (machine := current.threads.machine) is not None:
            try:
                machine.manual.exit(self.name, error)
            except Exception as fault:
                contain(self.name, fault)

    def start(self: P) -> P:
        """Open the span, for code whose start and end are in different callbacks."""
        if (machine := current.threads.machine) is not None:
            with contained(self.name):
                machine.manual.end_forgotten(self.name)
        return self.__enter__()

    def stop(self, error: BaseException | None = None) -> None:
        """Close the innermost open span of this name; as failed, if `error` is given."""
        self.__exit__(None, error, None)

    def __call__(self, function: F) -> F:
        require_plain(function)

        @functools.wraps(function)
        def traced(*args: Any, **kwargs: Any) -> Any:
            if dynamo.compiling():
                return function(*args, **kwargs)
            with self:
                return function(*args, **kwargs)

        return cast(F, traced)


class Save(Phase):
    """A save in another thread than the loop's is no pause of the training."""

    __slots__ = ()

    def __enter__(self: P) -> P:
        with contained(self.name):
            if saves.begin(self._attributes or {}):
                return self
        return Phase.__enter__(self)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with contained(self.name):
            if saves.end(error):
                return
        super().__exit__(kind, error, traceback)


class _Off(Phase):
    """The phases of each step while tracing is off. Entering and leaving it run no Python code."""

    __slots__ = ()


OFF = _Off("off")
setattr(_Off, "__enter__", itertools.repeat(OFF).__next__)  # noqa: B010
setattr(_Off, "__exit__", "".format)  # noqa: B010


def require_plain(function: Any) -> None:
    """Raise unless `function` does its work during the call, which is what a span can time."""
    if not callable(function):
        raise TypeError(f"expected a function to trace, not {function!r}; settings are keywords")
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise TypeError(
            f"{function.__qualname__} does its work after the call has returned, so a decorator "
            "cannot time it: put a `with` block inside it"
        )
