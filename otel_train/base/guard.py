"""The one place where our own faults stop, so that they never reach the user's program."""

import inspect
import logging
import os
import signal
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import FrameType

from otel_train.base import schema
from otel_train.base.text import storable

_LONGEST_MESSAGE = 1 << 20


def _without_credentials(record: logging.LogRecord) -> bool:
    """Our messages quote the user's exceptions, paths and names."""
    text = record.getMessage()
    if record.exc_info:
        text += "\n" + "".join(traceback.format_exception(*record.exc_info)).rstrip()
    record.msg, record.args, record.exc_info = storable(text, _LONGEST_MESSAGE), None, None
    return True


logger = logging.getLogger(schema.SCOPE)
logger.addFilter(_without_credentials)

MAX_WARNINGS = 200
"""Causes can come from users' data, so their number needs a bound."""

UNBALANCED = "unbalanced"

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

faults: deque[BaseException] = deque(maxlen=MAX_WARNINGS)
"""The first fault of each cause, kept so that tests can fail on them."""

_warned: set[object] = set()


def warn_once(cause: object, message: str) -> None:
    """Log a warning, unless this run already has one for `cause`."""
    if cause not in _warned and len(_warned) < MAX_WARNINGS:
        _warned.add(cause)
        logger.warning("otel_train: %s", message)


def warn_of_disk(folder: object, reason: str | None) -> None:
    warn_once("disk", f"cannot write to {folder} ({reason}); training goes on")


def forget_warnings() -> None:
    """Let a new run warn of the same causes again."""
    _warned.clear()


def pass_on_if_users(error: Exception) -> None:
    """Raise `error` again if a signal handler raised it: that can happen in any line of ours."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(f.f_code in codes or _interrupted(f, caller) for caller, f in pairwise(frames)):
        raise error


def _interrupted(frame: FrameType, caller: FrameType) -> bool:
    """A handler may have taken itself off again. But it was given the frame that it came from."""
    if frame.f_code.co_filename.startswith(_PACKAGE):
        return False
    names, rest, _, values = inspect.getargvalues(frame)
    more = values.get(rest or "")
    given = [*map(values.get, names), *(more if type(more) is tuple else ())]
    # As after `del signum, frame`.
    deleted = len(names) >= 2 and not values.keys() & names[-2:]
    return deleted or any(each is caller for each in given)


def contain(where: str, error: Exception) -> None:
    """Report a fault of ours. For hot paths, where a bare `try` is free and `contained` is not."""
    pass_on_if_users(error)
    # By the line that raised, as one bug can be reached from several places.
    lines = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    cause = (type(error), *lines[-1:])
    # A fault can leave spans open, which is then no mistake of the user's.
    _warned.add(UNBALANCED)
    if cause not in _warned:
        logger.debug("otel_train: the fault in %s", where, exc_info=error)
        # The frames of a traceback could keep the user's tensors alive.
        faults.append(error.with_traceback(None))
        warn_once(cause, f"internal error in {where} ({error!r}); training goes on")


@contextmanager
def contained(where: str) -> Iterator[None]:
    """Contain faults in a block or function of ours. Never put the user's code inside."""
    try:
        yield
    except Exception as error:
        contain(where, error)
