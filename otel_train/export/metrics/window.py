"""Buffers one rank's steps, and adds them up over one metrics window."""

from collections import Counter
from functools import cached_property
from typing import NamedTuple

from otel_train.base import schema
from otel_train.base.phases import PHASES, STEP_PHASES
from otel_train.diagnose.table.accounting import StepAccount
from otel_train.diagnose.table.notes import Notes
from otel_train.diagnose.table.rows import Row, RowBlock
from otel_train.export.metrics import logged
from otel_train.export.metrics.summary import RankSummary, Stats

# The names in a summary's statistics, beside those of the phases and of the logged values.
ITERATION = "iteration"
STEP = "step"
"""The time from the end of one step to the end of the next, without pauses."""
RANKS = "ranks"
SAMPLES = "samples"
COUNTED = "counted"
"""One rank's number of iterations that had samples."""
PER_STEP = "per_step"
"""A group: one replica's mean tokens and samples in a step."""
BATCHES = "batches"
GPU = "gpu"
HOST = "host"

RATES = {"tokens": schema.TOKENS, "samples": schema.SAMPLES}
"""The counts that have a throughput, with their columns."""


class StepKind(NamedTuple):
    """Says what a step counts for."""

    whole: bool
    """The step ran to its end and was timed, so it goes into the table of steps."""
    counted: bool
    """The step is part of the loop that the metrics follow."""
    timed: bool
    """The step's times count for the metrics, as it is past the warm-up and not profiled."""


class Steps:
    """Buffers consecutive steps of one kind. The journal, the window and the totals all take them
    from here, many at once."""

    def __init__(self, kind: StepKind) -> None:
        self.kind = kind
        self.rows: list[Row] = []
        self.accounts: list[StepAccount] = []
        self.notes = Notes()
        self.inspections: list[str] = []

    @cached_property
    def block(self) -> RowBlock:
        return RowBlock(self.rows)

    @cached_property
    def totals(self) -> dict[str, tuple[float, int]]:
        return self.block.totals()

    @cached_property
    def durations_s(self) -> list[float]:
        return [account.duration_s for account in self.accounts]

    def phases_s(self) -> dict[str, float]:
        """Return the seconds in each phase that has occurred."""
        return {phase: self.totals[phase][0] for phase in STEP_PHASES if phase in self.totals}

    def microsteps_s(self) -> list[float]:
        microsteps_s = []
        for account in self.accounts:
            start_ns = account.start_ns
            for end_ns in account.backward_ends_ns:
                microsteps_s.append((end_ns - start_ns) / 1e9)
                start_ns = end_ns
        return microsteps_s


class MetricsWindow:
    """Adds up one rank's steps and logged values, until they go into a summary."""

    def __init__(self) -> None:
        self.own, self.shared = Stats(), Stats()
        self.iterations = 0
        self.memory_peak: int | None = None
        self._counted = self._forwards = 0
        self._counts = Stats()
        self._seconds: Counter[str] = Counter()
        """The seconds in each phase, with the waits inside it."""

    def __bool__(self) -> bool:
        return bool(self.iterations or self.own or self.shared)

    def add_batches(self, batches: list[logged.Batch]) -> None:
        for batch in batches:
            logged.add_training(self.shared, batch)
            logged.add_numbers(self.shared, batch)

    def add_samples(self, samples: float, iterations: int = 1) -> None:
        self.shared.add(SAMPLES, samples)
        self._counted += iterations

    def add_steps(self, steps: Steps) -> None:
        count, totals = len(steps.rows), steps.totals
        self.iterations += count
        if schema.SAMPLES in totals:
            self.add_samples(*totals[schema.SAMPLES])
        if not steps.kind.timed:
            return
        durations_s, phases_s = steps.durations_s, steps.phases_s()
        self.own.put(ITERATION, sum(durations_s), count, min(durations_s), max(durations_s))
        self._seconds.update(phases_s)
        for account in steps.accounts:
            self._forwards += account.forwards
            if account.waits_s:
                self._seconds.update(account.waits_s)
        if steps.kind.whole:
            self.own.put(STEP, sum(phases_s.values()), count, 0, 0)
            for name, column in RATES.items():
                if column in totals:
                    self._counts.put(name, *totals[column], 0, 0)

    def summary(self) -> RankSummary:
        """Return the window's summary. Nothing may be added to the window afterwards."""
        if self.iterations:
            self.own.add(RANKS, 1)
        if self._counted:
            self.own.add(COUNTED, self._counted)
        for name, (total, steps, _, _) in self._counts.items():
            self.shared.add(f"{PER_STEP}/{name}", total / steps)
        for phase, seconds in sorted(self._seconds.items()):
            if PHASES[phase].metric:
                count = self._forwards if phase == schema.FORWARD else self.own.weight(ITERATION)
                mean_s = seconds / (count or 1)
                self.own.put(phase, seconds, count, mean_s, mean_s)
        return RankSummary(own=self.own.pack(), shared=self.shared.pack())
