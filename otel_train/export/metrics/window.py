"""Adds up one rank's iterations over one metrics window."""

from otel_train.base import schema
from otel_train.base.phases import PHASES, STEP_PHASES
from otel_train.diagnose.table.accounting import StepAccount
from otel_train.export.metrics import logged
from otel_train.export.metrics.summary import RankSummary, Stats
from otel_train.export.metrics.totals import Totals
from otel_train.record.records import Iteration

# The names in a summary's own statistics, beside those of the phases.
ITERATION = "iteration"
RANKS = "ranks"
TIMED = "timed"
"""A group: the tokens and samples of timed iterations, and the time of those that had any."""
COUNTED = "counted"
"""One rank's number of iterations that had samples."""


class MetricsWindow:
    def __init__(self) -> None:
        self.own, self.shared = Stats(), Stats()
        self.iterations = 0
        self.next_step = 0
        self.memory_peak: int | None = None
        self._counted = self._forwards = 0
        self._timed_s = {logged.TOKENS: 0.0, logged.SAMPLES: 0.0}
        self._seconds: dict[str, float] = {}
        """By phase, with the waits inside it."""
        self._unfolded: list[tuple[int, StepAccount]] = []

    def __bool__(self) -> bool:
        return bool(self.iterations or self.own or self.shared)

    def add_iteration(
        self, iteration: Iteration, account: StepAccount, batches: list[logged.Batch], timed: bool
    ) -> None:
        self.iterations += 1
        self.next_step = iteration.step + 1
        if timed:
            self._unfolded.append((iteration.start_ns, account))
        if batches:
            self.add_batches(batches, account.duration_s if timed else None)

    def add_batches(self, batches: list[logged.Batch], duration_s: float | None) -> None:
        """`duration_s` is the time that they took, if that is to count for the rates."""
        tokens: float | None = None
        samples: float | None = None
        for batch in batches:
            logged.add_training(self.shared, batch)
            if batch.numbers:
                logged.add_numbers(self.shared, batch)
            if batch.tokens is not None:
                tokens = (tokens or 0) + batch.tokens
            if batch.samples is not None:
                samples = (samples or 0) + batch.samples
        self._counted += samples is not None
        for name, count in ((logged.TOKENS, tokens), (logged.SAMPLES, samples)):
            if count is not None and duration_s is not None:
                self.shared.add(f"{TIMED}/{name}", count)
                self._timed_s[name] += duration_s

    def fold(self, totals: Totals | None) -> None:
        """Take in the timed iterations. Many at once cost less than each alone."""
        pairs, self._unfolded = self._unfolded, []
        if not pairs:
            return
        durations_s = [account.duration_s for _, account in pairs]
        self.own.put(ITERATION, sum(durations_s), len(pairs), min(durations_s), max(durations_s))
        self._forwards += sum([account.forwards for _, account in pairs])
        rows = [account.seconds for _, account in pairs]
        waits = [account.waits_s for _, account in pairs if account.waits_s]
        for phase in set().union(*rows).intersection(STEP_PHASES):
            own_s = sum([row.get(phase, 0) for row in rows])
            waited_s = sum([wait.get(phase, 0) for wait in waits])
            self._seconds[phase] = self._seconds.get(phase, 0) + own_s + waited_s
            if totals is not None:
                totals.seconds[phase] += own_s
        if totals is not None:
            totals.add_iterations(durations_s, _microsteps_s(pairs))

    def summary(self) -> RankSummary:
        """Call `fold` first."""
        if self.iterations:
            self.own.add(RANKS, 1)
        if self._counted:
            self.own.add(COUNTED, self._counted)
        for name, seconds in self._timed_s.items():
            if seconds:
                self.own.add(f"{TIMED}/{name}", seconds)
        for phase, seconds in sorted(self._seconds.items()):
            if PHASES[phase].metric:
                count = self._forwards if phase == schema.FORWARD else self.own.weight(ITERATION)
                self.own.put(phase, seconds, count, 0, 0)
        return RankSummary(own=self.own.pack(), shared=self.shared.pack(), iteration=self.next_step)


def _microsteps_s(pairs: list[tuple[int, StepAccount]]) -> list[float]:
    microsteps_s = []
    for start_ns, account in pairs:
        for end_ns in account.backward_ends_ns:
            microsteps_s.append((end_ns - start_ns) / 1e9)
            start_ns = end_ns
    return microsteps_s
