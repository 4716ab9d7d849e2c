"""The way in to the hooks, whose modules import torch and some of its private names."""

from typing import TYPE_CHECKING

from otel_train.hooks import missing
from otel_train.record.machine import LoopMachine

if TYPE_CHECKING:
    from otel_train.hooks.install import Lease


def lease(machine: LoopMachine, *, opens_loop: bool = False) -> "Lease | None":
    """Put the hooks in place for this thread. Return None if this torch cannot be hooked."""
    try:
        from otel_train.hooks.install import Lease
    except ImportError as error:
        missing.note_failed_import(error)
        return None
    return Lease(machine, opens_loop=opens_loop)
