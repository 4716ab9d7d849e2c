"""Carries tracing into Ray Train's workers, which run the function in a thread of their own."""

import functools
import os
from collections.abc import Callable
from typing import Any

import wrapt

from otel_train.base import settings
from otel_train.base.guard import contained
from otel_train.cli.run import launch
from otel_train.runtime import current

MODULE = "ray.train.v2.api.data_parallel_trainer"


def attach_to_every_trainer(module: Any) -> None:
    def traced(original: Callable[[], Any], trainer: Any, args: Any, kwargs: Any) -> Any:
        function = original(*args, **kwargs)
        with contained("tracing Ray's workers"):
            name = {f"{settings.PREFIX}RUN_NAME": settings.load(current.defaults).run_name}
            return functools.partial(_in_worker, function, launch.variables() | name)
        return function

    wrapt.wrap_function_wrapper(module, "DataParallelTrainer._get_train_func", traced)


def _in_worker(function: Callable[[], Any], variables: dict[str, str]) -> Any:
    from otel_train.cli.run.tracer import tracing

    os.environ.update(variables | os.environ)
    launch.join()
    try:
        with tracing(advise=True):
            return function()
    finally:
        # Ray kills its workers, so they run no exit handlers.
        current.stop()
