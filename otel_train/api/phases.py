"""The phases that a training script places by hand."""

import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, Literal, TypeVar

from otel_train.api.batches import Iterations
from otel_train.api.phase import OFF, Phase, Save
from otel_train.api.run import whole_number
from otel_train.base import dynamo, schema
from otel_train.base.text import storable
from otel_train.runtime import current

T = TypeVar("T")
PathLike = str | os.PathLike[str]

# Inside compiled code a phase must be a literal nullcontext, or the graph breaks. The shared
# objects spare the common call, which has no attributes, an allocation.
_ITERATION = Phase(schema.ITERATION)
_DATALOADING = Phase(schema.DATALOADING)
_FORWARD = Phase(schema.FORWARD)
_BACKWARD = Phase(schema.BACKWARD)
_OPTIMIZER_STEP = Phase(schema.OPTIMIZER_STEP)


def training_loop(**attributes: Any) -> Phase:
    """The whole of training: the root of each trace. Its end writes the last metrics."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    return Phase(schema.TRAINING_LOOP, attributes)


def validation(**attributes: Any) -> Phase:
    """A validation loop. The iterations in it, and what they log, count as validation."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    return Phase(schema.VALIDATION_LOOP, attributes)


def iteration(step: int | None = None, **attributes: Any) -> Phase:
    """One optimizer update with all its micro-batches, or one batch of validation."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    if current.off:
        return OFF
    if step is None and not attributes:
        return _ITERATION
    step = None if step is None else whole_number("step", step, 0)
    return Phase(schema.ITERATION, attributes, step)


def iterations(loader: Iterable[T], accumulate: int = 1) -> Iterations[T]:
    """Yield the batches of `loader`, timing each fetch, with `accumulate` to an iteration."""
    return Iterations(loader, whole_number("accumulate", accumulate, 1))


def dataloading(**attributes: Any) -> Phase:
    """The wait for one batch."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    if current.off:
        return OFF
    return Phase(schema.DATALOADING, attributes) if attributes else _DATALOADING


def forward(**attributes: Any) -> Phase:
    """One micro-batch's forward pass, with its loss."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    if current.off:
        return OFF
    return Phase(schema.FORWARD, attributes) if attributes else _FORWARD


def backward(**attributes: Any) -> Phase:
    """One micro-batch's backward pass."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    if current.off:
        return OFF
    return Phase(schema.BACKWARD, attributes) if attributes else _BACKWARD


def optimizer_step(**attributes: Any) -> Phase:
    """The update of the weights."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    if current.off:
        return OFF
    return Phase(schema.OPTIMIZER_STEP, attributes) if attributes else _OPTIMIZER_STEP


def rollout(**attributes: Any) -> Phase:
    """Making the experience that an update learns from: generation, rewards, an environment."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    if current.off:
        return OFF
    return Phase(schema.ROLLOUT, attributes)


def optimizer_init(**attributes: Any) -> Phase:
    """The making of the optimizer."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    return Phase(schema.OPTIMIZER_INIT, attributes)


def checkpoint_save(
    path: PathLike | None = None, mode: Literal["sync", "async"] = "sync", **attributes: Any
) -> Phase:
    """The time for which a save blocks training. With a local `path`, its size is recorded."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    word = str(mode).strip().lower()
    if word not in ("sync", "async"):
        raise ValueError(f"mode must be 'sync' or 'async', not {mode!r}")
    attributes[schema.CHECKPOINT_MODE] = word
    return Save(schema.CHECKPOINT_SAVE, _with_path(attributes, path))


def checkpoint_load(path: PathLike | None = None, **attributes: Any) -> Phase:
    """The reading of a checkpoint."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    return Phase(schema.CHECKPOINT_LOAD, _with_path(attributes, path))


def span(name: str, /, **attributes: Any) -> Phase:
    """A span with a name of your own. The name of one of our phases gives that phase."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    name = storable(str(name), 256) or "span"
    return BY_NAME[name](**attributes) if name in BY_NAME else Phase(name, attributes)


BY_NAME: dict[str, Callable[..., Phase]] = {
    schema.TRAINING_LOOP: training_loop,
    schema.VALIDATION_LOOP: validation,
    schema.ITERATION: iteration,
    schema.DATALOADING: dataloading,
    schema.FORWARD: forward,
    schema.BACKWARD: backward,
    schema.OPTIMIZER_STEP: optimizer_step,
    schema.ROLLOUT: rollout,
    schema.OPTIMIZER_INIT: optimizer_init,
    schema.CHECKPOINT_SAVE: checkpoint_save,
    schema.CHECKPOINT_LOAD: checkpoint_load,
}


def _with_path(attributes: dict[str, Any], path: PathLike | None) -> dict[str, Any]:
    return attributes if path is None else {**attributes, schema.CHECKPOINT_PATH: path}
