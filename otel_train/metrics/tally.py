"""Splits an iteration's time into phases, so that none is counted inside another."""

from otel_train import schema
from otel_train.record.records import Iteration, Record

INTERLUDES = frozenset({schema.VALIDATION_LOOP, schema.CHECKPOINT_SAVE, schema.CHECKPOINT_LOAD})
TIMED = frozenset({*schema.WORK_PHASES, *schema.WAIT_PHASES, *INTERLUDES}) - {schema.OTHER}


class Tally:
    """The nanoseconds of one iteration."""

    __slots__ = ("edges", "forwards", "gc_ns", "interludes_ns", "own", "waits")

    def __init__(self) -> None:
        self.own: dict[str, int] = {}
        """By phase, less the phases inside it."""
        self.waits: dict[str, int] = {}
        """By the phase that they were in."""
        self.edges: list[int] = []
        """When each micro-batch's backward ended."""
        self.forwards = self.gc_ns = self.interludes_ns = 0


def count(record: Record) -> None:
    """Add an ended phase, interlude or collection to its iteration, if it is in one."""
    name, duration_ns = record.name, record.end_ns - record.start_ns
    holder, iteration = None, record.parent
    while iteration is not None and (type(iteration) is not Iteration or iteration.void):
        if holder is None and iteration.name in TIMED and not iteration.void:
            holder = iteration
        if iteration.name in INTERLUDES and not iteration.void:
            return
        iteration = iteration.parent
    if iteration is None:
        return
    tally = iteration.tally
    if tally is None:
        tally = iteration.tally = Tally()
    if name is schema.GC:
        tally.gc_ns += duration_ns
        return
    (holder or iteration).nested_ns += duration_ns
    if name in INTERLUDES:
        tally.interludes_ns += duration_ns
        return
    tally.own[name] = tally.own.get(name, 0) + duration_ns - record.nested_ns
    if name is schema.FORWARD:
        tally.forwards += 1
    elif name is schema.BACKWARD:
        tally.edges.append(record.end_ns)
    elif holder is not None and name in schema.WAIT_PHASES:
        tally.waits[holder.name] = tally.waits.get(holder.name, 0) + duration_ns
