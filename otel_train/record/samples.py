"""A sample of the training thread's stack learns its phase once its step has ended."""

import functools
import itertools
import linecache
import re
from types import CodeType
from typing import Any, NamedTuple

from otel_train.base import schema
from otel_train.base.phases import PAUSES, STEP_PHASES
from otel_train.record.records import Iteration, Record
from otel_train.sensors.cuda import Mark
from otel_train.sensors.paths import Call, CallPath, named, names_of
from otel_train.sensors.places import COPIES, Place

_SYNC = re.compile(r"\.(item|cpu|tolist|synchronize|numpy(?=\(force))\(")
_SYNC_AT_END = re.compile(_SYNC.pattern + r"[^()]*\)$")
_ON_THE_HOST = re.compile(r"\.(cpu|numpy)\(\)[\w.()]*\.(item|tolist)\(\)$")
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
    path: CallPath = ()
    instruction: tuple[CodeType, int] | None = None
    """The innermost frame's code, and the offset of what it was running."""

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

    def gpu_was_busy(self) -> bool:
        """Return whether the GPU had not finished the work of earlier phases."""
        return self.mark is not None and (self.mark.time_ns or 0) > self.time_ns

    def as_sync(self) -> "Sample | None":
        """Return the sample with its call named, if that call waits for the GPU, as `item` does.

        The rest of such a line is the host's work, as in `sorted(scores.tolist())`.
        """
        if self.mark is None or self.instruction is None:
            return None
        if (calls := self.place.calls) is not None:
            return self if calls.endswith("synchronize") else None
        name = _sync_at(self.place.file, self.place.line, *self.instruction)
        return None if name is None else self._calling(name)

    def with_copy(self) -> "Sample":
        """On a GPU, name the copy that the sample's line calls."""
        name = None if self.mark is None or self.place.calls else _copy_at(*self.place[:2])
        return self if name is None else self._calling(name)

    def _calling(self, native: str) -> "Sample":
        """A native function has no frame, so only the source tells its name."""
        place = named((*self.place[:3], native), *names_of(self.place))
        return self._replace(place=place, path=(*self.path, Call(native)))


@functools.lru_cache(4096)
def _copy_at(file: str, line: int) -> str | None:
    called = set(_CALL.findall(linecache.getline(file, line))) - _FREE_CALLS
    names = {f"Tensor.{name}" for name in called}
    return min(names) if names and names <= COPIES else None


def _sync_at(file: str, line: int, code: CodeType, offset: int) -> str | None:
    # This has no cache, as the code that torch.compile generates cannot be hashed.
    positions: Any = getattr(code, "co_positions", tuple)()
    _, last_line, _, end = next(itertools.islice(positions, max(offset, 0) // 2, None), (None,) * 4)
    if end is None or code.co_filename != file:
        # Python 3.10 knows only the line, so a sync anywhere on it counts.
        found = _SYNC.search(linecache.getline(file, line))
    else:
        text = linecache.getline(file, last_line or 0).encode()[:end].decode(errors="replace")
        found = None if _ON_THE_HOST.search(text) else _SYNC_AT_END.search(text)
    return found and (found[1] if found[1] == "synchronize" else f"Tensor.{found[1]}")
