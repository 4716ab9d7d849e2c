"""Gives each step what the sampler and the hooks saw beside its times."""

import math
from collections import deque

from otel_train.base import schema
from otel_train.base.phases import PAUSES
from otel_train.diagnose.table import rows
from otel_train.diagnose.table.accounting import StepAccount
from otel_train.diagnose.table.notes import (
    NEW_OPTIMIZER,
    SEVERAL_LOSSES,
    SYNCS,
    TURNS_ARE_STEPS,
    WORKERS,
    Recompile,
    StepNotes,
)
from otel_train.diagnose.table.timings import NONFINITE
from otel_train.record.records import Iteration
from otel_train.record.samples import Sample
from otel_train.record.values import arrived
from otel_train.sensors import workers
from otel_train.sensors.paths import CallPath
from otel_train.sensors.places import Place

MAX_SAMPLES = 20_000
STAGE_STEPS = 10
SCALED_STEPS = 20
"""`GradScaler` halves its scale at each step that it skips, so it soon mends an overflow."""


class Observations:
    def __init__(self) -> None:
        self.samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        """The sampler's thread appends them."""
        self._of_workers: list[tuple[Place, CallPath, float]] = []
        self._nonfinite_steps = 0
        self._first, self._logs_loss = True, False
        self.made_optimizer = False
        """An optimizer has been made since the last step."""
        self._steps = 0

    def receive_worker_samples(self) -> None:
        self._of_workers = [*self._of_workers, *workers.received()][-MAX_SAMPLES:]

    def notes(self, iteration: Iteration, account: StepAccount) -> StepNotes:
        """Return the notes of a step that has a row. They cover the time since the last step."""
        notes, samples = StepNotes(spans=account.spans_s), self.samples
        for each in self._of_workers:
            notes.add_sample(WORKERS, *each)
        self._of_workers, until_ns = [], iteration.host_end_ns or iteration.end_ns
        while samples and samples[0].time_ns <= until_ns:
            sample = samples.popleft()
            phase = sample.phase()
            if phase not in PAUSES:
                if (sync := sample.as_sync()) is not None:
                    phase, sample = SYNCS, sync
                elif sample.gpu_was_busy():
                    continue
            phase = rows.STARTUP if self._first and phase == schema.BETWEEN else phase
            sample = sample.with_copy()
            notes.add_sample(phase, sample.place, sample.path, sample.seconds)
        notes.recompiles = [Recompile(*each) for each in iteration.recompiles]
        notes.loss, self._first = self._loss(iteration, account), False
        self._logs_loss |= schema.LOSS in (iteration.attributes or ())
        if iteration.takes_turns:
            notes.loss = (iteration.attributes or {}).get(schema.LOSS) and notes.loss
            notes.remarks = () if self._logs_loss else (SEVERAL_LOSSES,)
            if iteration.found and not iteration.fetched:
                notes.remarks += (TURNS_ARE_STEPS,)
        # A loop that makes one in every step is no sequence of models.
        if self.made_optimizer and self._steps >= STAGE_STEPS:
            notes.remarks += (NEW_OPTIMIZER,)
        self._steps, self.made_optimizer = 1 if self.made_optimizer else self._steps + 1, False
        return notes

    def _loss(self, iteration: Iteration, account: StepAccount) -> float | None:
        """Put into the row whether the loss is finite, and return one that can be shown."""
        roots = [value for value in map(arrived, iteration.roots) if isinstance(value, float)]
        logged = (iteration.attributes or {}).get(schema.LOSS)
        logged = logged if isinstance(logged, float | int) else None
        if not roots and logged is None:
            return None
        finite = math.isfinite(sum(roots) + (logged or 0))
        self._nonfinite_steps = 0 if finite else self._nonfinite_steps + 1
        excused = iteration.scaled and self._nonfinite_steps < SCALED_STEPS
        account.seconds[NONFINITE] = 0 if excused else self._nonfinite_steps
        if logged is not None or iteration.scaled:
            return logged
        return float(sum(roots))
