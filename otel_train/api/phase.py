"""What `ot.forward()` and its like return: a context manager, a decorator, and start and stop."""

import functools
import inspect
import itertools
import multiprocessing
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar, cast

from otel_train import schema
from otel_train.record.records import Failure, Iteration, Record, now_ns
from otel_train.runtime import current, dynamo
from otel_train.runtime.guard import UNBALANCED, contain, contained, warn_once

if TYPE_CHECKING:
    from otel_train.record.structure import Structure

F = TypeVar("F", bound=Callable[..., Any])
P = TypeVar("P", bound="Phase")

MAX_DEPTH = 100

_BACKWARD, _OPTIMIZER_STEP = schema.BACKWARD, schema.OPTIMIZER_STEP


class Phase:
    """A span that is placed by hand. Use it in `with`, as a decorator, or by `start` and `stop`.

    It holds no state, so one object can be used again and in several threads, and `stop` may be
    called on another object of the same name than `start` was.
    """

    __slots__ = ("_attributes", "_bare", "name")

    def __init__(self, name: str, attributes: Mapping[str, Any] | None = None) -> None:
        self.name = name
        self._attributes = attributes
        self._bare = not attributes and type(self) is Phase

    def __enter__(self: P) -> P:
        structure = current.threads.structure or current.attach()
        if structure is None:
            return self
        try:
            recorder, iteration, name = structure.recorder, structure.iteration, self.name
            stack = recorder.stack
            if recorder.observer is not None:
                recorder.observer.before(name)
            elif self._bare and stack and stack[-1] is iteration and not recorder.on_device:
                # `open_phase` written out for the commonest case: its calls cost more than it does.
                record = Record()
                record.name, record.parent, record.id = name, iteration, next(recorder.ids)
                if name is _BACKWARD:
                    iteration.backwards += 1
                elif name is _OPTIMIZER_STEP:
                    iteration.stepped = record
                stack.append(record)
                record.start_ns = now_ns()
                return self
            self._open(structure)
        except Exception as error:
            contain(self.name, error)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        structure = current.threads.structure
        if structure is None:
            return
        try:
            recorder = structure.recorder
            stack = recorder.stack
            if error is None and len(stack) > 1 and recorder.observer is None:
                record = stack[-1]
                if record.name is self.name and self._bare and not recorder.on_device:
                    # Likewise for `Recorder.close`.
                    recorder.moved_ns = record.end_ns = now_ns()
                    recorder.publish(stack.pop())
                    return
                if record is structure.iteration and self.name is record.name:
                    structure.close_iteration(record)
                    return
            self._close(structure, error)
        except Exception as fault:
            contain(self.name, fault)

    def start(self: P) -> P:
        """Open the span, for code whose start and end are in different callbacks."""
        structure = current.threads.structure
        if structure is not None:
            with contained(self.name):
                self._mend(structure)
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

    def _open(self, structure: "Structure") -> None:
        stack = structure.recorder.stack
        if stack and stack[-1].name is self.name and not stack[-1].void:
            self._open_void(structure)
        else:
            structure.open_phase(self.name, self._attributes)

    def _open_void(self, structure: "Structure") -> None:
        """A phase inside itself is one thing, and gets one span."""
        record = Record()
        record.name, record.void = self.name, True
        structure.recorder.open(record)

    def _close(self, structure: "Structure", error: BaseException | None) -> None:
        record = self._innermost(structure)
        if record is not None:
            structure.close(record, Failure.of(error))
        elif self.name is schema.ITERATION and structure.cut:
            structure.cut -= 1
        else:
            warn_once(UNBALANCED, f"{self.name!r} was stopped, but was not open")

    def _innermost(self, structure: "Structure") -> Record | None:
        for record in reversed(structure.recorder.stack):
            if record.name == self.name and not record.auto:
                return record
        return None

    def _mend(self, structure: "Structure") -> None:
        stack = structure.recorder.stack
        forgotten = self._innermost(structure)
        if forgotten is None and len(stack) >= MAX_DEPTH:
            forgotten = stack[-1]
        if forgotten is not None:
            warn_once(UNBALANCED, f"{forgotten.name!r} was never stopped, so it ends here")
            structure.close(forgotten)


class Span(Phase):
    """A span with a name of the user's, which may well be inside another of that name."""

    __slots__ = ()

    def __enter__(self) -> "Span":
        # A pool's worker does not train, and should leave no run of its own.
        if current.session is None and multiprocessing.current_process().daemon:
            return self
        return super().__enter__()

    def _open(self, structure: "Structure") -> None:
        structure.open_phase(self.name, self._attributes)


class Checkpoint(Phase):
    __slots__ = ()

    def _open(self, structure: "Structure") -> None:
        if structure.recorder.innermost(self.name):
            self._open_void(structure)
        else:
            structure.open_checkpoint(self.name, self._attributes or {})


class TrainingLoop(Phase):
    __slots__ = ()

    def _open(self, structure: "Structure") -> None:
        if structure.window is not None and structure.window.auto:
            structure.close(structure.window)
        if structure.window is not None or structure.validation is not None:
            self._open_void(structure)
        else:
            structure.open_loop(self._attributes)

    def _mend(self, structure: "Structure") -> None:
        """A framework's callback may start its loop inside an instrumented function."""


class ValidationLoop(Phase):
    __slots__ = ()

    def _open(self, structure: "Structure") -> None:
        if structure.validation is not None:
            self._open_void(structure)
        else:
            structure.open_validation(self._attributes)

    def _mend(self, structure: "Structure") -> None:
        """A framework's callback may start its loop inside an instrumented method."""


class OneIteration(Phase):
    __slots__ = ("_step",)

    def __init__(self, step: int | None = None, attributes: Mapping[str, Any] | None = None):
        super().__init__(schema.ITERATION, attributes)
        self._step = step

    def _open(self, structure: "Structure") -> None:
        iteration = structure.iteration
        if iteration is None:
            iteration = structure.open_iteration(self._attributes)
        elif not iteration.decided:
            self._take_over(structure, iteration)
        else:
            self._open_void(structure)
        if self._step is not None:
            if iteration.validation is None:
                iteration.step = self._step
            else:
                iteration.set(schema.BATCH, self._step)

    def _take_over(self, structure: "Structure", iteration: Iteration) -> None:
        """The hooks began this iteration at its fetch, just before the user's block."""
        iteration.auto, iteration.clues = False, None
        if structure.validation is None or structure.validation.auto:
            structure.make_training(iteration)
        else:
            structure.make_validation(iteration)
        structure.recorder.describe(iteration, self._attributes or {})

    def _mend(self, structure: "Structure") -> None:
        # An iteration outside an open validation loop is not this one's predecessor.
        if structure.iteration is not None:
            super()._mend(structure)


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
