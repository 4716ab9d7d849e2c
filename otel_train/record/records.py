"""The training thread fills records, and the worker turns them into spans and metrics.

Records have class-level defaults and no `__init__`, which halves the cost of making one.
"""

import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from opentelemetry.trace import SpanContext

from otel_train.base import schema
from otel_train.record import values
from otel_train.record.inspected import Inspected
from otel_train.sensors.cuda import Mark, Memory
from otel_train.sensors.places import Place

now_ns = time.perf_counter_ns
"""The clock of all records. It is monotonic: a jump of the wall clock changes no duration."""

_MAX_FRAMES = 50


class NotedExit(SystemExit):
    """Stands for a call of `sys.exit`. A real traceback would keep the program's objects alive."""

    stack = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Failure:
    """A failure says why a span ended early, in text: an exception would keep tensors alive."""

    message: str
    interrupted: bool = False
    is_error: bool = True
    exception_type: str | None = None
    stacktrace: str = ""

    @classmethod
    def of(cls, error: BaseException | None) -> "Failure | None":
        if error is None or isinstance(error, StopIteration | GeneratorExit):
            return None
        kind = type(error)
        if any(each.__name__ == "TrialPruned" for each in kind.__mro__):
            return None  # Optuna ends a trial that is not worth going on with by an exception.
        if isinstance(error, SystemExit) and error.code in (0, None):
            return cls(message="sys.exit", interrupted=True, is_error=False)
        lines = traceback.format_exception(kind, error, error.__traceback__, limit=-_MAX_FRAMES)
        stack = error.stack if isinstance(error, NotedExit) else "".join(lines)
        if isinstance(error, KeyboardInterrupt):
            return cls(message=kind.__name__, interrupted=True, stacktrace=stack)
        module = "" if kind.__module__ == "builtins" else f"{kind.__module__}."
        try:
            message = str(error)
        except Exception:
            message = "<unprintable>"
        if isinstance(error, SystemExit):
            return cls(message=f"SystemExit: {message}", interrupted=True, stacktrace=stack)
        return cls(message=message, exception_type=module + kind.__qualname__, stacktrace=stack)


class Record:
    """A record becomes one span."""

    name: str = ""
    id: int = 0
    parent: "Record | None" = None
    start_ns: int = 0
    end_ns: int = 0
    attributes: dict[str, Any] | None = None
    failure: Failure | None = None
    auto: bool = False
    """No `with` block will close it, so closing it from outside is no mistake of the user's."""
    suppressed: bool = False
    """The record gives no span, and its children go to its parent."""
    detached: bool = False
    """The span outlasts a trace, so what starts in it goes to the training loop."""
    shared: bool = False
    """A span of the user's has its ids, so it must stay in its trace."""
    callers: tuple[SpanContext, ...] = ()
    """In the root of a trace, the user's spans that it is linked to."""
    start_mark: Mark | None = None
    end_mark: Mark | None = None
    awaited: tuple[Mark, ...] = ()
    """Marks of the values that are still on their way from the device."""
    waits: int = 0
    """How many waits for other ranks have begun directly inside it."""
    gaps: "tuple[Record, ...]" = ()
    """In a forward, the stretches between two calls of modules."""
    paths: tuple[str, ...] = ()
    """In a checkpoint that the hooks found, its local files or folders."""
    file_ns: int = 0
    """When the last of those files began."""

    host_ns: int | None = None
    """The host's duration, once the start and the end are the device's."""
    host_end_ns: int | None = None
    caught_up_ns: int = 0
    """For how long in it the device had caught up with the host."""

    def set(self, key: str, value: Any) -> None:
        if self.attributes is None:
            self.attributes = {}
        self.attributes[key] = value


class Loop:
    """A loop is one run of a training loop, which is cut into windows."""

    def __init__(self, ordinal: int, *, counted: bool) -> None:
        self.ordinal = ordinal
        self.counted = counted
        """False for a loop that runs beside another thread's: metrics follow one at a time."""
        self.iterations = 0
        self.window_size: int | None = None
        """Iterations in a trace, which is known after the first."""


class TraceWindow(Record):
    """A window is the `training_loop` span of one trace."""

    name = schema.TRAINING_LOOP
    loop: Loop
    ordinal: int = 0
    last: bool = False


class Validation(Record):
    name = schema.VALIDATION_LOOP
    step: int = 0
    iterations: int = 0
    last: "Iteration | None" = None
    part: "ValidationPart | None" = None


class ValidationPart(Record):
    """A part is the root of a trace that takes a long validation loop's later iterations."""

    name = schema.VALIDATION_LOOP
    validation: Validation
    first_batch: int = 0


