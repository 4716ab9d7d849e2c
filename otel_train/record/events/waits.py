"""The hooks report a rank's waits for other ranks."""

from dataclasses import dataclass

from otel_train.base import schema
from otel_train.base.phases import WAIT_PHASES, WORK_PHASES
from otel_train.record import checkpoints
from otel_train.record.loops import OpenLoops
from otel_train.record.recorder import Recorder
from otel_train.record.records import Record

MAX_WAITS = 1000
"""A phase times this many waits at most, as each costs two CUDA events."""

_CONTAIN_THEIR_WAITS = frozenset({*checkpoints.NAMES, *WAIT_PHASES, schema.COMPILE})


@dataclass(slots=True, eq=False, repr=False)
class WaitEvents:
    _recorder: Recorder
    _loops: OpenLoops

    def begin(self, operation: str) -> Record | None:
        """This rank starts to wait for others."""
        recorder, stack = self._recorder, self._recorder.stack
        for record in stack:
            if record.name in _CONTAIN_THEIR_WAITS:
                return None
        if self._loops.iteration is not None:
            stack[-1].waits += 1
            if stack[-1].waits > MAX_WAITS:
                self.hide()
                return None
        if recorder.inside is None:
            self._loops.leave_finished_validation()
        self._loops.ensure_loop()
        return recorder.open(Record(), schema.COLLECTIVE, {schema.COLLECTIVE_OP: operation}, True)

    def hide(self, *also: str) -> None:
        """The open phase waits for other ranks where no hook sees it."""
        if self._loops.iteration is not None:
            names = (record.name for record in reversed(self._recorder.stack))
            phase = next((name for name in names if name in WORK_PHASES), schema.OTHER)
            # Code that communicates in its forward pass does so in its backward pass too.
            mirrored = [schema.BACKWARD] if phase == schema.FORWARD else []
            self._loops.iteration.hide_waits([phase, *mirrored, *also])
