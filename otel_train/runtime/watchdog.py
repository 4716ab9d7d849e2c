"""Says where a rank is stuck, well before the process group's timeout does. It never kills."""

import sys
import threading
import traceback
from collections import deque
from typing import TYPE_CHECKING, Any

from otel_train import schema
from otel_train.cluster import identity
from otel_train.cluster import store as stores
from otel_train.cluster.membership import Membership
from otel_train.cluster.resource import Resource
from otel_train.diagnose.hangs import JOINING
from otel_train.otlp.destinations import Destinations
from otel_train.otlp.encoder import Encoder
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record, now_ns
from otel_train.runtime.background import Background, Deadline
from otel_train.runtime.flusher import EXIT_S
from otel_train.runtime.guard import logger

if TYPE_CHECKING:
    from otel_train.runtime.session import Session

PERIOD_S = 1.0
LEAST_S = 60.0
PAUSES = 10
"""By default a hang is this many times the longest pause so far, and at least LEAST_S."""
SLOW_ALLOWANCE = 10

_SLOW = {schema.CHECKPOINT_SAVE, schema.CHECKPOINT_LOAD, schema.COMPILE, schema.OPTIMIZER_INIT}
_MAX_FRAMES = 40


class Watchdog:
    def __init__(self, session: "Session") -> None:
        self.hung = False
        self._session = session
        self._timeout_s = session.settings.hang_timeout
        self._peers = PeerActivity(session.membership)
        self._moved_ns = self._since_ns = 0
        self._longest_s = 0.0
        self._was_slow = True
        self._period_s = min(PERIOD_S, (self._timeout_s or LEAST_S) / 8)
        self._thread = Background("watchdog", self._check, self._period_s)

    def close(self) -> None:
        self._thread.stop(stores.PATIENCE_S)
        self._peers.reset()

    def _check(self) -> None:
        machine = self._session.looping or next(iter(self._session.machines), None)
        if machine is None:
            return
        stack = machine.recorder.stack[:]
        moved_ns = max([machine.recorder.moved_ns, *(record.start_ns for record in stack)])
        if moved_ns != self._moved_ns:
            if not self._was_slow and not self.hung:
                self._longest_s = max(self._longest_s, (now_ns() - self._since_ns) / 1e9)
            self._moved_ns = self._since_ns = moved_ns
            self.hung = False
            self._peers.reset()
        self._was_slow = slow = self._is_slow(machine, stack)
        stalled_s = (now_ns() - self._since_ns) / 1e9
        if self.hung or stalled_s < self._period_s:
            return
        timeout_s, group_s = self._timeouts_s()
        if stalled_s < timeout_s / 4:
            return
        joining = _joining(machine)
        if not joining and all(record.auto and record is machine.window for record in stack):
            return
        if slow and not joining:
            if stalled_s < min(SLOW_ALLOWANCE * timeout_s, 0.8 * group_s):
                if any(record.name in _SLOW for record in stack):
                    self._peers.offer()
                return
        elif self._peers.offered():
            self._since_ns, self._was_slow = now_ns() - int(timeout_s / 4 * 1e9), True
            return
        elif stalled_s < timeout_s:
            return
        self.hung = True
        self._raise_alarm(machine, stack, joining)

    def _timeouts_s(self) -> tuple[float, float]:
        """Ours, and the process group's."""
        group_s = _group_timeout_s()
        adaptive_s = min(max(LEAST_S, PAUSES * self._longest_s), group_s / 2)
        return self._timeout_s or adaptive_s, group_s

    def _is_slow(self, machine: LoopMachine, stack: list[Record]) -> bool:
        window, skipped = machine.window, self._session.settings.skip_first_steps
        warming_up = window is None or window.loop.iterations < max(skipped, 1)
        return warming_up or any(record.name in _SLOW for record in stack)

    def _raise_alarm(self, machine: LoopMachine, stack: list[Record], joining: bool) -> None:
        real = [record for record in stack if not record.void]
        iteration = machine.iteration
        hang = machine.recorder.adopt(Record(), None)
        hang.name, hang.start_ns, hang.end_ns = schema.HANG, self._moved_ns, now_ns()
        # Not under the stuck span, which may never end, and so never arrive.
        hang.attributes = attributes = {
            schema.STEP: iteration.step if iteration else machine.next_step,
            schema.HANG_PHASE: JOINING if joining or not real else real[-1].name,
            schema.HANG_COLLECTIVES: _collectives(),
            schema.HANG_STACK: _stacks(machine.recorder.thread),
        }
        count = attributes[schema.HANG_COLLECTIVES]
        logger.warning(
            "otel_train: rank %s has made no progress for %.0f s, in %s at step %s%s.\n%s",
            self._session.membership.rank,
            (hang.end_ns - hang.start_ns) / 1e9,
            attributes[schema.HANG_PHASE],
            attributes[schema.STEP],
            "" if count is None else f", after {count} collectives",
            attributes[schema.HANG_STACK],
        )
        self._write(hang)

    def _write(self, hang: Record) -> None:
        session, settings = self._session, self._session.settings
        if session.membership.proposed is not None or stores.find() is not None:
            session.worker.urgent.append(hang)
            session.membership.begin()
            Deadline(stores.PATIENCE_S).wait_for(lambda: session.membership.identity)
            session.worker.flush()
            session.metrics.send()
            return
        # The ranks may yet meet and agree on ids, so this span gets a journal of its own.
        alone = identity.from_scheduler(identity.propose(settings), settings, -1)
        resource, destinations = Resource(settings, first_in_process=True), Destinations(settings)
        resource.identify(alone)
        destinations.open(alone)
        encoder = Encoder(alone, settings, resource.wall_offset_ns, deque())
        encoder.add(hang)
        destinations.put(encoder, None, resource.current(), 0)
        destinations.close(Deadline(EXIT_S))


