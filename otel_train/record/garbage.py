"""Garbage collections are timed by callbacks that run no Python code.

Python ignores an exception in a callback of `gc`, and runs a signal's handler in the first Python
code that it meets. A callback in Python would so swallow a Ctrl-C or a preemption that comes during
a collection. Ours are made of built-in functions and endless iterators, and run no Python code.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat, starmap
from operator import eq, ge, itemgetter, sub
from typing import Any

from otel_train.record.recorder import Recorder
from otel_train.record.records import now_ns
from otel_train.sensors.cuda import Mark

_SHORTEST_NS = 1_000_000
_OLDEST_GENERATION = 2


class _AtStart(zip):  # type: ignore[type-arg]
    """`setattr(self, phase, info)` advances its iterators, if the phase is "start"."""

    start = property(fset=next)


class _AtStop(zip):  # type: ignore[type-arg]
    stop = property(fset=next)


def callbacks(recorder: Recorder, mark: Callable[[], Mark | None]) -> list[Callable[..., Any]]:
    """Return callbacks that put each long collection into the recorder's `collections`.

    `mark` is the only Python code. It runs on a GPU, before the rare full collection: only an event
    can tell how much work the device has left.
    """
    noted: dict[str, Any] = {"start_ns": math.inf}

    def note(key: str, values: Iterator[Any]) -> Iterator[None]:
        return map(noted.__setitem__, repeat(key), values)

    def read(key: str) -> Iterator[Any]:
        return _calls(noted.get, key)

    full = map(eq, map(itemgetter("generation"), read("start")), repeat(_OLDEST_GENERATION))
    on_gpu = map(bool, _calls(getattr, recorder.clock, "timeline"))
    marks = _only_if(full, _only_if(on_gpu, _calls(mark)))
    long = map(ge, map(sub, _calls(now_ns), read("start_ns")), repeat(_SHORTEST_NS))
    innermost = _calls(recorder.stack.__getitem__, slice(-1, None))
    found = zip(innermost, read("start_ns"), _calls(now_ns), read("mark"), strict=False)
    at_start = _AtStart(note("mark", marks), note("start_ns", _calls(now_ns)))
    at_stop = _AtStop(_only_if(long, map(recorder.collections.append, found)))
    return [noted.__setitem__, partial(setattr, at_start), partial(setattr, at_stop)]


def _calls(function: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    return starmap(function, repeat(arguments))


def _only_if(conditions: Iterator[bool], values: Iterator[Any]) -> Iterator[Any]:
    return map(next, map((repeat(None), values).__getitem__, conditions))
