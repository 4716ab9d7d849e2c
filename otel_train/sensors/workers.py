"""A loader's workers sample their own stacks, and send the places to their rank.

A spawned worker imports this module, so it imports little.
"""

import contextlib
import functools
import importlib
import json
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from otel_train.base.guard import contained
from otel_train.sensors import paths
from otel_train.sensors.frames import current_frames, stack_of
from otel_train.sensors.motion import Motion
from otel_train.sensors.paths import Call, CallPath
from otel_train.sensors.places import Place, frames_of
from otel_train.sensors.sampler import Sampler

if TYPE_CHECKING:
    from otel_train.sensors.children import Awaited

LOOP, WAIT = "_worker_loop", "_try_get_data"
"""The function of torch's that a worker runs, and the one in which its rank waits for it."""
_SEND_EVERY_S = 1.0
_MOST_PLACES = 20
_MOST_WORKERS = 256
_DATAGRAM_BYTES = 1 << 16

_loops: dict[str, Callable[..., None]] = {}
"""The functions that we have replaced, by module. A spawned worker finds none, and needs none."""
_channel: list[socket.socket] = []
"""The rank's end and the workers'. It stays open, as persistent workers outlive a run."""
_standing: dict[int, tuple[int, Any, Motion]] = {}
"""By process id: when we last heard of a worker, its place and frames unless it was idle, and
how it has moved."""


def open_channel() -> None:
    """Open the channel before any worker starts. Neither of its ends ever blocks."""
    if not _channel:
        _channel.extend(socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM))
        _channel[0].setblocking(False)


def sampled(module: str, loop: Callable[..., None], born_s: float) -> Callable[..., None]:
    """Return a stand-in for the workers' function `loop` of that module. It can be pickled."""
    _loops[module] = loop
    return functools.partial(_run_worker, module, _WorkersEnd(), born_s)


def received() -> Iterator[tuple[Place, CallPath, float]]:
    """Yield what the workers have sent since the last call."""
    with contextlib.suppress(BlockingIOError):
        while _channel:
            pid, places, standing, cpu_s, at_ns = json.loads(_channel[0].recv(_DATAGRAM_BYTES))
            motion = _standing.pop(pid)[2] if pid in _standing else Motion()
            motion.add(standing, cpu_s, at_ns)
            _standing[pid] = time.perf_counter_ns(), standing, motion
            if len(_standing) > _MOST_WORKERS:
                del _standing[next(iter(_standing))]
            for place, names, path, seconds in places:
                yield paths.named(place, *names), tuple(Call(*each) for each in path), seconds


def known() -> set[int]:
    """Return the ids of the processes that have reported as a loader's workers."""
    return set(_standing.copy())


def stuck(since_ns: int) -> "Awaited":
    """Return a worker that is still in a fetch, though the rank has had no batch since then."""
    from otel_train.sensors import children, processes

    heard = {pid: _standing.get(pid, (0, True, Motion())) for pid in processes.children()}
    working = {pid: each for pid, each in heard.items() if each[1]}
    found = [
        children.Awaited(
            ((pid, "python"),), processes.formatted(at[1]), Place(*at[0]), motion.is_busy(since_ns)
        )
        for pid, (heard_ns, at, motion) in working.items()
        if heard_ns > (since_ns + time.perf_counter_ns()) / 2
    ]
    # Without any, samples are off, or the worker holds the GIL.
    return min(found, key=lambda e: e.busy) if found else children.read(list(working), "fetch.py")


class _WorkersEnd:
    """A forked worker has the channel already. A spawned one gets its end in this object."""

    def __init__(self, ends: list[socket.socket] | None = None) -> None:
        self.ends = _channel if ends is None else ends

    def __reduce__(self) -> tuple[Any, ...]:
        return _WorkersEnd, (self.ends[-1:],)


def _run_worker(module: str, channel: _WorkersEnd, born_s: float, *args: Any) -> None:
    loop = _loops.get(module) or getattr(importlib.import_module(module), LOOP)
    sampler = None
    with contained("a loader's worker"):
        if channel.ends:
            sampler = _WorkerSampler(channel.ends[-1], born_s, workers=args[11])
    try:
        loop(*args)
    finally:
        if sampler is not None:
            sampler.close()


class _WorkerSampler:
    def __init__(self, channel: socket.socket, born_s: float, workers: int) -> None:
        channel.setblocking(False)
        self._channel, self._thread = channel, threading.get_ident()
        self._seconds: Counter[tuple[Place, CallPath]] = Counter()
        self._sent_s, self._said_idle = time.monotonic(), False
        # Together they take half as many samples as their rank.
        self._sampler = Sampler(self._take, born_s, slower=2 * workers)

    def close(self) -> None:
        self._sampler.stop(0)
        self._send()

    def _take(self, seconds: float) -> None:
        stack = stack_of(innermost := current_frames().get(self._thread))
        depth = next((at for at, each in enumerate(stack) if each.f_code.co_name == LOOP), 0)
        # A worker that waits for its next index has nothing to do.
        working = depth and stack[depth - 1].f_code.co_name != "get"
        if (found := paths.read(stack[:depth]) if working else None) is not None:
            self._seconds[found] += seconds  # type: ignore[assignment]
        if time.monotonic() - self._sent_s >= _SEND_EVERY_S:
            self._send(found and (found[0], frames_of(innermost)))

    def _send(self, standing: Any = None) -> None:
        found, self._seconds, self._sent_s = self._seconds, Counter(), time.monotonic()
        places = [
            (place, paths.names_of(place), path, seconds)
            for (place, path), seconds in found.most_common(_MOST_PLACES)
        ]
        if places or not self._said_idle:
            self._said_idle = standing is None
            message = os.getpid(), places, standing, time.process_time(), time.perf_counter_ns()
            while len(data := json.dumps(message).encode()) > _DATAGRAM_BYTES and places:
                places.pop()
            with contextlib.suppress(OSError):
                self._channel.send(data)
