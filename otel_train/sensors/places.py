"""A stack is reduced to the one place that a user would look at. No variable is read."""

import enum
import functools
import os
import re
import sysconfig
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from otel_train.sensors.frames import stack_of

MOST_FRAMES = 40
COPIES = frozenset({"Tensor.to", "Tensor.cuda", "Tensor.copy_", "Tensor.pin_memory"})
"""A place that calls one of these moves data between the host and a GPU."""

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_DEMO = os.path.join(_PACKAGE, "cli", "demo.py")
_STANDARD = re.compile(
    re.escape(sysconfig.get_path("stdlib") + os.sep) + r"|.*/lib/python3\.\d+t?/"
)
"""A stack that is read from a journal may be of another machine's Python."""
_INSTALLED = re.compile(r"(?:.*[/\\])?(?:site|dist)-packages[/\\]")
_GENERATED = re.compile(r"<(?!ipython|stdin|python-input)|.*[/\\]torchinductor_")
_PLUMBING = re.compile(
    r"(_wrapped)?_call_impl|decorate_context|_use_grad|\w*wrap(ped|per)(_f\w*)?|inner(_func)?|_fn"
)
_TRAINER_ENTRIES = frozenset({"train", "fit", "learn"})
LONGEST_NAME = 200


class Place(NamedTuple):
    file: str
    line: int
    function: str
    calls: str | None
    """The library's function that it was in, if that is written in Python."""

    @classmethod
    def of(cls, file: Any, line: Any, function: Any, calls: Any) -> "Place":
        """Take values that were read from a file."""
        return cls(str(file), int(line), str(function), None if calls is None else str(calls))

    @classmethod
    def start_of(cls, code: CodeType) -> "Place":
        """Return where a function begins."""
        return cls(code.co_filename, code.co_firstlineno, code.co_name, None)


class Origin(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    BASE = enum.auto()
    """torch and Python itself, whose frames say the least."""
    OURS = enum.auto()


def place_of(frame: FrameType | None) -> Place | None:
    found = choose(stack_of(frame))
    return found and place_at(*found)


def choose(stack: Iterable[FrameType]) -> tuple[FrameType, FrameType | None] | None:
    """Return the user's innermost frame and its callee. If that frame only starts a trainer,
    return a library's."""
    callee: FrameType | None = None
    library: tuple[FrameType, FrameType | None] | None = None
    base: FrameType | None = None
    for frame in stack:
        origin, code = origin_of(frame.f_code.co_filename), frame.f_code
        if origin is Origin.USER:
            return frame, callee
        if origin is Origin.LIBRARY and code.co_name in _TRAINER_ENTRIES and library is not None:
            break
        if is_telling(origin, code.co_name):
            if origin is Origin.LIBRARY and library is None:
                library = frame, callee
            callee, base = frame, base or frame
    return library or (None if base is None else (base, None))


def is_telling(origin: Origin, function: str) -> bool:
    """Return whether a function that is not the user's is more than a wrapper."""
    return origin is not Origin.OURS and not _PLUMBING.fullmatch(function)


def frames_of(frame: FrameType | None) -> list[tuple[str, int, str]]:
    """Return file, line and function of the innermost frames, the outermost of them first."""
    frames = reversed(stack_of(frame)[:MOST_FRAMES])
    return [(each.f_code.co_filename, each.f_lineno, each.f_code.co_name) for each in frames]


def is_our_file(file: str) -> bool:
    return origin_of(file) is Origin.OURS


def is_users_file(file: str) -> bool:
    return origin_of(file) is Origin.USER


@functools.lru_cache(4096)
def origin_of(file: str) -> Origin:
    if file.startswith(_PACKAGE):
        return Origin.USER if file == _DEMO else Origin.OURS
    if installed := _INSTALLED.match(file):
        return Origin.BASE if file[installed.end() :].startswith("torch/") else Origin.LIBRARY
    return Origin.BASE if _STANDARD.match(file) or _GENERATED.match(file) else Origin.USER


def place_at(frame: FrameType, callee: FrameType | None) -> Place:
    code = frame.f_code
    calls = callee and getattr(callee.f_code, "co_qualname", callee.f_code.co_name)[:LONGEST_NAME]
    return Place(code.co_filename, frame.f_lineno or 0, code.co_name[:LONGEST_NAME], calls or None)
