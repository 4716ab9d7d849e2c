"""Notices that a rank is stuck, well before the process group's timeout does.

The watchdog never waits long for the store or for another rank, as those may be what is stuck.
"""

from otel_train.base import schema
from otel_train.base.background import Background
from otel_train.base.phases import PHASES
from otel_train.base.settings import Settings
from otel_train.diagnose.failures.alarms import JOINING, OUTSIDE
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record, now_ns
from otel_train.runtime.alarm import Alarms
from otel_train.runtime.loops import Loops
from otel_train.runtime.ranks import store as stores
from otel_train.runtime.ranks.membership import Membership
from otel_train.runtime.start import Start
from otel_train.sensors import collectives
from otel_train.sensors.frames import current_frames, stack_of

PERIOD_S = 1.0
LEAST_S = 60.0
PAUSES = 10
"""By default a hang is this many times the longest pause so far, and at least LEAST_S."""
SLOW_ALLOWANCE = 10
"""The warm-up, and phases that may take long, get this many times the usual timeout."""
_GLANCE_S = 0.25
"""A fetch is looked at once it has taken this long."""


class Watchdog:
    """Checks once a second how long the training thread has stood still, and sounds the alarm."""

    def __init__(
        self,
        settings: Settings,
        loops: Loops,
        membership: Membership,
        alarms: Alarms,
        start: Start | None,
    ) -> None:
        self._loops, self._membership, self._alarms = loops, membership, alarms
        self._start = start
        self._timeout_s, self._warm_up_steps = settings.hang_timeout, settings.skip_first_steps
        self._moved_ns = self._since_ns = self._stepped_ns = self._checked_ns = now_ns()
        self._step: int | None = None
        self._awaited: int | None = None
        self._longest_s = 0.0
        self._was_slow, self._joining, self._skipped = True, False, False
        self._period_s = min(PERIOD_S, (self._timeout_s or LEAST_S) / 8)
        self._thread = Background("watchdog", self._check, self._period_s)

    def close(self) -> None:
        self._thread.stop(stores.PATIENCE_S)

    def _check(self) -> None:
        try:
            machine = self._loops.looping or next(iter(self._loops.machines), None)
            # After a SIGSTOP or a long hold of the GIL, the training thread gets its turn first.
            late = _seconds_since(self._checked_ns) > self._period_s + PERIOD_S
            self._skipped = late and not self._skipped
            if machine is not None and not self._skipped:
                self._judge(machine, machine.recorder.stack[:])
        finally:
            self._checked_ns = now_ns()

    def _judge(self, machine: LoopMachine, stack: list[Record]) -> None:
        self._follow(machine, stack)
        self._was_slow = slow = self._is_slow(machine, stack)
        stepless_s = _seconds_since(self._stepped_ns)
        if self._alarms.hung:
            self._alarms.exit_if_due()
        elif machine.inside() == schema.DATALOADING and _seconds_since(self._moved_ns) > _GLANCE_S:
            self._alarms.standstill.glance(machine)
        if self._alarms.hung and self._alarms.listen()[0]:
            self._alarms.sound(machine, _phase(machine, stack), self._moved_ns, overdue=False)
        if self._alarms.hung or stepless_s < self._period_s:
            return
        if self._start is not None and self._start.awaits_working_peer:
            self._since_ns = now_ns()
        group_s = stores.group_timeout_s()
        usual_s = self._timeout_s or min(LEAST_S, group_s / 2)
        timeout_s = self._timeout_s or min(max(usual_s, PAUSES * self._longest_s), group_s / 2)
        if stepless_s < usual_s / 4 or (self._loops.dormant and _phase(machine, stack) != JOINING):
            return
        slow_s = min(SLOW_ALLOWANCE * timeout_s, 0.8 * group_s)
        (called, peer_is_busy), phase = self._alarms.listen(), _phase(machine, stack)
        if phase == JOINING and not self._joining:
            # The time before went into imports, and was no wait.
            self._joining, self._moved_ns, self._since_ns = True, now_ns(), now_ns()
        stalled_s = _seconds_since(self._since_ns)
        unseen = all(record.auto and record is machine.window for record in stack)
        if phase != JOINING and unseen and not machine.is_profiling:
            # No hook sees what it does now, which may be to wait for a long evaluation.
            stalled_s, timeout_s = self._in_a_collective_s(), self._timeout_s or slow_s
        elif stalled_s < usual_s / 4:
            if stepless_s < slow_s:
                self._alarms.say_busy()
        elif slow and phase != JOINING:
            timeout_s = slow_s
            if stalled_s < slow_s and (machine.is_profiling or any(map(_may_take_long, stack))):
                self._alarms.say_busy()
        elif self._membership.crowded:
            timeout_s = slow_s  # A peer that saves has no way to say so.
        if peer_is_busy and not slow:
            self._since_ns = max(self._since_ns, now_ns() - int(usual_s / 4 * 1e9))
            self._was_slow, stalled_s = True, min(stalled_s, usual_s / 4)
        overdue = stalled_s >= timeout_s
        self._alarms.hung = overdue or (called and stalled_s >= usual_s / 4)
        if overdue or called:
            self._alarms.sound(machine, phase, self._moved_ns, overdue=overdue)

    def _follow(self, machine: LoopMachine, stack: list[Record]) -> None:
        recorder = machine.recorder
        moved_ns = max([recorder.moved_ns, recorder.busy_ns, *(r.start_ns for r in stack)])
        if self._alarms.hung and self._awaited is not None:
            awaited = self._awaited
            self._in_a_collective_s()
            moved_ns = moved_ns if awaited == self._awaited else now_ns()
        if moved_ns > self._moved_ns:
            if not self._was_slow and not self._alarms.hung:
                self._longest_s = max(self._longest_s, _seconds_since(self._since_ns))
            self._moved_ns = self._since_ns = moved_ns
            self._awaited = None
            if self._alarms.hung:
                self._alarms.all_clear()
        if machine.next_step != self._step:
            self._step, self._stepped_ns = machine.next_step, self._moved_ns
            self._alarms.forget_peers()

    def _in_a_collective_s(self) -> float:
        wait = collectives.longest_wait() if stores.process_group() else None
        self._awaited, seconds = wait or (None, 0.0)
        return min(seconds, _seconds_since(self._since_ns))

    def _is_slow(self, machine: LoopMachine, stack: list[Record]) -> bool:
        window = machine.window
        warming_up = window is None or window.loop.iterations < max(self._warm_up_steps, 1)
        return warming_up or machine.is_profiling or any(map(_may_take_long, stack))


def _may_take_long(record: Record) -> bool:
    if (row := PHASES.get(record.name)) is None:
        return record.name == schema.OPTIMIZER_INIT
    when = row.may_take_long
    return when == "always" or (when == "if marked by hand" and not record.auto)


def _seconds_since(time_ns: int) -> float:
    return (now_ns() - time_ns) / 1e9


def _phase(machine: LoopMachine, stack: list[Record]) -> str:
    frame = current_frames().get(machine.recorder.thread.ident or 0)
    if any(each.f_code.co_name == JOINING for each in stack_of(frame)):
        return JOINING
    return next((record.name for record in reversed(stack) if not record.suppressed), OUTSIDE)
