"""The functions that a training script calls."""

import operator
import os
from collections.abc import Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from otel_train import dynamo, runs, schema
from otel_train.batches import Iterations
from otel_train.guard import contain, contained
from otel_train.phase import (
    OFF,
    Checkpoint,
    OneIteration,
    Phase,
    Span,
    TrainingLoop,
    ValidationLoop,
)
from otel_train.record.values import shortened

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

T = TypeVar("T")
PathLike = str | os.PathLike[str]

# Inside compiled code a phase must be a literal nullcontext, or the graph breaks. The shared
# objects spare the common call, which has no attributes, an allocation.
_ITERATION = OneIteration()
_DATALOADING = Phase(schema.DATALOADING)
_FORWARD = Phase(schema.FORWARD)
_BACKWARD = Phase(schema.BACKWARD)
_OPTIMIZER_STEP = Phase(schema.OPTIMIZER_STEP)


def init(**settings: Any) -> None:
    """Start a run with these settings (docs/settings.md). It installs no hooks.

    Optional: the first phase starts a run with the defaults. Calling it again with the same
    settings does nothing; other settings end the run and start another.
    """
    runs.start(settings)


def flush(timeout_s: float = 5.0) -> bool:
    """Wait until all ended spans are in the journal and delivered, and say whether they are.

    It waits `timeout_s` at most for the collector, and not at all if that refuses the connection.
    """
    with contained("flush"):
        return runs.session is None or runs.session.flush(timeout_s)
    return False


def shutdown(timeout_s: float | None = None) -> None:
    """End the run: close what is open, flush, and stop our threads. Also runs at exit.

    `timeout_s` allows the collector more time than the default of 2.5 s.
    """
    runs.stop(timeout_s)


def training_loop(**attributes: Any) -> Phase:
    """The whole of training: the root of each trace. Its end writes the last metrics."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    return TrainingLoop(schema.TRAINING_LOOP, attributes)


def validation(**attributes: Any) -> Phase:
    """A validation loop. The iterations in it, and what they log, count as validation."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    return ValidationLoop(schema.VALIDATION_LOOP, attributes)


def iteration(step: int | None = None, **attributes: Any) -> Phase:
    """One optimizer update with all its micro-batches, or one batch of validation."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    if runs.off:
        return OFF
    if step is None and not attributes:
        return _ITERATION
    return OneIteration(None if step is None else _whole("step", step, 0), attributes)


def iterations(loader: Iterable[T], accumulate: int = 1) -> Iterations[T]:
    """Yield the batches of `loader`, timing each fetch, with `accumulate` to an iteration."""
    return Iterations(loader, _whole("accumulate", accumulate, 1))


def dataloading(**attributes: Any) -> Phase:
    """The wait for one batch."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    if runs.off:
        return OFF
    return Phase(schema.DATALOADING, attributes) if attributes else _DATALOADING


def forward(**attributes: Any) -> Phase:
    """One micro-batch's forward pass, with its loss."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    if runs.off:
        return OFF
    return Phase(schema.FORWARD, attributes) if attributes else _FORWARD


def backward(**attributes: Any) -> Phase:
    """One micro-batch's backward pass."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    if runs.off:
        return OFF
    return Phase(schema.BACKWARD, attributes) if attributes else _BACKWARD


def optimizer_step(**attributes: Any) -> Phase:
    """The update of the weights."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    if runs.off:
        return OFF
    return Phase(schema.OPTIMIZER_STEP, attributes) if attributes else _OPTIMIZER_STEP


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
    return Checkpoint(schema.CHECKPOINT_SAVE, _with_path(attributes, path))


def checkpoint_load(path: PathLike | None = None, **attributes: Any) -> Phase:
    """The reading of a checkpoint."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    return Checkpoint(schema.CHECKPOINT_LOAD, _with_path(attributes, path))


def span(name: str, /, **attributes: Any) -> Phase:
    """A span with a name of your own. The name of one of our phases gives that phase."""
    if dynamo.compiling():
        return nullcontext()  # type: ignore[return-value]
    name = shortened(str(name), 256) or "span"
    return _BY_NAME[name](**attributes) if name in _BY_NAME else Span(name, attributes)


def log(
    *,
    loss: Any = None,
    tokens: Any = None,
    samples: Any = None,
    dataset: Any = None,
    keys: Any = None,
    assistant_tokens: Any = None,
    **numbers: Any,
) -> None:
    """Record values of the current batch, on its iteration and in the metrics (docs/metrics.md).

    Takes numbers, numpy values and tensors. It keeps no autograd graph alive, never waits for the
    device, and warns once of a value that it cannot use. Outside a run it does nothing.
    """
    if dynamo.compiling():
        return
    structure = runs.threads.structure or (runs.attach() if runs.session else None)
    if structure is not None:
        known = (loss, tokens, samples, dataset, keys, assistant_tokens)
        for name, value in zip(_LOGGED, known, strict=True):
            if value is not None:
                numbers[name] = value
        try:
            structure.log(numbers)
        except Exception as error:
            contain("log", error)


def set_step(step: int) -> None:
    """Make the next iteration step `step`. After a resume, pass the updates done so far."""
    step = _whole("step", step, 0)
    structure = runs.attach()
    if structure is not None and runs.session is not None:
        runs.session.first_step = step
        structure.set_step(step)


def set_layout(
    mesh: Any = None, *, replica: int | None = None, pipeline_stage: int | None = None
) -> None:
    """Say which ranks share a batch (a replica) and which do the same work (a pipeline stage).

    Pass a `DeviceMesh` with the usual dimension names, or this rank's two numbers.
    """
    from otel_train.cluster.mesh import place_in

    if mesh is not None:
        if replica is not None or pipeline_stage is not None:
            raise ValueError("set_layout takes a mesh, or replica and pipeline_stage, not both")
        replica, pipeline_stage = place_in(mesh)
    replica = None if replica is None else _whole("replica", replica, 0)
    stage = _whole("pipeline_stage", pipeline_stage or 0, 0)
    if runs.attach() is not None and runs.session is not None:
        runs.session.resource.set_layout(replica, stage, by_hand=True)


def span_processor() -> "SpanProcessor":
    """A processor for your own `TracerProvider` that sends its spans through our journal."""
    from otel_train.export.sdk import JournalProcessor

    def add(span: "ReadableSpan") -> None:
        if (session := runs.session) is not None:
            session.worker.add_foreign(span)

    return JournalProcessor(add)


_LOGGED = ("loss", "tokens", "samples", "dataset", "keys", "assistant_tokens")
_BY_NAME: dict[str, Any] = {
    schema.TRAINING_LOOP: training_loop,
    schema.VALIDATION_LOOP: validation,
    schema.ITERATION: iteration,
    schema.DATALOADING: dataloading,
    schema.FORWARD: forward,
    schema.BACKWARD: backward,
    schema.OPTIMIZER_STEP: optimizer_step,
    schema.OPTIMIZER_INIT: optimizer_init,
    schema.CHECKPOINT_SAVE: checkpoint_save,
    schema.CHECKPOINT_LOAD: checkpoint_load,
}


def _with_path(attributes: dict[str, Any], path: PathLike | None) -> dict[str, Any]:
    return attributes if path is None else {**attributes, schema.CHECKPOINT_PATH: path}


def _whole(name: str, value: Any, least: int) -> int:
    try:
        if (number := operator.index(value)) >= least:
            return number
    except TypeError:
        pass
    raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
