"""Reads the set-up and the batch of an inspected step."""

from collections.abc import Callable
from typing import Any

from otel_train.record.machine import LoopMachine
from otel_train.record.records import Iteration


class SetupProbe:
    def __init__(self, machine: LoopMachine) -> None:
        self._machine = machine
        self._autocast = False

    def note_call(self, module: Any, args: Any, kwargs: Any) -> None:
        """An outermost module is about to run its forward pass."""

    def finish(self, iteration: Iteration) -> Callable[[], dict[str, Any]]:
        """The step ends. The worker calls the result, once the iteration's values have come."""
        return dict
