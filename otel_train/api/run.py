"""What a training script says about its run: settings, values, steps and layout."""

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from otel_train.base import dynamo, profiles
from otel_train.base.guard import contain, contained
from otel_train.base.settings import SettingKeywords
from otel_train.runtime import current

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

_LOGGED = ("loss", "tokens", "samples", "dataset", "keys", "assistant_tokens")


def init(**settings: Unpack[SettingKeywords]) -> None:
    """Start a run with these settings (docs/settings.md). It installs no hooks.

    Optional: the first phase starts a run with the defaults. The settings hold until `shutdown`:
    those of a later `init`, decorator or callback are added to them. If that changes a value, the
    run ends and another starts.
    """
    current.start(settings, lasting=True)
    if current.session is not None:
        current.session.note_init()


def flush(timeout_s: float = 5.0) -> bool:
    """Wait until all ended spans are in the journal and delivered, and say whether they are.

    It waits `timeout_s` at most for the collector, and not at all if that refuses the connection.
    Before that, it waits as long at most for a GPU to finish the spans' work.
    """
    with contained("flush"):
        return current.session is None or current.session.flusher.flush(timeout_s)
    return False


def shutdown(timeout_s: float | None = None) -> None:
    """End the run: close what is open, flush, and stop our threads. Also runs at exit.

    `timeout_s` allows the collector more time than the default of 2.5 s.
    """
    current.stop(timeout_s)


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
    machine = current.threads.machine or (current.attach() if current.session else None)
    if machine is not None:
        known = (loss, tokens, samples, dataset, keys, assistant_tokens)
        for name, value in zip(_LOGGED, known, strict=True):
            if value is not None:
                numbers[name] = value
        try:
            machine.log(numbers)
        except Exception as error:
            contain("log", error)


def profile(steps: int = profiles.STEPS, ranks: int | Iterable[int] | None = None) -> None:
    """Run torch.profiler for the next steps, and store its traces with the run (docs/profiles.md).

    Call it on every rank in the same step. By default the first eight ranks are profiled. It
    returns at once, and training pauses for some seconds after the last of those steps.
    """
    if dynamo.compiling():
        return
    name = "steps"
    try:
        steps = profiles.check_steps(steps)
        name = "ranks"
        chosen = None if ranks is None else profiles.check_ranks(ranks)
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None
    if current.attach() is not None and current.session is not None:
        with contained("profile"):
            current.session.profile(profiles.Plan(steps=steps, ranks=chosen))


def set_step(step: int) -> None:
    """Make the next iteration step `step`. After a resume, pass the updates done so far."""
    step = whole_number("step", step, 0)
    machine = current.attach()
    if machine is not None and current.session is not None:
        current.session.first_step = step
        machine.set_step(step)


def set_layout(
    mesh: Any = None, *, replica: int | None = None, pipeline_stage: int | None = None
) -> None:
    """Say which ranks share a batch (a replica) and which do the same work (a pipeline stage).

    Pass a `DeviceMesh` with the usual dimension names, or this rank's two numbers.
    """
    from otel_train.runtime.ranks.mesh import place_in

    if mesh is not None:
        if replica is not None or pipeline_stage is not None:
            raise ValueError("set_layout takes a mesh, or replica and pipeline_stage, not both")
        replica, pipeline_stage = place_in(mesh)
    replica = None if replica is None else whole_number("replica", replica, 0)
    stage = whole_number("pipeline_stage", pipeline_stage or 0, 0)
    if current.attach() is not None and current.session is not None:
        current.session.resource.set_layout(replica, stage, by_hand=True)


def span_processor() -> "SpanProcessor":
    """A processor for your own `TracerProvider` that sends its spans through our journal."""
    from otel_train.export.otlp.sdk import JournalProcessor

    def add(span: "ReadableSpan") -> None:
        if (session := current.session) is not None:
            session.worker.user_spans.add(span)

    current.takes_user_spans = True
    return JournalProcessor(add)


def whole_number(name: str, value: Any, least: int) -> int:
    try:
        if (number := operator.index(value)) >= least:
            return number
    except TypeError:
        pass
    raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
