"""A stack is reduced to the one place that a user would look at. No variable is read."""

import enum
import functools
import itertools
import os
import re
import sysconfig
import traceback
from types import FrameType
from typing import Any, NamedTuple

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
_LONGEST_NAME = 200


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


class _Origin(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    BASE = enum.auto()
    """torch and Python itself, whose frames say the least."""
    OURS = enum.auto()


def place_of(frame: FrameType | None, outermost: FrameType | None = None) -> Place | None:
    """Return the user's innermost frame inside `outermost`, unless that only starts a trainer.
    Then it is a library's."""
    callee: FrameType | None = None
    library: tuple[FrameType, FrameType | None] | None = None
    base: FrameType | None = None
    while frame is not None and frame is not outermost:
        origin, code = _origin(frame.f_code.co_filename), frame.f_code
        if origin is _Origin.USER:
            return _place(frame, callee)
        if origin is _Origin.LIBRARY and code.co_name in _TRAINER_ENTRIES and library is not None:
            break
        if origin is not _Origin.OURS and not _PLUMBING.fullmatch(code.co_name):
            if origin is _Origin.LIBRARY and library is None:
                library = frame, callee
            callee, base = frame, base or frame
        frame = frame.f_back
    if library is not None:
        return _place(*library)
    return None if base is None else _place(base, None)


def frames_of(frame: FrameType | None) -> list[tuple[str, int, str]]:
    """Return file, line and function of the innermost frames, the outermost of them first."""
    walk = itertools.islice(traceback.walk_stack(frame), MOST_FRAMES) if frame else ()
    return [(each.f_code.co_filename, line, each.f_code.co_name) for each, line in walk][::-1]


def is_our_file(file: str) -> bool:
    return _origin(file) is _Origin.OURS


def is_users_file(file: str) -> bool:
    return _origin(file) is _Origin.USER


@functools.lru_cache(4096)
def _origin(file: str) -> _Origin:
    if file.startswith(_PACKAGE) and file != _DEMO:
        return _Origin.OURS
    if (installed := _INSTALLED.match(file)) and file != _DEMO:
        return _Origin.BASE if file[installed.end() :].startswith("torch/") else _Origin.LIBRARY
    return _Origin.BASE if _STANDARD.match(file) or _GENERATED.match(file) else _Origin.USER


def _place(frame: FrameType, callee: FrameType | None) -> Place:
    code = frame.f_code
    calls = callee and getattr(callee.f_code, "co_qualname", callee.f_code.co_name)[:_LONGEST_NAME]
    return Place(code.co_filename, frame.f_lineno or 0, code.co_name[:_LONGEST_NAME], calls or None)
