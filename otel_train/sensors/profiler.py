"""Runs torch.profiler in the training thread, and keeps it out of the way of other profilers."""

import contextlib
import ctypes
import gc
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import partial, wraps
from pathlib import Path
from typing import Any

from otel_train.base.background import Deadline
from otel_train.sensors import cuda

_NSIGHT = ("NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH")
_TEARDOWN = "TEARDOWN_CUPTI"
_STARTS = {
    "torch.autograd.profiler": ("_prepare_profiler", "_run_on_profiler_start"),
    "torch.autograd.profiler_legacy": ("_enable_profiler_legacy",),
}
"""Each of torch's profilers calls one of these before it changes anything."""
_GIVE_WAY_S = 10.0


def borrows_threads() -> bool:
    """Whether torch acts as each other thread in turn, to start or stop recording Python's calls.

    The process crashes if that thread ends meanwhile, and hangs if garbage is collected.
    """
    return bool(sys.modules["torch"].__version__ < "2.12")


def without_collections(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap what borrows threads. Without ours, the user's profiler may have had none to borrow."""

    @wraps(call)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        was_on = gc.isenabled()
        try:
            gc.disable()
            return call(*args, **kwargs)
        finally:
            if was_on:
                gc.enable()

    return wrapper


def another_runs() -> bool:
    """A process has room for one of torch's profilers, one of Python's, and one user of CUPTI."""
    import torch

    if torch.autograd._profiler_enabled() or sys.getprofile() or os.environ.keys() & _NSIGHT:
        return True
    # torch cannot tell of one that is in its warm-up steps, or in another thread.
    kind = torch.autograd.profiler.profile
    made = (vars(each) for each in gc.get_referrers(kind) if type(each) is kind)
    return any(each.get("entered") and each.get("kineto_results") is None for each in made)


class Profiler:
    """The thread that calls `start` must make the other calls, and `stop` as the last."""

    def __init__(self) -> None:
        self.must_give_way = False
        """The job has started a profiler of its own."""
        self._thread = threading.get_ident()
        self._profile: Any = None
        self._step: Any = None
        self._gpu: int | None = None
        self._patches = contextlib.ExitStack()

    def start(self) -> None:
        import torch
        from torch.profiler import ProfilerActivity

        self._gpu = cuda.device_in_use() if torch.cuda.is_initialized() else None
        on_gpu = [] if self._gpu is None else [ProfilerActivity.CUDA]
        activities = [ProfilerActivity.CPU, *on_gpu]
        with_stack = not borrows_threads()
        self._profile = torch.profiler.profile(activities=activities, with_stack=with_stack)
        with warnings.catch_warnings():
            # torch 2.11 gives this advice to every profiler, and warnings may be errors.
            warnings.filterwarnings("ignore", ".*Profiler clears events")
            self._profile.start()
        for module_name, names in _STARTS.items():
            module = vars(sys.modules[module_name]) if module_name in sys.modules else {}
            for name in module.keys() & names:
                self._patches.callback(module.__setitem__, name, module[name])
                module[name] = partial(self._give_way, module[name])

    def begin_step(self, step: int) -> None:
        if self._profile is not None:
            self._end_step()
            self._step = sys.modules["torch"].profiler.record_function(f"ProfilerStep#{step}")
            self._step.__enter__()

    def export(self, path: Path) -> None:
        """Wait for the GPU, end the recording, and write the trace."""
        self._patches.close()
        self._end_step()
        # The profiler waits for the current GPU, and would make a context on an unused one.
        device = sys.modules["torch"].cuda.device
        with contextlib.nullcontext() if self._gpu is None else device(self._gpu), self._teardown():
            self._profile.stop()
        self._profile.export_chrome_trace(str(path))

    def stop(self) -> None:
        """Leave nothing running, also after an error. It does not wait for a GPU that may hang."""
        self._patches.close()
        profile, self._profile = self._profile, None
        if profile is None:
            return
        autograd = sys.modules["torch"].autograd
        # Its events would else be freed by a garbage collection, in some later step.
        profile.profiler = None
        try:
            self._end_step()
            if autograd._profiler_enabled():
                with self._teardown():
                    autograd._disable_profiler()
        finally:
            autograd.profiler._run_on_profiler_stop()
        with contextlib.suppress(AttributeError, OSError, TypeError):
            # glibc would keep the events' memory, up to gigabytes, which looks like a leak.
            ctypes.CDLL(None).malloc_trim(0)

    def forked(self) -> None:
        """A loader's new worker would record for ever. It must not call CUPTI to stop."""
        self._patches.close()
        if self._profile is not None:
            sys.setprofile(None)
            sys.modules["torch"].autograd._enable_record_function(False)

    def _end_step(self) -> None:
        step, self._step = self._step, None
        if step is not None:
            step.__exit__(None, None, None)

    def _give_way(self, start_theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.must_give_way = True
        if threading.get_ident() == self._thread:
            self.stop()
        else:
            autograd = sys.modules["torch"].autograd.profiler
            Deadline(_GIVE_WAY_S).wait_for(lambda: not autograd._is_profiler_enabled)
        return start_theirs(*args, **kwargs)

    @contextlib.contextmanager
    def _teardown(self) -> Iterator[None]:
        """Have CUPTI let go as the profiler stops, or each launch of a kernel stays slower."""
        version = sys.modules["torch"].version.cuda if self._gpu is not None else None
        # Before 12.6 that crashes with CUDA graphs. torch sets the variable if it knows of a risk.
        is_safe = version and tuple(map(int, version.split(".")[:2])) >= (12, 6)
        with contextlib.ExitStack() as undo:
            if is_safe and _TEARDOWN not in os.environ:
                os.environ[_TEARDOWN] = "1"
                undo.callback(os.environ.pop, _TEARDOWN, None)
            yield
