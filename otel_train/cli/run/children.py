"""Carries tracing into the ranks that multiprocessing starts, and into none of its helpers.

It also notes how the ranks of `mp.spawn` and torchrun end, which they may be unable to say.
"""

import functools
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

import wrapt

from otel_train.base import imports
from otel_train.base.guard import contained
from otel_train.cli.run import launch

SPAWN = "torch.multiprocessing.spawn"
_TORCHRUN = "torch.distributed.elastic.multiprocessing.api"
_LIBRARIES = frozenset({*sys.stdlib_module_names, "torch", "wandb"}) - {"__main__"}


def install(on_launch: Callable[..., None], run: Callable[[Any], None]) -> None:
    """Make each child that may train call `run` with its process, in place of `Process.run`.

    `on_launch` is called as each such child starts, and with `waits` as we begin to wait for them.
    """

    def start(original: Callable[[], None], process: Any, args: Any, kwargs: Any) -> None:
        with contained("tracing a child"):
            if _may_train(process):
                # An attribute travels with the process, however that is started.
                process.run = functools.partial(run, process)
                on_launch(waits=False)
        try:
            original()
        finally:
            if getattr(vars(process).get("run"), "func", None) is run:
                del process.run

    def join(original: Callable[..., bool], context: Any, args: Any, kwargs: Any) -> bool:
        on_launch(waits=True)
        try:
            return original(*args, **kwargs)
        finally:
            with contained("noting how a rank ended"):
                _note_spawned(context, sys.exc_info()[1])

    @contained("tracing a child")
    def patch_spawn(module: Any) -> None:
        wrapt.wrap_function_wrapper(module, "ProcessContext.join", join)

    wrapt.wrap_function_wrapper(BaseProcess, "start", start)
    imports.after_import(SPAWN, patch_spawn)
    imports.after_import(_TORCHRUN, _patch_torchrun)


def _note_spawned(context: Any, error: BaseException | None) -> None:
    """When one rank fails, `join` sends the others SIGTERM, and raises an error that names it."""
    statuses = {process.pid: process.exitcode for process in context.processes}
    index = getattr(error, "error_index", None)
    first = None if index is None else context.processes[index].pid
    stopped = [pid for pid in statuses if statuses[pid] == -signal.SIGTERM and pid != first]
    launch.note_exits(statuses, stopped=stopped if first else ())


@contained("tracing a child")
def _patch_torchrun(module: Any) -> None:
    def close(original: Callable[..., None], context: Any, args: Any, kwargs: Any) -> None:
        before, time_ns, stopped = _statuses(context) or {}, time.time_ns(), []
        # With an exception under way, torchrun has got a signal itself, and passes it on.
        if any(before.values()) and sys.exc_info()[1] is None:
            stopped = [pid for pid, status in before.items() if status is None]
        try:
            original(*args, **kwargs)
        finally:
            launch.note_exits(_statuses(context) or {}, stopped=stopped, time_ns=time_ns)

    wrapt.wrap_function_wrapper(module, "PContext.close", close)


@contained("noting how a rank ended")
def _statuses(context: Any) -> dict[int, int | None]:
    handlers = getattr(context, "subprocess_handlers", {}).values()
    return {handler.proc.pid: handler.proc.poll() for handler in handlers}


def _may_train(process: Any) -> bool:
    """The workers of loaders and pools are daemons, or run a library's code."""
    if "run" in vars(process):
        return False
    target = process._target or type(process)
    module = getattr(getattr(target, "func", target), "__module__", None) or ""
    return module == SPAWN or not (process.daemon or module.partition(".")[0] in _LIBRARIES)
