"""Background threads, and the bounded queues that feed them."""

import math
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from otel_train.base.guard import contained

T = TypeVar("T")


_SLICE_S = 0.0003


class _Turn(threading.local):
    ends_s = math.inf


_turn = _Turn()


def yield_gil() -> None:
    """Call this often in long work. In a thread of ours that has had the GIL for a while, it hands
    that to the training thread, which would else wait for 5 ms."""
    if time.monotonic() > _turn.ends_s:
        # After `sleep(0)` we would have it back too soon.
        time.sleep(0.0001)
        _turn.ends_s = time.monotonic() + _SLICE_S


def is_ours(thread: threading.Thread) -> bool:
    return thread.name.startswith("otel_train-")


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    """Start a daemon thread that takes no signal: the user may block one, to wait for it."""
    thread = threading.Thread(target=target, name=f"otel_train-{name}", daemon=True)
    if not hasattr(signal, "pthread_sigmask"):
        thread.start()
        return thread
    # A thread is born with its maker's mask. A fault of its own must still reach `faulthandler`.
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread


class Deadline:
    """One time limit that several waits share."""

    def __init__(self, timeout_s: float) -> None:
        self._end = time.monotonic() + timeout_s

    @property
    def left_s(self) -> float:
        return max(0.0, self._end - time.monotonic())

    def wait_for(self, condition: Callable[[], object]) -> bool:
        """Poll until `condition` holds; False if time ran out first."""
        pause_s = 0.0002
        while not condition():
            if not self.left_s:
                return False
            time.sleep(pause_s := min(1.5 * pause_s, 0.002))
        return True


class Background:
    """A daemon thread that calls `work` every `period_s`, and whenever it is woken.

    Make all of them at start-up: Python 3.12 refuses to start a thread during exit.
    """

    def __init__(self, name: str, work: Callable[[], None], period_s: float | None = None) -> None:
        self._work = work
        self.period_s = period_s
        """`work` may change it. Each needless wake-up takes the GIL from the training thread."""
        self._woken = threading.Event()
        self._stopping = False
        self._begun = self._finished = 0
        self._awaited = False
        self._thread = start_thread(name, self._run)

    def wake(self) -> None:
        self._woken.set()

    def run(self, deadline: Deadline, unless: Callable[[], bool] = lambda: False) -> bool:
        """Wait for one whole call of `work` that begins after now."""
        begun, self._awaited = self._begun, True
        self.wake()

        def done() -> bool:
            return self._finished > begun or not self._thread.is_alive()

        return deadline.wait_for(lambda: done() or unless()) and done()

    def stop(self, timeout_s: float = 0.05) -> None:
        """End the thread. One that is stuck is left behind, and does not hold up the exit."""
        self._stopping = True
        self.wake()
        self._thread.join(timeout_s)

    def _run(self) -> None:
        while True:
            self._woken.wait(self.period_s)
            self._woken.clear()
            if self._stopping:
                return
            self._begun += 1
            # Whoever waits for the work has no use for the GIL.
            _turn.ends_s = math.inf if self._awaited else time.monotonic() + _SLICE_S
            self._awaited = False
            with contained(threading.current_thread().name):
                self._work()
            self._finished = self._begun


class Backlog(Generic[T]):
    """A queue that never blocks: past `limit` it drops its oldest items, and counts them."""

    def __init__(self, limit: int, size: Callable[[T], int]) -> None:
        self.dropped = 0
        self._limit = limit
        self._size = size
        self._total = 0
        self._items: deque[T] = deque()
        self._lock = threading.Lock()

    def put(self, item: T) -> None:
        with self._lock:
            self._items.append(item)
            self._total += self._size(item)
            while self._total > self._limit and len(self._items) > 1:
                self._total -= self._size(self._items.popleft())
                self.dropped += 1

    def take(self) -> T | None:
        with self._lock:
            if not self._items:
                return None
            self._total -= self._size(self._items[0])
            return self._items.popleft()

    def drain(self) -> Iterator[T]:
        while (item := self.take()) is not None:
            yield item

    def __bool__(self) -> bool:
        return bool(self._items)


class Errands(Background):
    """Runs calls that may block, such as writes to a slow disk, one after another."""

    def __init__(self, name: str, limit: int = 1000) -> None:
        self._calls: Backlog[Callable[[], None]] = Backlog(limit, lambda call: 1)
        super().__init__(name, self._call_all)

    def put(self, call: Callable[[], None]) -> None:
        self._calls.put(call)
        self.wake()

    def _call_all(self) -> None:
        for call in self._calls.drain():
            with contained("a background write"):
                call()
