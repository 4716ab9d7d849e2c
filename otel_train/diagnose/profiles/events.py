"""The events of one trace as columns, as a trace can have millions."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

OPERATOR, ANNOTATION, PYTHON, RUNTIME, KERNEL, MEMSET, COPY = range(7)
"""The kinds of event. The last three run on a GPU; `RUNTIME` is a call of CUDA or HIP."""
NONE = -1

EVENT = np.dtype(
    [
        ("start", "f8"),
        ("end", "f8"),
        ("kind", "i1"),
        ("backward", "?"),
        ("name", "i4"),
        ("thread", "i4"),
        ("stack", "i4"),
        ("link", "i8"),
    ]
)
"""Times are microseconds. `name` and `stack` are indices of `Events.names`, and a GPU event's
`thread` stands for its device. `link` joins a launch to its kernels, and a backward operator to
its forward one."""

Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]
Times = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True, slots=True)
class Events:
    rows: NDArray[np.void]
    """In the order of their starts. An event comes before those inside it."""
    names: list[str]
    rank: int
    world_size: int
    host: str | None
    has_gpu: bool
    """The machine had a GPU, whether or not its work was recorded."""
    tensor_cores: bool
    """False if the GPU is known to have none."""

    def __getitem__(self, column: str) -> NDArray[Any]:
        return self.rows[column]

    def name(self, event: int) -> str:
        return self.names[int(self.rows["name"][event])]

    def named(self, kind: int, pattern: str) -> Mask:
        """Select the events of a kind in whose names the pattern occurs."""
        search = re.compile(pattern).search
        own: Mask = self.rows["kind"] == kind
        names = self.rows["name"]
        matching = [each for each in np.unique(names[own]) if search(self.names[each])]
        return own & np.isin(names, matching)


class Cover:
    """The time that some intervals cover together."""

    def __init__(self, starts: Times, ends: Times) -> None:
        order = np.argsort(starts, kind="stable")
        starts, reach = starts[order], np.maximum.accumulate(ends[order])
        breaks = np.flatnonzero(starts[1:] > reach[:-1])
        self.starts = np.concatenate([starts[:1], starts[breaks + 1]])
        self.ends = np.concatenate([reach[breaks], reach[-1:]])
        self._sums = np.concatenate([[0.0], np.cumsum(self.ends - self.starts)])

    @classmethod
    def of(cls, events: Events, which: Mask) -> "Cover":
        return cls(events["start"][which], events["end"][which])

    @property
    def seconds(self) -> float:
        return float(self._sums[-1]) / 1e6

    def between(self, starts: Times, ends: Times) -> Times:
        """Return how many microseconds of each of these intervals are covered."""
        return self._until(ends) - self._until(starts)

    def _until(self, times: Times) -> Times:
        begun = np.searchsorted(self.starts, times)
        overhang = np.concatenate([[-np.inf], self.ends])[begun] - times
        covered: Times = self._sums[begun] - np.maximum(overhang, 0)
        return covered
