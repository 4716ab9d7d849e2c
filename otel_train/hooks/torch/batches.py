"""These hooks report batches that come from a queue or from the script's function, not a loader.

A loop that turns out to have a loader keeps none of these hooks after its first backward pass.
"""

import functools
import multiprocessing.queues
import queue
import re
import sys
import traceback
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import is_grad_enabled

from otel_train.hooks.detours import is_diverted
from otel_train.hooks.patching import Patches, is_users, safely, threads, timed, uncompiled
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record
from otel_train.record.values import count_samples

_NAMES = re.compile(
    r"_?(get|next|load|fetch|read|sample|make)_((train|random|next)_)?(mini_?)?batch"
)
_MOST_QUEUES = 100

Line = tuple[CodeType, int]


class _Queues:
    """The hooks on queues are on trial until a loader feeds the training."""

    def __init__(self) -> None:
        self.lines: dict[Line, bool] = {}
        """The lines that get batches from a queue, and whether the next batch begins a pass."""
        self.patches = Patches()
        self.on_trial = False

    def end_trial(self) -> None:
        """Leave queues alone from now on, unless one has brought batches too."""
        self.on_trial = False
        if not self.lines:
            self.patches.close()


queues, _functions = _Queues(), Patches()


def install(patches: Patches) -> None:
    patches.callback(queues.patches.close)
    patches.callback(queues.lines.clear)
    patches.callback(_functions.close)
    queues.on_trial = True
    for owner in (queue.Queue, multiprocessing.queues.Queue):
        queues.patches.wrap(owner, "get", _queue_get)


def _queue_get(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    @uncompiled
    def get(source: Any, /, *args: Any, **kwargs: Any) -> Any:
        machine = threads.machine
        line = machine and machine.inside() is None and safely(_users_line, sys._getframe(1))
        if machine is None or not line:
            return original(source, *args, **kwargs)
        record = safely(machine.fetches.begin_guessed) if line in queues.lines else None
        try:
            batch = original(source, *args, **kwargs)
        except BaseException as error:
            if record is not None:
                cause = StopIteration() if type(error) is queue.Empty else error
                safely(machine.end_guessed_fetch, record, cause)
            raise
        safely(_end_get, machine, line, record, batch)
        return batch

    return get


def _users_line(caller: FrameType) -> Line | None:
    if caller.f_code.co_name == "get_nowait" and caller.f_back is not None:
        caller = caller.f_back
    return (caller.f_code, caller.f_lineno) if _is_users(caller) else None


def _end_get(machine: LoopMachine, line: Line, record: Record | None, batch: Any) -> None:
    is_batch = count_samples(batch) is not None
    if record is not None:
        if is_batch:
            machine.fetches.count_guessed(batch, first=queues.lines[line])
        # With anything else, a prefetching thread says that it has no more.
        queues.lines[line] = not is_batch
        machine.end_guessed_fetch(record, None if is_batch else StopIteration())
    elif is_batch and machine.fetches.awaits_batch() and len(queues.lines) < _MOST_QUEUES:
        # Queues carry many things, so a line counts only once it has brought a batch.
        queues.lines[line] = True


def find_functions(frame: FrameType) -> None:
    """Time the loop's functions like `get_batch`, if its first update has used no loader."""
    for caller, _ in traceback.walk_stack(frame):
        names = list(filter(_NAMES.fullmatch, caller.f_code.co_names)) if _is_users(caller) else []
        if not names:
            continue
        # Not its locals: to read those keeps them alive, with the step's tensors.
        values = list(caller.f_globals.values())
        classes = {each if issubclass(type(each), type) else type(each) for each in values}
        for owner in (sys.modules.get(caller.f_globals["__name__"]), *classes):
            for name in names:
                _time_function(owner, name)


def _is_users(frame: FrameType) -> bool:
    return is_users(frame.f_globals.get("__name__") or "sys")


def _time_function(owner: Any, name: str) -> None:
    function = getattr(owner, "__dict__", {}).get(name)
    if type(function) is not FunctionType or is_diverted(function):
        return
    if function.__globals__ is not globals():
        # A module's function is hooked in place. Under a new object with its name, a reference
        # that the script has kept could no longer be pickled.
        _functions.wrap(owner, name, _fetching)


def _fetching(original: Callable[..., Any]) -> Callable[..., Any]:
    # It names nothing but `_fetch`, as cloudpickle sends a script's function with all it names.
    @functools.wraps(original)
    @uncompiled
    def fetch(*args: Any, **kwargs: Any) -> Any:
        return _fetch(original, args, kwargs)

    return fetch


def _begin_call(machine: LoopMachine, /, *_: Any) -> Record | None:
    # An evaluation often uses the same function, and is told by its calls of the model.
    return machine.fetches.begin_guessed() if is_grad_enabled() else None


@functools.partial(timed, begin=_begin_call, end=LoopMachine.end_guessed_fetch)
@uncompiled
def _fetch(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)
