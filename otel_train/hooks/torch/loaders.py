"""These hooks report the fetches of torch's DataLoader, and of the loaders that are built on it."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from otel_train.hooks.patching import Begin, Patches, safely, threads, uncompiled
from otel_train.hooks.torch import inspection
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record
from otel_train.runtime import current
from otel_train.sensors import workers

_WORKER_MODULES = (
    "torch.utils.data._utils.worker",
    "torchdata.stateful_dataloader.stateful_dataloader",
)

_started: "weakref.WeakSet[Any]" = weakref.WeakSet()
_latest: list[Callable[[], Any]] = [lambda: None]
"""The started iterator that was asked last, which spares the search."""


def install(patches: Patches) -> None:
    time_fetches(patches, _BaseDataLoaderIter, "_num_yielded")
    patches.time(DataLoader, "__init__", lambda machine, /, *_, **__: machine.fetches.loader_made())
    if current.session is not None and (sampler := current.session.sampler) is not None:
        patches.after(_BaseDataLoaderIter, "__init__", _before_workers)
        for name in _WORKER_MODULES:
            patches.when_imported(name, functools.partial(_sample_workers, sampler.born_s))


def _before_workers(_: None, iterator: Any, /, *args: Any, **kwargs: Any) -> None:
    if iterator._num_workers:
        workers.open_channel()


def _sample_workers(born_s: float, patches: Patches, module: Any) -> None:
    patches.replace(
        module, workers.LOOP, lambda loop: workers.sampled(module.__name__, loop, born_s)
    )


def time_fetches(patches: Patches, iterator_class: type, counter: str) -> None:
    """Make each `next` of these iterators a fetch. Their `counter` is 0 at the start of a pass."""

    def begin(machine: LoopMachine, iterator: Any) -> Record | None:
        # A stateful loader resumes in mid-pass, and persistent workers use one iterator for all.
        first = getattr(iterator, counter, None) == 0
        if _latest[0]() is not iterator:
            first |= iterator not in _started
            _started.add(iterator)
            _latest[0] = weakref.ref(iterator)
        return machine.fetches.begin(id(iterator), first, is_grad_enabled())

    patches.wrap(iterator_class, "__next__", lambda original: _fetching(original, begin))


def _fetching(original: Callable[..., Any], begin: Begin) -> Callable[..., Any]:
    @functools.wraps(original)
    @uncompiled
    def fetch(*args: Any) -> Any:
        if is_dynamo_compiling() or (machine := threads.machine) is None:
            return original(*args)
        if (record := safely(begin, machine, *args)) is None:
            return original(*args)
        try:
            batch = original(*args)
        except BaseException as error:
            safely(machine.end, record, error)
            raise
        safely(machine.fetches.end, record, batch)
        if inspection.steps and (step := inspection.steps.get(machine)):
            safely(step.setup.note_batch, batch, args[0])
        return batch

    return fetch


def _begin_fetch(machine: LoopMachine, batches: Iterator[Any], first: bool) -> Record | None:
    return machine.fetches.begin(id(batches), first, is_grad_enabled())


_next = _fetching(lambda batches, first: next(batches), _begin_fetch)


def timed_generator(original: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
    @functools.wraps(original)
    def iterate(loader: Any) -> Iterator[Any]:
        batches, first = original(loader), True
        while True:
            try:
                yield _next(batches, first)
            except StopIteration:
                return
            first = False

    return iterate
