"""Iterations and their dataloading, from any iterable of batches."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Generic, TypeVar

from otel_train import schema
from otel_train.record.records import Failure, Iteration, Record
from otel_train.runtime import current
from otel_train.runtime.guard import contain, contained

if TYPE_CHECKING:
    from otel_train.record.structure import Structure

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
        structure = current.attach()
        if structure is None:
            return iter(self._loader)
        return _Pass(structure, self._accumulate).over(self._loader)

    def __next__(self) -> T:
        if self._batches is None:
            self._batches = iter(self)
        return next(self._batches)


class _Pass:
    def __init__(self, structure: "Structure", accumulate: int) -> None:
        self._structure = structure
        self._accumulate = accumulate
        self._iteration: Iteration | None = None
        self._batches = 0
        self._fetch: Record | None = None
        self._body_works = False

    def over(self, loader: Iterable[T]) -> Iterator[T]:
        batches = None
        try:
            while True:
                fetch = self._begin(first=batches is None)
                try:
                    if batches is None:
                        batches = iter(loader)
                    batch = next(batches)
                except StopIteration:
                    self._exhausted(fetch)
                    return
                except BaseException as error:
                    self._failed(fetch, error)
                    raise
                self._fetched(fetch)
                yield batch
        except GeneratorExit:
            self._abandoned()
            raise

    def _open(self) -> Iteration | None:
        """Our iteration, if it is still open, and this is still its thread and its run."""
        iteration = self._iteration
        if (
            iteration is None
            or iteration.end_ns
            or current.threads.structure is not self._structure
        ):
            return None
        return iteration

    def _begin(self, *, first: bool) -> Record | None:
        structure = self._structure
        if current.threads.structure is not structure:
            return None
        try:
            observer = structure.recorder.observer
            iteration = self._open()
            if iteration is not None and not self._body_works:
                self._body_works = self._worked(iteration)
            if iteration is not None and self._batches >= self._accumulate:
                structure.close(iteration)
                iteration = None
            if iteration is None:
                if observer is not None:
                    observer.before(schema.ITERATION)
                self._start_iteration(first)
            if observer is not None:
                observer.before(schema.DATALOADING)
            return structure.open_phase(schema.DATALOADING)
        except Exception as error:
            contain("iterations", error)
            return None

    def _start_iteration(self, first: bool) -> None:
        structure = self._structure
        if (left_open := structure.iteration) is not None and left_open.auto:
            structure.close(left_open)
        self._iteration, self._batches = None, 0
        if structure.iteration is None:
            if first and structure.validation is None:
                structure.new_epoch()
            # Undecided until the loader shows that it has another batch.
            self._iteration = structure.open_iteration(decided=False)
            self._iteration.auto = True

    def _fetched(self, fetch: Record | None) -> None:
        self._batches, self._fetch = self._batches + 1, fetch
        try:
            self._confirm()
            if fetch is not None:
                self._structure.close(fetch)
        except Exception as error:
            contain("iterations", error)

    def _worked(self, iteration: Iteration) -> bool:
        """Whether anything was recorded since the last fetch."""
        moved = self._fetch is None or self._structure.recorder.moved_ns != self._fetch.end_ns
        return moved or iteration.logs is not None

    def _confirm(self) -> None:
        iteration = self._iteration
        if iteration is not None and not iteration.decided:
            if iteration.validation is None:
                self._structure.make_training(iteration)
            else:
                self._structure.make_validation(iteration)

    @contained("iterations")
    def _exhausted(self, fetch: Record | None) -> None:
        if fetch is not None:
            fetch.void = not fetch.shared
            self._structure.close(fetch)
        if (iteration := self._open()) is not None:
            if iteration.decided:
                self._structure.close(iteration)
            else:
                self._structure.discard_iteration(iteration)

    @contained("iterations")
    def _failed(self, fetch: Record | None, error: BaseException) -> None:
        self._confirm()
        if (record := self._open() or fetch) is not None:
            self._structure.close(record, Failure.of(error))

    @contained("iterations")
    def _abandoned(self) -> None:
        # Python does not tell a generator why its loop was left. If it was an exception, that
        # reaches the enclosing span next, and the structure then marks this iteration too.
        if (iteration := self._open()) is not None:
            # A `break` at the top of the body: the batch was fetched, but no update was done.
            idle = self._body_works and self._batches == 1 and not self._worked(iteration)
            left = Failure(message="break", interrupted=True, is_error=False) if idle else None
            self._structure.close(iteration, left)
            self._structure.abandoned = iteration
