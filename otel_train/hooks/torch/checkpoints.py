"""Hooks for torch's checkpoints, and the means to time those of other libraries."""

import functools
import io
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from otel_train.base import schema
from otel_train.base.guard import contained
from otel_train.hooks.patching import Begin, Patches, followed, safely, threads, timed
from otel_train.record import checkpoints
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Failure, Record
from otel_train.runtime import saves

_SAVE, _LOAD = schema.CHECKPOINT_SAVE, schema.CHECKPOINT_LOAD


def install(patches: Patches) -> None:
    # The functions that open the file, which `from torch import save` cannot get around.
    patches.wrap(torch.serialization, "_open_zipfile_writer", _zip_writer)
    patches.wrap(torch.serialization, "_open_file_like", _file_opener)
    patches.when_imported("torch.distributed.checkpoint", _install_distributed)


def begin(machine: LoopMachine, name: str, target: Any, mode: str = "sync") -> Record | None:
    attributes = {schema.CHECKPOINT_MODE: mode} if name is _SAVE else {}
    if (path := _path_of(target)) is not None:
        attributes[schema.CHECKPOINT_PATH] = path
    return machine.checkpoints.begin(name, attributes)


def _path_of(target: Any) -> str | None:
    path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
    return os.fsdecode(path) if isinstance(path, str | os.PathLike) else None


@contextmanager
def _while_open(name: str, target: Any, opener: Callable[[], Any]) -> Iterator[Any]:
    end, error = safely(_begin_file, name, target), None
    try:
        with opener() as file:
            yield file
    except BaseException as raised:
        error = raised
        raise
    finally:
        if end is not None:
            safely(end, error)


def _begin_file(name: str, target: Any) -> Callable[[BaseException | None], object] | None:
    """Return what ends the span. In a thread without hooks, only a save gets here."""
    if (machine := threads.machine) is not None:
        record = begin(machine, name, target)
        return None if record is None else functools.partial(machine.end, record)
    callers = (frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(None))
    # `async_save` already has its spans.
    if any(each.startswith("torch.distributed.checkpoint") for each in callers):
        return None
    return saves.end if saves.begin({schema.CHECKPOINT_PATH: _path_of(target)}) else None


def _zip_writer(original: Callable[..., Any]) -> Callable[..., AbstractContextManager[Any]]:
    def open_writer(target: Any, *args: Any, **kwargs: Any) -> Any:
        opener = functools.partial(original, target, *args, **kwargs)
        is_timed = threads.machine is not None or _path_of(target) is not None
        return _while_open(_SAVE, target, opener) if is_timed else opener()

    return open_writer


def _file_opener(original: Callable[..., Any]) -> Callable[..., AbstractContextManager[Any]]:
    def open_file(target: Any, mode: str) -> Any:
        # Pickling a tensor goes through here too, always in memory.
        if threads.machine is None or isinstance(target, io.BytesIO):
            if threads.machine is not None and "r" in mode:
                safely(_note_load_from_memory, threads.machine, target)
            return original(target, mode)
        name = _SAVE if "w" in mode else _LOAD
        return _while_open(name, target, lambda: original(target, mode))

    return open_file


def _note_load_from_memory(machine: LoopMachine, buffer: io.BytesIO) -> None:
    # A checkpoint is a zip file, and a pickled tensor is none.
    if not buffer.closed and buffer.getvalue().startswith(b"PK"):
        machine.checkpoints.note_load("")


def timed_opener(module: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that opens a checkpoint. Only `module` is sure to call it in a `with`."""

    def open_file(filename: Any, *args: Any, **kwargs: Any) -> Any:
        opener = functools.partial(original, filename, *args, **kwargs)
        timing = sys._getframe(1).f_globals is vars(module) and threads.machine is not None
        return _while_open(_LOAD, filename, opener) if timing else opener()

    return open_file


def _install_distributed(patches: Patches, module: Any) -> None:
    def in_folder(name: str) -> Begin:
        return lambda machine, /, *args, **kwargs: begin(machine, name, _folder(kwargs))

    patches.time(module, "save", in_folder(_SAVE))
    patches.time(module, "load", in_folder(_LOAD))
    patches.wrap(module, "async_save", _async_save)


def end_without_subfolders(machine: LoopMachine, save: Record, error: BaseException | None) -> None:
    """Measure a model's folder without its subfolders, which are often earlier checkpoints."""
    try:
        if len(save.paths) == 1:
            checkpoints.note_size(save, nested=False)
    finally:
        machine.end(save, error)


def _folder(kwargs: dict[str, Any]) -> Any:
    storage = kwargs.get("storage_writer") or kwargs.get("storage_reader")
    return kwargs.get("checkpoint_id") or getattr(storage, "path", None)


def _async_save(original: Callable[..., Any]) -> Callable[..., Any]:
    save = followed(original, _follow_write)
    return timed(save, lambda machine, /, *_, **kw: begin(machine, _SAVE, _folder(kw), "async"))


def _follow_write(result: Any, /, *args: Any, **kwargs: Any) -> None:
    if threads.machine is None or (write := threads.machine.checkpoints.begin_write()) is None:
        return

    @contained("a torch hook")
    def done(future: "Future[Any]") -> None:
        cancelled = Failure(message="cancelled", interrupted=True)
        write.end(cancelled if future.cancelled() else Failure.of(future.exception()))

    getattr(result, "upload_completion", result).add_done_callback(done)
