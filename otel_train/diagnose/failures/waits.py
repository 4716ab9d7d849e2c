"""Follows who waits for whom, through all process groups, to those that wait for nobody."""

from collections import defaultdict
from dataclasses import dataclass, field

from otel_train.base.phases import WAIT_PHASES
from otel_train.diagnose.failures.alarms import Alarm
from otel_train.sensors.collectives import Operation


@dataclass(slots=True)
class Roots:
    """Where the chains of waiting ranks end. A side is the ranks that are in one operation."""

    absent: list[Alarm] = field(default_factory=list)
    """Ranks that are waited for, and are in no collective."""
    silent: list[int] = field(default_factory=list)
    """Ranks that are waited for, and raised no alarm."""
    circles: list[list[list[Alarm]]] = field(default_factory=list)
    """Sides that wait for each other, without the ranks that are not waited for."""
    complete: list[list[Alarm]] = field(default_factory=list)
    """Sides that all ranks have come to, and that still do not end."""
    overtaken: list[Alarm] = field(default_factory=list)
    """Ranks that are still in a collective which all their peers have finished."""
    unstarted: list[Alarm] = field(default_factory=list)
    """Ranks that have queued a collective which their peers' GPUs have come to, but not theirs."""


def find_roots(alarms: list[Alarm], *, skip_silent: bool = False) -> Roots:
    import networkx

    by_rank, sides = {alarm.rank: alarm for alarm in alarms}, defaultdict(list)
    side_of: dict[int, int] = {}
    numbers: dict[Operation, int] = {}
    for alarm in alarms:
        if alarm.waits_in is not None:
            # Sides have negative numbers, to tell them from ranks in the graph.
            side_of[alarm.rank] = numbers.setdefault(_shared(alarm.waits_in), -1 - len(numbers))
            sides[side_of[alarm.rank]].append(alarm)
    graph, awaited = networkx.DiGraph(), defaultdict(set)
    graph.add_nodes_from(sides)
    for operation, side in numbers.items():
        for rank in (
            filter(by_rank.__contains__, operation.ranks) if skip_silent else operation.ranks
        ):
            if side_of.get(rank) != side and not _did_its_part(by_rank.get(rank), operation):
                graph.add_edge(side, side_of.get(rank, rank))
                awaited[side].add(rank)

    roots = Roots()
    for first, *others in sorted(map(sorted, networkx.attracting_components(graph))):
        if others:
            circle = (first, *others)
            wanted = set().union(*(awaited[side] for side in circle))
            roots.circles.append([[a for a in sides[side] if a.rank in wanted] for side in circle])
        elif first < 0:
            _add_complete(roots, sides[first])
        elif first in by_rank:
            roots.absent.append(by_rank[first])
        else:
            roots.silent.append(first)
    return roots


def gpu_works(alarm: Alarm) -> bool:
    """Say whether the rank's GPU has stood all this time in work of its own."""
    started = alarm.position is not None and alarm.position.started
    return not started and alarm.gpu_phase not in (None, *WAIT_PHASES)


def _add_complete(roots: Roots, side: list[Alarm]) -> None:
    """Take a side that waits for no rank, and look for a GPU that holds it up."""
    operation = side[0].waits_in
    # An innocent rank's send or receive looks overtaken, as its peer's counts once it is queued.
    if operation is not None and operation.number and len(operation.ranks) > 1:
        if len(side) == 1:
            roots.overtaken += side
            return
        if any(each.position and each.position.started for each in side):
            behind = [each for each in side if each.position and not each.position.started]
        elif any((each.gpu_phase or each.phase) in WAIT_PHASES for each in side):
            behind = list(filter(gpu_works, side))
        else:
            behind = []
        if behind:
            roots.unstarted += behind
            return
    roots.complete.append(side)


def _shared(operation: Operation) -> Operation:
    """Return the operation in a form in which a send equals its receive."""
    return operation if operation.number else operation._replace(name="")


def _did_its_part(alarm: Alarm | None, operation: Operation) -> bool:
    """Say whether the rank has completed the operation. To have queued it is not enough."""
    if alarm is None or alarm.position is None:
        return False
    if operation.number:
        return alarm.position.done.get(operation.group, 0) >= operation.number
    return operation in map(_shared, alarm.position.transfers)
