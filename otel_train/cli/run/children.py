"""Carries tracing into the ranks that multiprocessing starts, and into none of its helpers.

It also notes how the ranks of `mp.spawn` and torchrun end, which they may be unable to say.
"""

import functools
import sys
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
                for process in context.processes:
                    launch.note_exit(process.pid, process.exitcode)

    @contained("tracing a child")
    def patch_spawn(module: Any) -> None:
        wrapt.wrap_function_wrapper(module, "ProcessContext.join", join)

    wrapt.wrap_function_wrapper(BaseProcess, "start", start)
    imports.after_import(SPAWN, patch_spawn)
    imports.after_import(_TORCHRUN, _patch_torchrun)


@contained("tracing a child")
def _patch_torchrun(module: Any) -> None:
    def close(original: Callable[..., None], context: Any, args: Any, kwargs: Any) -> None:
        # First those that have ended by themselves, and then those that torchrun stops.
        _note_exits(context)
        try:
            original(*args, **kwargs)
        finally:
            _note_exits(context)

    wrapt.wrap_function_wrapper(module, "PContext.close", close)


@contained("noting how a rank ended")
def _note_exits(context: Any) -> None:
    for handler in getattr(context, "subprocess_handlers", {}).values():
        launch.note_exit(handler.proc.pid, handler.proc.poll())


def _may_train(process: Any) -> bool:
    """The workers of loaders and pools are daemons, or run a library's code."""
    if "run" in vars(process):
        return False
    target = process._target or type(process)
    module = getattr(getattr(target, "func", target), "__module__", None) or ""
    return module == SPAWN or not (process.daemon or module.partition(".")[0] in _LIBRARIES)
