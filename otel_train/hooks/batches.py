"""Hooks for batches that come from no loader: through a queue, or from the script's function."""

import functools
import multiprocessing.queues
import operator
import queue
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FrameType, FunctionType
from typing import Any

import wrapt
from torch import is_grad_enabled

from otel_train.hooks.patching import Patches, is_users, safely, threads, timed, uncompiled
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record
from otel_train.record.values import count_samples

_NAMES = re.compile(
    r"_?(get|next|load|fetch|read|sample|make)_((train|random|next)_)?(mini_?)?batch"
)
_MOST_QUEUES = 100

_queues: dict[tuple[CodeType, int], bool] = {}
"""The lines that get batches from a queue, and whether the next one begins a pass."""
_functions = ExitStack()


def install(patches: Patches) -> None:
    for owner in (queue.Queue, multiprocessing.queues.Queue):
        patches.wrap(owner, "get", _queue_get)
    patches.callback(_forget)


def _forget() -> None:
    _queues.clear()
    _functions.close()


def _queue_get(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    @uncompiled
    def get(source: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (machine := threads.machine) is None or machine.inside() is not None:
            return original(source, *args, **kwargs)
        caller = sys._getframe(1)
        line = caller.f_code, caller.f_lineno
        record = safely(_begin_get, machine, line)
        try:
            batch = original(source, *args, **kwargs)
        except BaseException as error:
            if record is not None:
                safely(
                    machine.end, record, StopIteration() if type(error) is queue.Empty else error
                )
            raise
        safely(_end_get, machine, line, record, batch)
        return batch

    return get


def _begin_get(machine: LoopMachine, line: tuple[CodeType, int]) -> Record | None:
    if line not in _queues:
        return None
    first, _queues[line] = _queues[line], False
    return machine.begin_fetch(id(line[0]), first=first, grad=is_grad_enabled())


def _end_get(
    machine: LoopMachine, line: tuple[CodeType, int], record: Record | None, batch: Any
) -> None:
    is_batch = count_samples(batch) is not None
    if record is not None and is_batch:
        machine.fetched(batch)
        machine.end(record)
    elif record is not None:
        # A prefetching thread says so that it has no more.
        _queues[line] = True
        machine.end(record, StopIteration())
    elif is_batch and machine.awaits_batch() and len(_queues) < _MOST_QUEUES:
        # Queues carry many things, so a line counts only once it has brought a batch.
        _queues[line] = True


def find_functions(machine: LoopMachine, frame: FrameType) -> None:
    """In the first update of a loop without a loader: time its functions like `get_batch`."""
    for caller, _ in traceback.walk_stack(frame):
        names = [name for name in caller.f_code.co_names if _NAMES.fullmatch(name)]
        if names and is_users(caller.f_globals.get("__name__") or ""):
            values = {**caller.f_globals, **caller.f_locals}
            classes = {type(values[name]) for name in values.keys() & _used_names(caller.f_code)}
            for name in names:
                for owner in (sys.modules.get(caller.f_globals["__name__"]), *classes):
                    if type(getattr(owner, "__dict__", {}).get(name)) is FunctionType:
                        _time_function(owner, name)


def _used_names(code: CodeType) -> set[str]:
    return {*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars}


def _time_function(owner: Any, name: str) -> None:
    original = vars(owner)[name]

    def begin(machine: LoopMachine, /, *args: Any, **kwargs: Any) -> Record | None:
        # An evaluation often uses the same function, and is told by its calls of the model.
        return (
            machine.begin_fetch(id(original), first=False, grad=True) if is_grad_enabled() else None
        )

    def restore() -> None:
        if vars(owner).get(name) is wrapper:
            setattr(owner, name, original)

    class Timed(wrapt.FunctionWrapper):  # type: ignore[type-arg]
        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            # It is the user's function, which they may send to another process.
            restore()
            return operator.getitem, ((original,), 0)

    call = timed(lambda function, _, args, kwargs: function(*args, **kwargs), begin)
    wrapper = Timed(original, call)
    setattr(owner, name, wrapper)
    _functions.callback(restore)
