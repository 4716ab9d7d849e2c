"""Hooks for what stops the interpreter: garbage collection."""

from typing import Any

from otel_train.hooks.patching import current_machine, safely, uncompiled
from otel_train.record.machine import LoopMachine
from otel_train.record.records import now_ns
from otel_train.sensors.cuda import Mark

_SHORTEST_NS = 1_000_000
_OLDEST_GENERATION = 2


class Collections:
    """A callback for `gc`. Whichever thread starts a collection, it stops them all."""

    def __init__(self, machine: LoopMachine) -> None:
        self._machine = machine
        self._start_ns = 0
        self._start_mark: Mark | None = None

    @uncompiled
    def __call__(self, phase: str, info: dict[str, Any]) -> None:
        if phase == "start":
            # The young generations are collected thousands of times a second, and quickly.
            full = info["generation"] == _OLDEST_GENERATION and current_machine() is self._machine
            self._start_mark = safely(self._machine.begin_full_collection) if full else None
            self._start_ns = now_ns()
        elif self._start_ns and (end_ns := now_ns()) - self._start_ns >= _SHORTEST_NS:
            safely(self._machine.collected_garbage, self._start_ns, end_ns, self._start_mark)
