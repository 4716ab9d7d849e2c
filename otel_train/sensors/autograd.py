"""Finds the threads that run a backward pass for the thread that has asked for it.

On a GPU, autograd's own thread runs the hooks, the custom functions and the recomputation. Python
has not started it, and it has a stack only while it is in such code. The same is true of a thread
that some other native library calls back from, so those must be told apart.
"""

import os
import threading
from types import FrameType

from otel_train.sensors.frames import current_frames, stack_of

PROOFS = 5
"""A thread is autograd's once it had no stack in this many samples outside backward passes."""
_MOST_THREADS = 256
_AUTOGRAD = os.path.join("torch", "autograd", "")
_ENGINE_CALLS = ("_engine_run_backward", "backward", "grad")
_ENTRIES = (
    os.path.join("torch", "autograd", "function.py"),
    os.path.join("torch", "utils", "checkpoint.py"),
    os.path.join("torch", "utils", "hooks.py"),
)
"""Only the engine begins a thread's stack in these files."""


class AutogradThreads:
    """Learns from one sample to the next which threads are autograd's. One thread may use it."""

    def __init__(self) -> None:
        self._proofs: dict[int, int | None] = {}
        """By thread. None is for one that has run outside a backward pass."""

    def stack(self, thread: int) -> list[FrameType]:
        """Return that thread's frames, the innermost first. While it waits in a backward pass,
        they begin with those of the threads that work for it."""
        frames = current_frames()
        own = stack_of(frames.pop(thread, None))
        # This function's own frame would make a cycle, which keeps all the others alive.
        frames.pop(threading.get_ident(), None)
        started = {t.ident for t in threading.enumerate() if not t.name.startswith("Dummy-")}
        if not own or any(calls_engine(frames[each]) for each in frames.keys() & started):
            # All backward passes on a device share its thread, so it may work for the other.
            return own
        native = {each: stack_of(frames[each]) for each in frames.keys() - started}
        if len(self._proofs) > _MOST_THREADS:
            self._proofs.clear()
        if not calls_engine(own[0]):
            self._proofs = {each: n if n is None else n + 1 for each, n in self._proofs.items()}
            self._proofs.update(dict.fromkeys(native))
            return own
        helpers = [stack for each, stack in native.items() if self._is_autograds(each, stack[-1])]
        # In a deeply reentrant pass, a helper waits for a further one.
        waiting = [frame for stack in helpers if calls_engine(stack[0]) for frame in stack]
        working = next((stack for stack in helpers if not calls_engine(stack[0])), [])
        return working + waiting + own

    def _is_autograds(self, thread: int, outermost: FrameType) -> bool:
        """A tensor's hook is called with no frame of torch's, so only the thread's past tells."""
        if outermost.f_code.co_filename.endswith(_ENTRIES):
            self._proofs[thread] = PROOFS
        return (self._proofs.setdefault(thread, 0) or 0) >= PROOFS


def calls_engine(frame: FrameType) -> bool:
    return frame.f_code.co_name in _ENGINE_CALLS and _AUTOGRAD in frame.f_code.co_filename
