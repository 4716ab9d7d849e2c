"""These hooks report garbage collections, which stop the interpreter."""

import gc
from functools import partial

from otel_train.hooks.patching import current_machine, safely, uncompiled
from otel_train.record.machine import LoopMachine
from otel_train.sensors.cuda import Mark


class Collections:
    """A collection counts whichever thread starts it, as it stops them all."""

    def __init__(self, machine: LoopMachine) -> None:
        self._callbacks = machine.watch_garbage(partial(_mark, machine))
        gc.callbacks.extend(self._callbacks)

    def close(self) -> None:
        for callback in reversed(self._callbacks):
            gc.callbacks.remove(callback)


@uncompiled
def _mark(machine: LoopMachine) -> Mark | None:
    return safely(machine.begin_full_collection) if current_machine() is machine else None
