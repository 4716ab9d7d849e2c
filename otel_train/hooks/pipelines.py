"""Hooks for torch.distributed.pipelining, where each chunk of a batch is a micro-batch."""

import functools
from collections.abc import Callable
from typing import Any

from otel_train.hooks import layout
from otel_train.hooks.finder import Finder
from otel_train.hooks.patching import Patches, threads, timed
from otel_train.record.records import Record


def install(patches: Patches) -> None:
    patches.when_imported("torch.distributed.pipelining", _install)


def _install(patches: Patches, module: Any) -> None:
    stage = module.stage._PipelineStageBase
    patches.wrap(stage, "forward_one_chunk", lambda f: timed(f, _forward, Finder.end_forward))
    # The zero-bubble schedules use autograd.grad, once for the inputs and once for the weights.
    for name in ("backward_one_chunk", "backward_weight_one_chunk"):
        patches.wrap(stage, name, lambda f: timed(f, _backward))
    for schedule in (
        module.schedules.PipelineScheduleSingle,
        module.schedules.PipelineScheduleMulti,
    ):
        patches.wrap(schedule, "step", lambda f: timed(f, _step))
        for name in ("_initialize_stage", "_initialize_stages"):
            patches.wrap(schedule, name, _without_phases)


def _step(finder: Finder, /, *args: Any, **kwargs: Any) -> None:
    # A later stage fetches nothing, and begins its iteration by waiting for the one before.
    finder.begin_update()


def _forward(finder: Finder, stage: Any, /, *args: Any, **kwargs: Any) -> Record | None:
    layout.from_stage(stage)
    finder.paused.end()
    return finder.begin_forward(stage.submod)


def _backward(finder: Finder, stage: Any, /, *args: Any, **kwargs: Any) -> Record | None:
    return finder.begin_backward() if stage.has_backward else None


def _without_phases(original: Callable[..., Any]) -> Callable[..., Any]:
    """A stage tries its module out to learn the shapes, which is no micro-batch."""

    @functools.wraps(original)
    def initialize(*args: Any, **kwargs: Any) -> Any:
        before = threads.finder, threads.outside_modules
        threads.finder = threads.outside_modules = None
        try:
            return original(*args, **kwargs)
        finally:
            threads.finder, threads.outside_modules = before

    return initialize
