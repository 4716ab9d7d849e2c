"""Hooks for what stops the interpreter: garbage collection."""

from typing import Any

from otel_train.record.machine import LoopMachine
from otel_train.record.records import now_ns

_SHORTEST_NS = 1_000_000


class Collections:
    """A callback for `gc`. Whichever thread starts a collection, it stops them all."""

    def __init__(self, machine: LoopMachine) -> None:
        self._machine = machine
        self._start_ns = 0

    def __call__(self, phase: str, info: dict[str, Any]) -> None:
        if phase == "start":
            self._start_ns = now_ns()
        elif self._start_ns and (end_ns := now_ns()) - self._start_ns >= _SHORTEST_NS:
            self._machine.collected_garbage(self._start_ns, end_ns)