class PeerActivity:
    """A counter in the store that a rank raises while it saves or compiles.

    The others stand still for as long, and cannot tell why from where they are.
    """

    def __init__(self, membership: Membership) -> None:
        self._membership: Membership | None = membership
        self._store: Any = None
        self._seen: int | None = None

    def offer(self) -> None:
        self._add(1)

    def offered(self) -> bool:
        """Whether another rank has raised the counter since the last look in this stall."""
        seen, self._seen = self._seen, self._add(0)
        return seen is not None and self._seen is not None and self._seen != seen

    def reset(self) -> None:
        self._seen = self._store = None

    def _add(self, amount: int) -> int | None:
        member = self._membership
        if not (member and member.address and member.identity and member.identity.world_size > 1):
            return None
        try:
            self._store = self._store or member.address.connect()
            return int(self._store.add(f"{member.identity.launch_id}/activity", amount))
        except RuntimeError:
            self._store = self._membership = None
            return None


def _joining(machine: LoopMachine) -> bool:
    frame = sys._current_frames().get(machine.recorder.thread.ident or 0)
    return frame is not None and any(
        each.f_code.co_name == JOINING for each, _ in traceback.walk_stack(frame)
    )


def _stacks(first: threading.Thread) -> str:
    frames = sys._current_frames()
    others = [t for t in threading.enumerate() if not t.name.startswith("otel_train-")]
    return "\n".join(
        f"Thread {thread.name}:\n{''.join(traceback.format_stack(frame, _MAX_FRAMES))}"
        for thread in sorted(others, key=lambda thread: thread is not first)
        if (frame := frames.get(thread.ident or 0)) is not None
    )


def _backend() -> Any:
    dist = stores.process_group()
    if dist is None or (group := dist.group.WORLD) is None:
        return None
    devices = sorted(group._device_types, key=lambda device: device.type == "cpu")
    return group._get_backend(devices[0]) if devices else None


def _group_timeout_s() -> float:
    try:
        return float(_backend().options._timeout.total_seconds())
    except (AttributeError, RuntimeError):
        return float("inf")


def _collectives() -> int | None:
    try:
        return int(_backend()._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None
