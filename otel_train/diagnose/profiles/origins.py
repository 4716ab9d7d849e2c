"""Works out from the nesting of a trace's events which operator, module and code each is of."""

import functools
import re
import sys
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from otel_train.diagnose.profiles.events import ANNOTATION, NONE, OPERATOR, PYTHON, RUNTIME, Events
from otel_train.diagnose.table.code import CodePlace
from otel_train.sensors.places import is_our_file

_MODULE = "nn.Module: "
_MOST_MODULES = 4
_FRAME = re.compile(r"(.+)\((\d{1,9})\): (.+)")
_INSTALLED = re.compile(r".*/(?:(?:site|dist)-packages|lib/python3\.\d+t?)/")
_PLUMBING = {"torch", "otel_train", "wrapt", "typing_extensions", *sys.stdlib_module_names}
_ROWS_AT_ONCE = 1 << 16


class Frame(NamedTuple):
    file: str
    line: int
    """Where the function begins; in old traces, the line that ran. 0 if it is not known."""
    function: str

    def costing(self, seconds_per_step: float, calls: str | None = None) -> CodePlace:
        return _Place(self.file, self.line, self.function, calls, seconds_per_step)


class _Place(CodePlace):
    def __str__(self) -> str:
        return super().__str__() if self.line else super().__str__().replace(":0)", ")", 1)


class Origin(NamedTuple):
    modules: tuple[str, ...] = ()
    """The innermost modules, by the profiler's names: the class and a number."""
    frame: Frame | None = None
    """The innermost function outside torch and Python's library."""

    def of_any_layer(self) -> "Origin":
        """Leave out the modules' numbers, so that layers that are alike have one origin."""
        return self._replace(modules=tuple(f"{m.rpartition('_')[0]}_*" for m in self.modules))


class Origins:
    """Has, for each event on the host, the event around it, its operator and its origin.

    A backward operator has the origin of its forward one.
    """

    def __init__(self, events: Events) -> None:
        self.parent = np.full(len(events.rows), NONE, np.intp)
        self.operator = np.full(len(events.rows), NONE, np.intp)
        """The innermost operator, which may be the event itself."""
        self.origin = np.zeros(len(events.rows), np.intp)
        """An index of `known`."""
        self.known = [Origin()]
        self._numbers, self._names = {Origin(): 0}, events.names
        self._entered = functools.cache(self._enter)
        self._nest(events)

    def of(self, event: int) -> Origin:
        return self.known[int(self.origin[event])]

    def _nest(self, events: Events) -> None:
        # A function that was running when the profiler started has the line of that start.
        starting = events["start"][events.named(PYTHON, r"profiler\.py\(\d+\): _?start_trace$")]
        began = starting[0] if len(starting) else -np.inf
        # An annotation opens in one function and closes in another, so the two do not nest.
        nests = {OPERATOR, RUNTIME, PYTHON if (events["kind"] == PYTHON).any() else ANNOTATION}
        stacks: dict[int, list[tuple[float, int, int, int]]] = defaultdict(list)
        forwards: dict[int, int] = {}
        for first in range(0, len(events.rows), _ROWS_AT_ONCE):
            rows = events.rows[first : first + _ROWS_AT_ONCE].tolist()
            found = []
            for at, (start, end, kind, backward, name, thread, frames, link) in enumerate(rows):
                stack = stacks[thread]
                while stack and stack[-1][0] <= start:
                    stack.pop()
                _, parent, operator, origin = stack[-1] if stack else (0, NONE, NONE, 0)
                if kind == PYTHON:
                    origin = self._entered(origin, name, start <= began)
                elif kind in (OPERATOR, ANNOTATION):
                    operator = first + at if kind == OPERATOR else operator
                    origin = origin if frames == NONE else self._entered(origin, frames, False)
                    if backward:
                        origin = forwards.get(link, origin)
                    elif link != NONE:
                        forwards[link] = origin
                if kind in nests:
                    stack.append((end, first + at, operator, origin))
                found.append((parent, operator, origin))
            part = slice(first, first + len(rows))
            self.parent[part], self.operator[part], self.origin[part] = np.array(found).T

    def _enter(self, outer: int, name: int, was_running: bool) -> int:
        """Return the origin inside a module, a function, or an old trace's list of functions."""
        origin, text = self.known[outer], self._names[name]
        if text.startswith(_MODULE):
            modules = (*origin.modules, text.removeprefix(_MODULE))[-_MOST_MODULES:]
            origin = origin._replace(modules=modules)
        elif frame := next(filter(None, map(_frame, text.split(";"))), None):
            origin = origin._replace(frame=frame._replace(line=0) if was_running else frame)
        if origin not in self._numbers:
            self._numbers[origin] = len(self.known)
            self.known.append(origin)
        return self._numbers[origin]


def _frame(text: str) -> Frame | None:
    """Return None for the code of torch, of Python and our own. New traces have short paths."""
    if not (found := _FRAME.fullmatch(text)) or text.startswith("<") or is_our_file(found[1]):
        return None
    package = _INSTALLED.sub("", found[1]).partition("/")[0].removesuffix(".py")
    return None if package in _PLUMBING else Frame(found[1], int(found[2]), found[3])
