"""Says in which phase the GPU stands, which during a hang can be steps behind its host."""

from otel_train.base import schema
from otel_train.base.phases import WAIT_PHASES
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Iteration, Record


def device_phase(machine: LoopMachine) -> tuple[str, int] | None:
    """Return the phase and the step. The watchdog calls this while the training thread stands.

    Return None if the GPU has reached all marks, or may be in a wait that has no span.
    """
    recorder, timeline = machine.recorder, machine.recorder.clock.timeline
    if timeline is None or not (ahead := timeline.unreached()):
        return None
    records = *recorder.queue.records.copy(), *recorder.held, *machine.paused, *recorder.stack
    around = [
        each
        for each in records
        if each.start_mark is not None and each.start_mark not in ahead and not each.suppressed
        if each.end_mark in ahead or not each.end_ns
    ]
    inside = max(around, key=lambda each: each.start_ns, default=None)
    iteration: Record | None = inside
    while iteration is not None and not isinstance(iteration, Iteration):
        iteration = iteration.parent
    if inside is None or iteration is None:
        return None
    hidden = timeline.streams.waits_unseen or schema.HIDDEN_WAITS in (iteration.attributes or ())
    return None if hidden and inside.name not in WAIT_PHASES else (inside.name, iteration.step)
