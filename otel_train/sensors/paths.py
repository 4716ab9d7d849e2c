"""A stack is reduced to its call path, from the user's script down. No variable is read."""

import functools
import os
import re
import sys
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from otel_train.sensors import places
from otel_train.sensors.places import Origin, Place

MOST_OUTER, MOST_INNER = 16, 24
"""A longer path loses its middle. A trainer and its model can take thirty calls."""
_LAUNCHERS = {
    "_run_code": "runpy",
    "run_code": "interactiveshell",
    "_bootstrap": "multiprocessing",
    "<lambda>": os.path.join("cli", "run", "script.py"),
}
"""The functions that run a script, a cell or a child process, with a part of their file's name."""


class Call(NamedTuple):
    """One function on a path. Only the user's own have a file and a line."""

    name: str
    """It is qualified, as `GPT2MLP.forward`, from Python 3.11 on."""
    file: str = ""
    line: int = 0
    cell: int | None = None
    """The notebook's cell that the file holds."""

    @classmethod
    def of(cls, name: Any, file: Any = "", line: Any = 0, cell: Any = None) -> "Call":
        """Take values that were read from a file."""
        return cls(str(name), str(file), int(line), None if cell is None else int(cell))


CallPath = tuple[Call, ...]
"""The outermost call comes first."""
_GAP = Call("...")


class NamedPlace(Place):
    """A place that also has the names for people. It is equal to the plain place, so that the
    samples of one line add up, also after its cell has run again."""

    name: str
    cell: int | None


def named(place: Sequence[Any], name: str, cell: int | None) -> NamedPlace:
    made = NamedPlace(*place)
    made.name, made.cell = name, cell
    return made


def names_of(place: Place) -> tuple[str, int | None]:
    """Return the qualified name of the place's function, and its cell."""
    return (place.name, place.cell) if isinstance(place, NamedPlace) else (place.function, None)


def read(stack: Sequence[FrameType]) -> tuple[NamedPlace, CallPath] | None:
    """Return the place and the path of those frames, of which the innermost comes first."""
    if (found := places.choose(stack)) is None:
        return None
    code = found[0].f_code
    place = named(places.place_at(*found), _name(_qualified(code)), _cell(code.co_filename))
    return place, _path(stack)


def _path(stack: Sequence[FrameType]) -> CallPath:
    calls: list[Call] = []
    inner_is_detail, outermost_own = False, 0
    for frame in stack:
        code = frame.f_code
        origin, call = _classify(code.co_filename, code.co_name, _qualified(code))
        if origin is None:
            break
        if call is None:
            continue
        # Of torch's and Python's own calls, only modules and the outermost of each row stay.
        is_detail = origin is Origin.BASE and code.co_name != "forward"
        if is_detail and inner_is_detail:
            calls.pop()
        inner_is_detail = is_detail
        if origin is Origin.USER:
            call = Call(call.name, code.co_filename, frame.f_lineno or 0, _cell(code.co_filename))
            outermost_own = len(calls) + 1
        calls.append(call)
    calls = calls[: outermost_own or None][::-1]
    if len(calls) > MOST_OUTER + MOST_INNER:
        calls[MOST_OUTER:-MOST_INNER] = [_GAP]
    return tuple(calls)


@functools.lru_cache(4096)
def _classify(file: str, function: str, qualified: str) -> tuple[Origin | None, Call | None]:
    """Return no origin for a launcher, and no call for a function that says nothing."""
    if function in _LAUNCHERS and _LAUNCHERS[function] in file:
        return None, None
    origin = places.origin_of(file)
    shown = origin is Origin.USER or places.is_telling(origin, function)
    return origin, Call(_name(qualified)) if shown else None


def _qualified(code: CodeType) -> str:
    return getattr(code, "co_qualname", code.co_name)


def _name(qualified: str) -> str:
    return qualified.rpartition("<locals>.")[2][: places.LONGEST_NAME]


def _cell(file: str) -> int | None:
    """Ask IPython, because a kernel names a cell's file by a hash of its code."""
    if (ipython := sys.modules.get("IPython")) is None:
        return None
    try:
        label = ipython.get_ipython().compile.format_code_name(file)
    except AttributeError:
        # No shell is running, or its version is old.
        return None
    return int(number[0]) if label and (number := re.search(r"\d+", label[1])) else None
