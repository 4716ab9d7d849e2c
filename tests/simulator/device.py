"""When queued work runs. Times are worked out as soon as they can be, often before they come."""

import threading
import time
from collections import deque

now_ns = time.perf_counter_ns
"""All processes of a machine share this clock, so ranks can compare their times."""

LAUNCH_QUEUE = 1024
"""The host blocks once this many kernels wait. CUDA has such a limit, but does not document it."""


class Op:
    """It starts once it is launched, its stream is free, and the op that it is `after` has ended.

    A collective has a `meet` function instead of a duration: given its start, that returns its end.
    A copy `to_host` also waits for those of all other streams. [meta-pytorch/torchrec#4303]
    """

    def __init__(self, duration_ns=0, *, after=None, meet=None, to_host=False):
        self.duration_ns, self.after, self.meet = duration_ns, after, meet
        self.to_host = to_host
        self.launched_ns = now_ns()
        self.start_ns = self.end_ns = None

    @property
    def done(self):
        return self.end_ns is not None and self.end_ns <= now_ns()


class Lane:
    """The work of one stream, which runs in order. [Guide, "Streams"]"""

    def __init__(self):
        self.untimed = deque()
        self.free_ns = 0
        self.last = None


class Device:
    def __init__(self):
        self.error = None
        """An error is sticky: every later call reports it. [Runtime, cudaErrorIllegalAddress]"""
        self.syncs = 0
        self._lanes = []
        self._kernels = deque(maxlen=100_000)
        self._changed = threading.Condition()
        self._advancing = False
        self._copies_end_ns = 0

    def new_lane(self):
        self._lanes.append(lane := Lane())
        return lane

    def check(self):
        if self.error:
            raise RuntimeError(f"CUDA error: {self.error}")

    def launch(self, lane, op):
        """Return before the op has run. [Guide, "Concurrent Execution between Host and Device"]"""
        self.check()
        if op.duration_ns or op.meet:
            if len(self._kernels) >= LAUNCH_QUEUE:
                self._await(self._kernels[-LAUNCH_QUEUE])
                op.launched_ns = now_ns()
            self._kernels.append(op)
        with self._changed:
            lane.untimed.append(op)
            lane.last = op
            self._advance()
        return op

    def synchronize(self, ops=None):
        """Block the host until these ops have run, or all of them."""
        self.syncs += 1
        for op in [lane.last for lane in self._lanes] if ops is None else ops:
            if op is not None:
                self._await(op)

    def busy_share(self, window_ns):
        """The share of the time just past in which any kernel ran. [NVML, nvmlUtilization_t]

        A collective that waits for its peers is a running kernel. [NCCL, "CUDA Stream Semantics"]
        """
        until_ns = now_ns()
        reached_ns, busy_ns = until_ns - window_ns, 0
        started = [op for op in self._kernels.copy() if op.start_ns is not None]
        for op in sorted(started, key=lambda op: op.start_ns):
            end_ns = min(op.end_ns or until_ns, until_ns)
            busy_ns += max(0, end_ns - max(op.start_ns, reached_ns))
            reached_ns = max(reached_ns, end_ns)
        return busy_ns / window_ns

    def _await(self, op):
        with self._changed:
            self._changed.wait_for(lambda: op.end_ns is not None or self.error)
        self.check()
        while not op.done:
            time.sleep(max(0, op.end_ns - now_ns()) / 1e9)

    def _advance(self):
        # A garbage collection in these lines can record an event.
        if self._advancing:
            return
        self._advancing = True
        try:
            while any([self._time_next(lane) for lane in self._lanes if lane.untimed]):  # noqa: C419
                pass
        finally:
            self._advancing = False
        self._changed.notify_all()

    def _time_next(self, lane):
        op = lane.untimed[0]
        if op.start_ns is None and (op.after is None or op.after.end_ns is not None):
            op.start_ns = max(op.launched_ns, lane.free_ns, op.after.end_ns if op.after else 0)
            op.after = None
            if op.to_host:
                op.start_ns = max(op.start_ns, self._copies_end_ns)
                self._copies_end_ns = op.start_ns + op.duration_ns
            if op.meet:
                threading.Thread(target=self._meet, args=(op,), daemon=True).start()
            else:
                op.end_ns = op.start_ns + op.duration_ns
        if op.end_ns is not None:
            lane.free_ns = lane.untimed.popleft().end_ns
        return op.end_ns is not None

    def _meet(self, op):
        try:
            op.end_ns = op.meet(op.start_ns)
        except RuntimeError as error:
            self.error = error
        with self._changed:
            self._advance()
