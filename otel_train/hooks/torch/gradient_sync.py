"""Splits DDP's wait for the other ranks off this rank's own backward pass.

The engine runs a pass's callbacks in order once its graph is done. Ours is queued from the pass's
first tensor, so before the one in which DDP waits. DDP queues that one on the pass that gives it
its last gradient. With reentrant checkpoints and frozen first layers, that is an inner pass.
"""

from typing import Any

import torch

from otel_train.base import schema
from otel_train.base.guard import contained
from otel_train.hooks.patching import current_machine
from otel_train.hooks.torch.modules import modules
from otel_train.record.machine import LoopMachine
from otel_train.record.records import Record

_syncing: set[LoopMachine] = set()
"""The machines that are in a backward pass through DDP."""


class GradientSync:
    def __init__(self, machine: LoopMachine, roots: Any) -> None:
        self._machine = machine
        self._record: Record | None = None
        roots = roots if isinstance(roots, list | tuple) else [roots]
        losses = [root for root in roots if isinstance(root, torch.Tensor) and root.requires_grad]
        self._handles = [loss.register_hook(self._queue) for loss in losses[:1]]

    def end_outer_pass(self) -> Record | None:
        """Return the wait's record, which is still open, if it has begun."""
        _syncing.discard(self._machine)
        return self._unhook()

    def end_inner_pass(self) -> None:
        if (record := self._unhook()) is not None:
            self._machine.backwards.end_inner_wait(record)

    def _unhook(self) -> Record | None:
        for handle in self._handles:
            handle.remove()
        return self._record

    def _queue(self, gradient: torch.Tensor) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._begin)

    def _begin(self) -> None:
        # On a GPU this is one of the engine's threads, while the training thread waits for it.
        with contained("a torch hook"):
            self._record = self._machine.begin(schema.GRADIENT_SYNC)


def in_outer_pass(machine: LoopMachine, roots: Any) -> GradientSync:
    modules.will_sync = False
    sync = GradientSync(machine, roots)
    _syncing.add(machine)
    return sync


def in_inner_pass(roots: Any) -> GradientSync | None:
    machine = current_machine() if _syncing else None
    return GradientSync(machine, roots) if machine is not None and machine in _syncing else None
