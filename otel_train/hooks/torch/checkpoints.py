"""These hooks report the checkpoints of torch, and of libraries that write several files."""

import functools
import io
import os
import sys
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

_SAVE, _LOAD = schema.CHECKPOINT_SAVE, schema.CHECKPOINT_LOAD


def install(patches: Patches) -> None:
    # The functions that open the file, which `from torch import save` cannot get around.
    patches.wrap(torch.serialization, "_open_zipfile_writer", _zip_writer)
    patches.wrap(torch.serialization, "_open_file_like", _file_opener)
    patches.when_imported("safetensors.torch", _install_safetensors)
    patches.when_imported("torch.distributed.checkpoint", _install_distributed)
    patches.when_imported("accelerate.accelerator", _install_accelerate)
    patches.when_imported("transformers.modeling_utils", _install_models)
    patches.when_imported("transformers.trainer", _install_trainer)
    patches.when_imported("ray.train.v2._internal.execution.context", _install_ray)


def begin(machine: LoopMachine, name: str, target: Any, mode: str = "sync") -> Record | None:
    attributes = {schema.CHECKPOINT_MODE: mode} if name is _SAVE else {}
    path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
    if isinstance(path, str | os.PathLike):
        attributes[schema.CHECKPOINT_PATH] = os.fsdecode(path)
    return machine.begin_checkpoint(name, attributes)


def by_argument(name: str, position: int, keyword: str) -> Begin:
    """Begin a checkpoint whose path is an argument of the call."""

    def begin_at_path(machine: LoopMachine, /, *args: Any, **kwargs: Any) -> Record | None:
        return begin(machine, name, args[position] if args[position:] else kwargs.get(keyword))

    return begin_at_path


@contextmanager
def _while_open(name: str, target: Any, opener: Callable[[], Any]) -> Iterator[Any]:
    machine = threads.machine
    record = safely(begin, machine, name, target)
    error = None
    try:
        with opener() as file:
            yield file
    except BaseException as raised:
        error = raised
        raise
    finally:
        if machine is not None and record is not None:
            safely(machine.end, record, error)


def _zip_writer(original: Callable[..., Any]) -> Callable[..., AbstractContextManager[Any]]:
    def open_writer(target: Any, *args: Any, **kwargs: Any) -> Any:
        opener = functools.partial(original, target, *args, **kwargs)
        return _while_open(_SAVE, target, opener) if threads.machine else opener()

    return open_writer


def _file_opener(original: Callable[..., Any]) -> Callable[..., AbstractContextManager[Any]]:
    def open_file(target: Any, mode: str) -> Any:
        # Pickling a tensor goes through here too, always in memory.
        if threads.machine is None or isinstance(target, io.BytesIO):
            return original(target, mode)
        name = _SAVE if "w" in mode else _LOAD
        return _while_open(name, target, lambda: original(target, mode))

    return open_file


def _install_safetensors(patches: Patches, module: Any) -> None:
    def save(machine: LoopMachine, /, tensors: Any, filename: Any, **_: Any) -> Record | None:
        return begin(machine, _SAVE, filename)

    def loader(original: Callable[..., Any]) -> Callable[..., Any]:
        def safe_open(filename: Any, *args: Any, **kwargs: Any) -> Any:
            opener = functools.partial(original, filename, *args, **kwargs)
            # Only load_file is sure to use the result in a `with` block.
            in_load_file = sys._getframe(1).f_globals is vars(module)
            timing = in_load_file and threads.machine is not None
            return _while_open(_LOAD, filename, opener) if timing else opener()

        return safe_open

    patches.time(module, "serialize_file", save)
    patches.wrap(module, "safe_open", loader)


def _install_distributed(patches: Patches, module: Any) -> None:
    def in_folder(name: str) -> Begin:
        return lambda machine, /, *args, **kwargs: begin(machine, name, _folder(kwargs))

    patches.time(module, "save", in_folder(_SAVE))
    patches.time(module, "load", in_folder(_LOAD))
    patches.wrap(module, "async_save", _async_save)


def _install_accelerate(patches: Patches, module: Any) -> None:
    patches.time(module.Accelerator, "save_state", by_argument(_SAVE, 1, "output_dir"))
    patches.time(module.Accelerator, "load_state", by_argument(_LOAD, 1, "input_dir"))


def _install_models(patches: Patches, module: Any) -> None:
    save = by_argument(_SAVE, 1, "save_directory")
    patches.time(module.PreTrainedModel, "save_pretrained", save, _end_model)


def _install_trainer(patches: Patches, module: Any) -> None:
    def save(
        machine: LoopMachine, trainer: Any, /, output_dir: Any = None, *_: Any, **__: Any
    ) -> Record | None:
        return begin(machine, _SAVE, output_dir or trainer.args.output_dir)

    patches.time(module.Trainer, "save_model", save, _end_model)


def _end_model(machine: LoopMachine, save: Record, error: BaseException | None) -> None:
    """Measure a model's folder without its subfolders, which are often earlier checkpoints."""
    try:
        if len(save.paths) == 1:
            checkpoints.note_size(save, nested=False)
    finally:
        machine.end(save, error)


def _install_ray(patches: Patches, module: Any) -> None:
    def report(
        machine: LoopMachine,
        context: Any,
        /,
        metrics: Any,
        checkpoint: Any = None,
        *_: Any,
        **__: Any,
    ) -> Record | None:
        # It returns when every worker has reported, and this one's checkpoint is copied.
        if checkpoint is None:
            return machine.begin_wait("ray.train.report")
        return begin(machine, _SAVE, checkpoint.path)

    # Not `ray.train.report`, which a function that was sent to the worker has by another name.
    patches.time(module.TrainContext, "report", report)


def _folder(kwargs: dict[str, Any]) -> Any:
    storage = kwargs.get("storage_writer") or kwargs.get("storage_reader")
    return kwargs.get("checkpoint_id") or getattr(storage, "path", None)


def _async_save(original: Callable[..., Any]) -> Callable[..., Any]:
    save = followed(original, _follow_write)
    return timed(save, lambda machine, /, *_, **kw: begin(machine, _SAVE, _folder(kw), "async"))


def _follow_write(result: Any, /, *args: Any, **kwargs: Any) -> None:
    if threads.machine is None or (write := threads.machine.begin_write()) is None:
        return

    @contained("a torch hook")
    def done(future: "Future[Any]") -> None:
        cancelled = Failure(message="cancelled", interrupted=True)
        write.end(cancelled if future.cancelled() else Failure.of(future.exception()))

    getattr(result, "upload_completion", result).add_done_callback(done)
