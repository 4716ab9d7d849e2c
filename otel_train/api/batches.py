"""Iterations and their dataloading, from any iterable of batches."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from otel_train.base.guard import contain
from otel_train.record.records import LoaderPass
from otel_train.runtime import current

if TYPE_CHECKING:
    from otel_train.record.machine import LoopMachine

T = TypeVar("T")


class Iterations(Generic[T]):
    """The batches of a loader. Each pass over it is an epoch."""

    def __init__(self, loader: Iterable[T], accumulate: int) -> None:
        self._loader = loader
        self._accumulate = accumulate
        self._batches: Iterator[T] | None = None

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[T]:
        machine = current.attach()
        return iter(self._loader) if machine is None else self._one_pass(machine)

    def __next__(self) -> T:
        if self._batches is None:
            self._batches = iter(self)
        return next(self._batches)

    def _one_pass(self, machine: "LoopMachine") -> Iterator[T]:
        loader_pass, batches = LoaderPass(self._accumulate), None

        def report(event: Callable[..., None], *arguments: Any) -> None:
            # A generator can outlast its run, and be resumed or collected in another thread.
            if current.threads.machine is machine:
                try:
                    event(loader_pass, *arguments)
                except Exception as fault:
                    contain("iterations", fault)

        while True:
            report(machine.manual.begin_batch)
            try:
                if batches is None:
                    batches = iter(self._loader)
                batch = next(batches)
            except BaseException as error:
                report(machine.manual.end_batch, error)
                if isinstance(error, StopIteration):
                    return
                raise
            report(machine.manual.end_batch, None, batch)
            try:
                yield batch
            except GeneratorExit:
                report(machine.manual.leave_batches)
                raise
