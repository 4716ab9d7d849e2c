"""Describes where a stuck rank stands: its threads, its children, its GPU and its collectives."""

from otel_train.base import schema
from otel_train.base.guard import contained
from otel_train.diagnose.failures.alarms import Alarm, Calls
from otel_train.record.calls import CallCounts
from otel_train.record.device import device_phase
from otel_train.record.machine import LoopMachine
from otel_train.record.records import now_ns
from otel_train.runtime.ranks import store as stores
from otel_train.sensors import children, collectives, processes, workers
from otel_train.sensors.frames import current_frames
from otel_train.sensors.motion import Motion
from otel_train.sensors.places import frames_of, is_users_file, place_of


class Standstill:
    """Only the watchdog's thread uses it."""

    def __init__(self, calls: CallCounts) -> None:
        self._calls, self._motion = calls, Motion()

    def glance(self, machine: LoopMachine) -> None:
        """Look at a fetch that takes long, to learn whether it is still at work."""
        thread = machine.recorder.thread
        frames = frames_of(current_frames().get(thread.ident or 0))
        self._motion.add(frames, processes.cpu_s(thread), now_ns())

    def describe(self, rank: int, machine: LoopMachine, phase: str, since_ns: int) -> Alarm:
        thread, iteration = machine.recorder.thread, machine.iteration
        frame = current_frames().get(thread.ident or 0)
        own, in_autograd = place_of(frame), place_of(processes.autograd_frame(frame))
        own = in_autograd if in_autograd and is_users_file(in_autograd.file) else own
        frames, fetches = frames_of(frame), phase == schema.DATALOADING
        awaited, position, on_gpu = children.Awaited(), None, None
        with contained("looking at the child processes"):
            if any(function == workers.WAIT for _, _, function in frames):
                awaited = workers.stuck(since_ns)
            else:
                files = [file for file, _, _ in frames]
                awaited = children.awaited(files, thread.native_id, workers.known())
        with contained("reading the flight recorder"):
            position = collectives.position() if stores.process_group() else None
        with contained("asking the GPU"):
            on_gpu = device_phase(machine)
        busy = awaited.busy if awaited.children else fetches and self._motion.is_busy(since_ns)
        last_step = self._calls.last_step
        return Alarm(
            *(rank, since_ns / 1e9, now_ns() / 1e9),
            iteration.step if iteration else machine.next_step,
            phase,
            stores.collectives_started(),
            processes.own_stacks(thread),
            position,
            tuple(filter(None, (awaited.place, own))),
            awaited.stack,
            children=awaited.children,
            busy=busy,
            gpu_phase=on_gpu[0] if on_gpu else None,
            gpu_step=on_gpu[1] if on_gpu else None,
            calls=None if last_step is None else Calls(last_step, self._calls.changes()),
        )
