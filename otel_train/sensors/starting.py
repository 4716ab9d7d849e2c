"""Tells where a process stands before its first step, and whether it is doing any work there."""

import contextlib
import os
import re
import threading
import time
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import orjson
import psutil

from otel_train.base.background import Deadline, is_ours
from otel_train.base.text import storable
from otel_train.sensors import processes
from otel_train.sensors.cgroups import LITTLE_BYTES, Limits
from otel_train.sensors.frames import stack_of
from otel_train.sensors.places import Place, frames_of, is_our_file, place_of

JOINS, COLLECTIVE, LOCK = "init_process_group", "collective", "lock"
"""What a process can be seen to wait in."""
SLOW_ALLOWANCE = 10
"""An idle process that holds nobody up is stuck only after this many times the hang timeout."""

_WINDOW_S, _NOTHING, _IDLE = 1.0, (0.0, 0.0, 0.0), (0.05, 4000, 1 << 20)
"""To use more within one window is work. A loop that polls uses less."""
_COLLECTIVES = ("torch/distributed/distributed_c10d.py", "torch/distributed/utils.py")
_BUILD_LOCK = "torch/utils/file_baton.py"
_LOOK_AHEAD = 2
"""Memory runs out if it would last for only so many more readings."""
_LONGEST_STACK = 8 << 10


class StartNote(NamedTuple):
    """Where a rank that has not begun to train stands. Times are Unix times."""

    time_s: float
    since_s: float
    """Since then it has stood at the same lines, and has been waiting or idle."""
    timeout_s: float
    """The run's hang timeout."""
    place: Place | None = None
    waits_in: str | None = None
    stack: str = ""
    """It is left out until the rank has stood still for a while."""
    last_memory: tuple[int, int] | None = None
    """The bytes that it holds and those that are free, if those are about to run out."""

    @property
    def idle_s(self) -> float:
        return self.time_s - self.since_s

    @property
    def waits_for_peers(self) -> bool:
        return self.waits_in in (JOINS, COLLECTIVE)

    def is_overdue(self, *, awaited: bool = False) -> bool:
        """Say whether it has stood still for too long. Other ranks wait for an `awaited` one."""
        return self.idle_s >= self.timeout_s * (1 if awaited or self.waits_in else SLOW_ALLOWANCE)

    def dumps(self) -> str:
        place = self.place and [storable(e) if isinstance(e, str) else e for e in self.place]
        stack = storable(self.stack, _LONGEST_STACK)
        return orjson.dumps(self._asdict() | {"place": place, "stack": stack}).decode()

    @classmethod
    def loads(cls, text: str) -> "StartNote | None":
        try:
            values = orjson.loads(text)
            times = (float(values[name]) for name in ("time_s", "since_s", "timeout_s"))
            place, waits_in = values["place"] and Place.of(*values["place"]), values["waits_in"]
            note = cls(*times, place or None, waits_in and str(waits_in), str(values["stack"]))  # type: ignore[arg-type,call-arg]
            sizes = values.get("last_memory")
            return note._replace(last_memory=(int(sizes[0]), int(sizes[1])) if sizes else None)
        except (ValueError, TypeError, LookupError):
            return None


_Usage = tuple[float, float, float]
"""Seconds of CPU time, bytes read and written, and bytes of memory."""


class StartSensor:
    """Call `read` once a second, or more often."""

    def __init__(self) -> None:
        self._since_s = time.time()
        self._places: set[Place | None] = set()
        """Where it has been seen since it last worked. A loop that polls comes back to these."""
        self._own = self._children = _NOTHING
        """What had been used when the window began."""
        self._window = Deadline(0)
        self._limits: Limits | None = None
        self._free_bytes = 0

    def read(self, frame: FrameType | None, timeout_s: float, *, by_us: bool = False) -> StartNote:
        """With `by_us`, what the process has used since the last call is not the program's work."""
        place, waits_in, now_s = _place(frame), _waits_in(frame), time.time()
        if by_us:
            self._own = _own_usage()
        # A rank that waits for its peers may spin.
        elif waits_in not in (JOINS, COLLECTIVE) and self._has_worked():
            self._places.clear()
        if place not in self._places:
            self._places.add(place)
            self._since_s = now_s
        still = now_s - self._since_s >= timeout_s / 2
        stack = processes.formatted(frames_of(frame)) if still else ""
        return StartNote(
            now_s, self._since_s, timeout_s, place, waits_in, stack, self._last_memory()
        )

    def _last_memory(self) -> tuple[int, int] | None:
        self._limits = self._limits or Limits()
        before, self._free_bytes = self._free_bytes, self._limits.free_bytes()
        if self._free_bytes >= max(LITTLE_BYTES, _LOOK_AHEAD * (before - self._free_bytes)):
            return None
        return psutil.Process().memory_info().rss, self._free_bytes

    def _has_worked(self) -> bool:
        own, children = _own_usage(), self._children
        if not (worked := _is_work(self._own, own)):
            # Such as a compiler. Finding the children is costly, so it comes second.
            children = _usage(psutil.Process().children(recursive=True))
            worked = _is_work(self._children, children)
        if worked or not self._window.left_s:
            self._own, self._children, self._window = own, children, Deadline(_WINDOW_S)
        return worked


def _is_work(before: _Usage, now: _Usage) -> bool:
    return any(abs(new - old) > most for old, new, most in zip(before, now, _IDLE, strict=True))


def _own_usage() -> _Usage:
    """Leave out what our own threads use."""
    ours = {thread.native_id for thread in threading.enumerate() if is_ours(thread)}
    threads = [each for each in psutil.Process().threads() if each.id in ours]
    cpu_s, moved, held = _usage([psutil.Process()])
    for thread in threads:
        cpu_s -= thread.user_time + thread.system_time
        with contextlib.suppress(OSError):
            counts = Path(f"/proc/self/task/{thread.id}/io").read_text()
            moved -= sum(map(int, re.findall(r"(?:rchar|wchar|read_bytes): (\d+)", counts)))
    return cpu_s, moved, held


def _usage(group: list[psutil.Process]) -> _Usage:
    cpu_s, moved, held = _NOTHING
    for process in group:
        with contextlib.suppress(psutil.Error, OSError, AttributeError, ValueError):
            cpu_s += sum(process.cpu_times()[:4])
            held += process.memory_info().rss  # What comes from a socket shows only here.
            counted = process.io_counters()
            moved += counted.read_bytes + counted.read_chars + counted.write_chars
    return cpu_s, moved, held


def _place(frame: FrameType | None) -> Place | None:
    place = place_of(frame)
    # Python has not begun the script, or is importing us.
    if place is None or place.file.startswith("<frozen") or "/wrapt/" in place.file:
        return None
    return place._replace(calls="an import") if place.calls == "_find_and_load" else place


def _waits_in(frame: FrameType | None) -> str | None:
    codes = [each.f_code for each in stack_of(frame) if not is_our_file(each.f_code.co_filename)]
    if any(code.co_name == JOINS for code in codes):
        return JOINS
    if not codes or codes[0].co_name == "<module>":
        return None
    file = codes[0].co_filename.replace(os.sep, "/")
    return COLLECTIVE if file.endswith(_COLLECTIVES) else LOCK if _BUILD_LOCK in file else None
