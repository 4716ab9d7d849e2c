"""What one rank's watchdog says about one stall, and the attributes that carry it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import orjson

from otel_train.base import schema
from otel_train.base.text import storable
from otel_train.record.calls import Changes
from otel_train.sensors.collectives import Operation, Position
from otel_train.sensors.places import Place

JOINING = "init_process_group"
OUTSIDE = "outside_loop"
UNKNOWN = "unknown"
"""These three stand in for a phase. A rank's is unknown if it is silent, or left only a dump."""

T = TypeVar("T")


class Calls(NamedTuple):
    """What `CallCounts` knows of a rank's finished steps."""

    last_step: int
    changes: list[Changes]


@dataclass(frozen=True, slots=True)
class Alarm:
    rank: int
    since_s: float
    noticed_s: float
    step: int | None
    phase: str
    collectives: int | None
    """How many it has started in the default group."""
    stack: str
    position: Position | None = None
    code: tuple[Place, ...] = ()
    """Where it stands; before that, where its stuck worker does."""
    worker_stack: str = ""
    reached_store: bool | None = None
    children: tuple[tuple[int, str], ...] = ()
    """The id and name of the child that it waits for, or of several that it may wait for."""
    busy: bool = False
    """Whether it is in a fetch that is still at work."""
    gpu_phase: str | None = None
    gpu_step: int | None = None
    """These two say where its GPU stands, if that is behind the host."""
    calls: Calls | None = None
    """None until it has finished a step."""
    exits: bool = False
    """Whether it has ended its process, because of `exit_on_hang`."""
    heard_s: float = 0.0
    """When the rank last wrote anything, by its own clock. The reader adds this."""

    @property
    def waits_in(self) -> Operation | None:
        return self.position.waits_in if self.position else None

    def attributes(self) -> dict[str, Any]:
        values = {
            schema.STEP: self.step,
            schema.HANG_PHASE: self.phase,
            schema.HANG_COLLECTIVES: self.collectives,
            schema.HANG_OPERATION: self.waits_in and self.waits_in.name,
            schema.HANG_POSITION: self.position and self.position.dumps(),
            schema.HANG_CODE: orjson.dumps(list(map(_plain, self.code))).decode(),
            schema.HANG_STACK: self.stack,
            schema.HANG_WORKER_STACK: self.worker_stack or None,
            schema.HANG_REACHED_STORE: self.reached_store,
            schema.HANG_CHILDREN: orjson.dumps(self.children).decode() if self.children else None,
            schema.HANG_BUSY: self.busy or None,
            schema.HANG_GPU_PHASE: self.gpu_phase,
            schema.HANG_GPU_STEP: self.gpu_step,
            schema.HANG_CALLS: self.calls and orjson.dumps([*self.calls]).decode(),
            schema.HANG_EXITS: self.exits or None,
        }
        return {name: value for name, value in values.items() if value is not None}

    @classmethod
    def of(cls, rank: int, since_s: float, noticed_s: float, values: Mapping[str, Any]) -> "Alarm":
        def whole(name: str) -> int | None:
            return value if type(value := values.get(name)) is int else None

        def text(name: str) -> str:
            return str(values.get(name, ""))

        reached = values.get(schema.HANG_REACHED_STORE)
        return cls(
            *(rank, since_s, noticed_s, whole(schema.STEP), text(schema.HANG_PHASE)),
            whole(schema.HANG_COLLECTIVES),
            text(schema.HANG_STACK),
            Position.loads(text(schema.HANG_POSITION)),
            _parsed(text(schema.HANG_CODE), _places) or (),
            text(schema.HANG_WORKER_STACK),
            reached if isinstance(reached, bool) else None,
            _parsed(text(schema.HANG_CHILDREN), _children) or (),
            values.get(schema.HANG_BUSY) is True,
            text(schema.HANG_GPU_PHASE) or None,
            whole(schema.HANG_GPU_STEP),
            _parsed(text(schema.HANG_CALLS), _calls),
            values.get(schema.HANG_EXITS) is True,
        )


def _plain(place: Place) -> list[Any]:
    return [storable(each) if isinstance(each, str) else each for each in place]


def _parsed(text: str, convert: Callable[[Any], T]) -> T | None:
    try:
        return convert(orjson.loads(text))
    except (ValueError, TypeError):
        return None


def _places(value: Any) -> tuple[Place, ...]:
    return tuple(Place.of(*each) for each in value)


def _children(value: Any) -> tuple[tuple[int, str], ...]:
    return tuple((int(pid), str(name)) for pid, name in value)


def _calls(value: Any) -> Calls:
    last_step, (batches, forwards, collectives) = value
    counts = batches, forwards, collectives
    return Calls(int(last_step), [[(int(at), int(n)) for at, n in each] for each in counts])
