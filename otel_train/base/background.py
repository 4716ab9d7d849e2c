"""Background threads, and the bounded queues that feed them."""

import math
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from otel_train.base import profilers
from otel_train.base.guard import contain

T = TypeVar("T")

_SLICE_S = 0.0003
_RECHECK_S = 0.1
"""How often a thread that waits for a job checks whether there is still a point in waiting."""


class _Turn(threading.local):
    ends_s = math.inf


_turn = _Turn()


def yield_gil() -> None:
    """Hand the GIL to the training thread, if a thread of ours has held it for a while.

    Call this often in long work. Without it, the training thread waits for up to 5 ms.
    """
    if time.monotonic() > _turn.ends_s:
        # After `sleep(0)` we would have it back too soon.
        time.sleep(0.0001)
        _turn.ends_s = time.monotonic() + _SLICE_S


def is_ours(thread: threading.Thread) -> bool:
    return thread.name.startswith("otel_train-")


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    """Start a daemon thread that takes no signal: the user may block one, to wait for it."""
    thread = threading.Thread(target=target, name=f"otel_train-{name}", daemon=True)
    profilers.hide(thread)
    if not hasattr(signal, "pthread_sigmask"):
        thread.start()
        return thread
    # A thread is born with its maker's mask. A fault of its own must still reach `faulthandler`.
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
    with signals_blocked(signal.valid_signals() - faults):
        thread.start()
    return thread


@contextmanager
def signals_blocked(numbers: Iterable[int]) -> Iterator[None]:
    """Hold these signals back for now. A thread or a fork that starts meanwhile never gets them."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        # This call runs the handlers of signals that have just come, so it may raise.
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Deadline:
    """One time limit that several waits share."""

    def __init__(self, timeout_s: float) -> None:
        self._end = time.monotonic() + timeout_s

    @property
    def left_s(self) -> float:
        return max(0.0, self._end - time.monotonic())

    def wait_for(self, condition: Callable[[], object]) -> bool:
        """Poll for something that sends no notice, such as the GPU. False if time ran out."""
        pause_s = 0.0002
        while not condition():
            if not self.left_s:
                return False
            time.sleep(pause_s := min(1.5 * pause_s, 0.002))
        return True


class JobThread:
    """A daemon thread that runs `Background` jobs, one at a time and the longest due first.

    A job that blocks holds up the others, so only jobs that wait for the same thing share one.
    The thread starts with its first job, and ends when all its jobs are stopped.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.jobs: list[Background] = []
        self._thread: threading.Thread | None = None
        self._wakeups: SimpleQueue[None] = SimpleQueue()

    @property
    def alive(self) -> bool:
        """Whether the thread runs. In a forked child it does not."""
        return self._thread is not None and self._thread.is_alive()

    def add(self, job: "Background") -> None:
        self.jobs = [*self.jobs, job]
        self._thread = self._thread or start_thread(self.name, self._run)
        self.wake()

    def remove(self, job: "Background", timeout_s: float) -> None:
        self.jobs = [each for each in self.jobs if each is not job]
        self.wake()
        if self._thread is not None and not self.jobs:
            self._thread.join(timeout_s)

    def wake(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def _run(self) -> None:
        while jobs := self.jobs:
            job = min(jobs, key=attrgetter("due_s"))
            if (wait_s := job.due_s - time.monotonic()) <= 0:
                job.call()
            else:
                _receive(self._wakeups, wait_s)


class Background:
    """A job that calls `work` every `period_s`, and whenever it is woken.

    Make all jobs before the exit, during which Python 3.12 refuses to start a thread.
    """

    def __init__(
        self, thread: JobThread | str, work: Callable[[], None], period_s: float | None = None
    ) -> None:
        """`thread` is a shared thread, or the name for a thread of the job's own."""
        self.thread = JobThread(thread) if isinstance(thread, str) else thread
        self.period_s = period_s
        """`work` may change it. Each needless wake-up takes the GIL from the training thread."""
        self._work = work
        self._stopped = False
        self._woken_s, self._next_s = math.inf, self._period_end_s()
        self._waiters: set[SimpleQueue[None]] = set()
        self.thread.add(self)

    @property
    def due_s(self) -> float:
        """When the job should run next, on the clock of `time.monotonic`."""
        return min(self._woken_s, self._next_s)

    def wake(self) -> None:
        self._woken_s = min(self._woken_s, time.monotonic())
        self.thread.wake()

    def run(self, deadline: Deadline, unless: Callable[[], bool] | None = None) -> bool:
        """Wait for one whole call of `work` that begins after now. Give up if `unless` holds."""
        # With a `Condition`, Ctrl-C or a fork in the waiting thread could leave its lock held.
        finished: SimpleQueue[None] = SimpleQueue()
        try:
            self._waiters.add(finished)
            self.wake()
            while self.thread.alive and not self._stopped:
                if not deadline.left_s or (unless is not None and unless()):
                    return False
                if _receive(finished, min(deadline.left_s, _RECHECK_S)):
                    break
            return True
        finally:
            self._waiters.discard(finished)

    def stop(self, timeout_s: float = 0.05) -> None:
        """End the job. A thread that is stuck is left behind, and does not hold up the exit."""
        self._stopped = True
        self.thread.remove(self, timeout_s)

    def call(self) -> None:
        """Do the work once. Only the job's thread calls this."""
        self._woken_s = self._next_s = math.inf
        waiters = self._waiters.copy()
        # Whoever waits for the work has no use for the GIL.
        _turn.ends_s = math.inf if waiters else time.monotonic() + _SLICE_S
        try:
            self._work()
        except Exception as error:
            contain(threading.current_thread().name, error)
        self._next_s = self._period_end_s()
        for waiter in waiters:
            waiter.put(None)

    def _period_end_s(self) -> float:
        return math.inf if self.period_s is None else time.monotonic() + self.period_s


def _receive(queue: SimpleQueue[None], timeout_s: float) -> bool:
    try:
        queue.get(timeout=None if timeout_s == math.inf else timeout_s)
    except Empty:
        return False
    return True


class Backlog(Generic[T]):
    """A queue that never blocks: past `limit` it drops its oldest items, and counts them."""

    def __init__(self, limit: int, size: Callable[[T], int] = lambda item: 1) -> None:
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
