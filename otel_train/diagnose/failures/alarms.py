"""What one rank's watchdog says about one stall, and the attributes that carry it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import orjson

from otel_train.base import schema
from otel_train.base.text import storable
from otel_train.sensors.collectives import Operation, Position
from otel_train.sensors.places import Place

JOINING = "init_process_group"
OUTSIDE = "outside_loop"
UNKNOWN = "unknown"
"""These three stand in for a phase."""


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
            _places(text(schema.HANG_CODE)),
            text(schema.HANG_WORKER_STACK),
            reached if isinstance(reached, bool) else None,
        )


def _plain(place: Place) -> list[Any]:
    return [storable(each) if isinstance(each, str) else each for each in place]


def _places(text: str) -> tuple[Place, ...]:
    try:
        return tuple(Place.of(*each) for each in orjson.loads(text))
    except (ValueError, TypeError):
        return ()
