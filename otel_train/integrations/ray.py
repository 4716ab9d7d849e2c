"""Hooks for Ray Train, whose workers run the user's function in processes of their own."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import wrapt

from otel_train.integrations.base import Launch

if TYPE_CHECKING:
    from otel_train.hooks.frameworks import Hooks


def install(hooks: "Hooks") -> None:
    hooks.when_imported("ray.train.v2._internal.execution.context", _install)


def attach(launch: Launch) -> None:
    trainer = "ray.train.v2.api.data_parallel_trainer"
    launch.when_imported(trainer, functools.partial(_trace_the_workers, launch))


def _install(hooks: "Hooks", module: Any) -> None:
    # It returns when every worker has reported, and this one's checkpoint is copied. A function
    # that was sent to the worker has `ray.train.report` itself under another name.
    hooks.save_or_wait(module.TrainContext, "report", _checkpoint_path, "ray.train.report")


def _checkpoint_path(
    context: Any, /, metrics: Any, checkpoint: Any = None, *_: Any, **__: Any
) -> Any:
    return None if checkpoint is None else checkpoint.path


def _trace_the_workers(launch: Launch, module: Any) -> None:
    def traced(original: Callable[[], Any], trainer: Any, args: Any, kwargs: Any) -> Any:
        return launch.traced_in_worker(original(*args, **kwargs))

    wrapt.wrap_function_wrapper(module, "DataParallelTrainer._get_train_func", traced)
