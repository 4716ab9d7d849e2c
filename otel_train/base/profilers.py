"""Keeps our threads out of the user's profiler.

From Python 3.12, cProfile books the calls of all threads on one stack. Each call in a thread of
ours would then take time from one of the user's functions.
"""

import ctypes
import itertools
import operator
import sys
import threading
from functools import partial


def hide(thread: threading.Thread) -> None:
    """Call this before the thread starts. Debuggers and coverage do not see it either."""
    if sys.version_info >= (3, 12):
        own_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
        suspend_tracing = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(
            ("PyThreadState_EnterTracing", ctypes.pythonapi)
        )
        # This is `suspend_tracing(own_state()); thread._bootstrap()`, without a Python function
        # around it. The profiler would see that function begin, and never end.
        calls = itertools.chain(
            map(suspend_tracing, map(operator.call, [own_state])),
            map(operator.call, [thread._bootstrap]),  # type: ignore[attr-defined]
        )
        vars(thread)["_bootstrap"] = partial(list, calls)
