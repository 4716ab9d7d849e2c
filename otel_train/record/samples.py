"""A sample of the training thread's stack learns its phase once its step has ended."""

import functools
import linecache
import re
from typing import NamedTuple

from otel_train.base import schema
from otel_train.base.phases import PAUSES, STEP_PHASES
from otel_train.record.records import Iteration, Record
from otel_train.sensors.cuda import Mark
from otel_train.sensors.places import COPIES, Place

_READS_A_RESULT = re.compile(r"\.(item|cpu|tolist|numpy|synchronize)\(")
_CALL = re.compile(r"(\w+)\(")
_FREE_CALLS = {"items", "values", "detach", "tuple", "list"}


class Sample(NamedTuple):
    time_ns: int
    place: Place
    seconds: float
    inside: Record | None
    paused: Record | None
    """The paused forward or rollout. A rollout may turn out to have lasted beyond the sample."""
    mark: Mark | None
    """The last mark that was set on the GPU."""

    def phase(self) -> str:
        """Return the phase, once the step has ended. A pause outranks the phases inside it."""
        record, found, paused = self.inside, None, self.paused
        if paused is not None and paused.name is schema.ROLLOUT:
            record = paused if (paused.host_end_ns or paused.end_ns) >= self.time_ns else record
        while record is not None:
            if record.suppressed:
                pass
            elif record.name in PAUSES:
                return record.name
            elif isinstance(record, Iteration):
                if record.validation is not None:
                    return schema.VALIDATION_LOOP
                return found or schema.OTHER
            elif found is None and record.name in (*STEP_PHASES, schema.COMPILE):
                found = record.name
            record = record.parent
        return found or schema.BETWEEN

    def waits_for_gpu(self) -> bool:
        """Return whether the GPU was still at earlier work, or the line only reads a result."""
        if self.mark is None:
            return False
        return (self.mark.time_ns or 0) > self.time_ns or _reads_a_result(self.place)

    def place_with_copy(self) -> Place:
        """Return the place. On a GPU, name the copy that its line calls, which has no frame."""
        return self.place if self.mark is None or self.place.calls else _with_copy(self.place)


@functools.lru_cache(4096)
def _with_copy(place: Place) -> Place:
    called = set(_CALL.findall(linecache.getline(place.file, place.line))) - _FREE_CALLS
    names = {f"Tensor.{name}" for name in called}
    return place._replace(calls=min(names)) if names and names <= COPIES else place


@functools.lru_cache(4096)
def _reads_a_result(place: Place) -> bool:
    return bool(_READS_A_RESULT.search(linecache.getline(place.file, place.line)))
