"""Reads the stacks of other threads, which may be running.

Python 3.11 makes a frame's object only when it is asked for. If that sets off a garbage collection,
a finalizer can let the other thread return, and Python then reads the stack that has gone: the
process crashes. A collection is set off by a count of containers. So we first make and free as many
as the frames need, which runs a collection that is due, or else leaves room for them.
"""

import sys
import threading
from types import FrameType

_NATIVE_THREADS = 16


def current_frames() -> dict[int, FrameType]:
    """Return each thread's innermost frame."""
    room = [{0} for _ in range(threading.active_count() + _NATIVE_THREADS)]
    del room
    return sys._current_frames()


def stack_of(frame: FrameType | None) -> list[FrameType]:
    """Return that frame and its callers, the innermost first."""
    stack = []
    while frame is not None:
        stack.append(frame)
        room = {0}
        del room
        frame = frame.f_back
    return stack