class Iteration(Record):
    name = schema.ITERATION
    step: int = 0
    epoch: int = 0
    validation: Validation | None = None
    """None for a training iteration."""
    batch: int = 0
    decided: bool = True
    """False while the hooks cannot yet tell training from validation."""
    backwards: int = 0
    learning_calls: int = 0
    """Calls of outermost modules that built a graph. Several in a row have only one span."""
    stepped: Record | None = None
    """The last optimizer step."""
    logs: list[dict[str, Any]] | None = None
    taken: bool = False
    """The worker has read the logs, so later ones need a record of their own."""
    fetched_samples: int | None = None
    """The length of its batches."""
    shape: tuple[int, ...] | None = None
    """The shape of its last batch."""
    fetched_tokens: int = 0
    """The length of its batches, where each is one row of packed tokens."""
    unpadded_tokens: tuple[Any, ...] = ()
    """What the attention mask of each of its batches counts, or marks of that."""
    roots: tuple[Any, ...] = ()
    """The values of the tensors that its backward passes began at, or marks of them."""
    takes_turns: bool = False
    """The loop has several optimizers with losses of their own, so the roots must not be added."""
    scaled: bool = False
    """A `GradScaler` has multiplied the roots."""
    recompiles: tuple[tuple[Place, str], ...] = ()
    """Each function that was compiled again, with the guard that failed."""
    gpu_memory: Memory | None = None
    """The bytes of the GPU's tensors at its end, if they were read then."""
    step_source: str = schema.FROM_ZERO
    """In the first iteration, where its number comes from."""
    inspected: Inspected | None = None

    # What has happened in it so far, from which the rules tell where it ends.
    found: bool = False
    """The hooks began it, so it is theirs to end."""
    loader: int | None = None
    """The id of the iterator that its first batch came from."""
    fetched: bool = False
    unused_batch: bool = False
    """No forward has followed its last fetch."""
    new_pass: bool = False
    """It has begun a pass over its loader, which is not yet counted as an epoch."""
    worked: bool = False
    """It has done more than fetch."""
    forward_by_hand: bool = False
    evaluated: tuple[int | None, ...] = ()
    """The ids of the modules that it has called in eval mode."""
    optimizers: tuple[int, ...] = ()
    stepped_twice: bool = False
    rollout: Literal["unsure", "for learning"] | None = None
    """The state of a rollout that nothing has learned from yet. An unsure one may be validation."""

    @property
    def updated(self) -> bool:
        return self.stepped is not None and self.stepped.end_ns > 0

    @property
    def may_validate(self) -> bool:
        return self.validation is not None or not self.decided

    @property
    def timed(self) -> bool:
        """An iteration's times mean nothing if the GPU was not seen to finish it."""
        return self.attributes is None or schema.UNTIMED not in self.attributes

    def count_batch(self, batch: object, read: Callable[[Any, Record], Any]) -> None:
        """`read` gives a tensor's one number, or a mark of it."""
        if (mask := values.attention_mask(batch)) is not None:
            # Not a sum, because packed batches number their sequences in the mask.
            self.unpadded_tokens += (read(mask.count_nonzero(), self),)
        if (count := values.count_packed_tokens(batch)) is not None:
            self.fetched_tokens += count
        elif (shape := values.batch_shape(batch)) is not None:
            self.shape, self.fetched_samples = shape, (self.fetched_samples or 0) + int(shape[0])

    def absorb(self, inner: "Iteration") -> None:
        """Take over the work and the batches of an iteration that turned out to be part of this."""
        self.worked |= inner.worked
        self.shape = inner.shape or self.shape
        self.fetched_tokens += inner.fetched_tokens
        self.unpadded_tokens += inner.unpadded_tokens
        self.awaited += inner.awaited
        if inner.fetched_samples is not None:
            self.fetched_samples = (self.fetched_samples or 0) + inner.fetched_samples

    def hide_waits(self, phases: Iterable[str]) -> None:
        """Note that these phases may hold waits for other ranks that have no span."""
        known = (self.attributes or {}).get(schema.HIDDEN_WAITS, "").split(",")
        self.set(schema.HIDDEN_WAITS, ",".join(sorted({*known, *phases} - {""})))

    def release(self) -> None:
        """Drop the references that form cycles. Garbage would bring on collections in training."""
        self.stepped = None
        if self.inspected is not None:
            self.inspected = None


def iteration_around(record: Record) -> Iteration | None:
    """Return the innermost iteration that holds `record`, of those that are not suppressed."""
    outer = record.parent
    while outer is not None and (outer.suppressed or not isinstance(outer, Iteration)):
        outer = outer.parent
    return outer


@dataclass(slots=True)
class LoaderPass:
    """`ot.iterations` keeps this state for one pass over its loader."""

    accumulate: int
    iteration: Iteration | None = None
    batches: int = 0
    """How many batches `iteration` has fetched."""
    fetch: Record | None = None
    body_works: bool = False
    """The loop's body records something, so a batch with no record after it was not used."""

    @property
    def open_iteration(self) -> Iteration | None:
        return None if self.iteration is None or self.iteration.end_ns else self.iteration


class Note(Record):
    """A note holds values that were logged outside any iteration, or too late. It is no span."""

    suppressed = True
    logs: list[dict[str, Any]]
    validation: Validation | None = None


class Break(Record):
    """A break ends the metrics window early, as the end of a loop would. It is no span."""

    suppressed = True
