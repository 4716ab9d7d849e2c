"""Adds up one rank's iterations over one metrics window."""

import copy
import statistics
from typing import Any

from otel_train import schema
from otel_train.metrics import logged
from otel_train.metrics.summary import RankSummary, Stats
from otel_train.metrics.tally import INTERLUDES, Tally
from otel_train.metrics.totals import PHASES, Totals
from otel_train.record.records import Iteration

# The names in a summary's own statistics, beside those of the phases.
ITERATION = "iteration"
RANKS = "ranks"
TIMED = "timed"
"""A group: the tokens and samples of timed iterations, and the time of those that had any."""
COUNTED = "counted"
"""One rank's number of iterations that had samples."""

_MEDIAN_SAMPLES = 256


class MetricsWindow:
    def __init__(self, start_ns: int | None) -> None:
        self.own, self.shared = Stats(), Stats()
        self.iterations = 0
        self.first_step: int | None = None
        self.next_step = 0
        self.start_ns, self.end_ns = start_ns, 0
        self.memory_peak: int | None = None
        self._counted = 0
        self._timed_s = {logged.TOKENS: 0.0, logged.SAMPLES: 0.0}
        self._seconds = dict.fromkeys((*PHASES, *INTERLUDES), 0.0)
        self._gc_ns = 0
        self._unfolded: list[tuple[Iteration, Tally]] = []
        self._recent: list[dict[str, int]] = []

    def __bool__(self) -> bool:
        return bool(self.iterations or self.own or self.shared)

    def add_iteration(self, iteration: Iteration, batches: list[logged.Batch], timed: bool) -> None:
        tally = iteration.tally or Tally()
        self.iterations += 1
        self.next_step, self.end_ns = iteration.step + 1, iteration.end_ns
        if timed:
            self._unfolded.append((iteration, tally))
            if self.first_step is None:
                self.first_step = iteration.step
                self.start_ns = self.start_ns or iteration.start_ns
        else:
            self.start_ns = iteration.end_ns
        if batches:
            duration_ns = iteration.end_ns - iteration.start_ns - tally.interludes_ns
            self.add_batches(batches, duration_ns / 1e9 if timed else None)

    def add_batches(self, batches: list[logged.Batch], duration_s: float | None) -> None:
        """`duration_s` is the time that they took, if that is to count for the rates."""
        for batch in batches:
            logged.add_training(self.shared, batch)
            logged.add_numbers(self.shared, batch)
        for name in self._timed_s:
            counts = [count for batch in batches if (count := getattr(batch, name)) is not None]
            if counts and duration_s is not None:
                self.shared.add(f"{TIMED}/{name}", sum(counts))
                self._timed_s[name] += duration_s
            if counts and name is logged.SAMPLES:
                self._counted += 1

    def add_interlude(self, name: str, duration_s: float) -> None:
        if self.start_ns is not None:
            self._seconds[name] += duration_s
        if name is not schema.VALIDATION_LOOP:
            self.own.add(name, duration_s)

    def fold(self, totals: Totals | None) -> None:
        """Take in the timed iterations. Many at once cost less than each alone."""
        pairs, self._unfolded = self._unfolded, []
        if not pairs:
            return
        durations_s = [(i.end_ns - i.start_ns - tally.interludes_ns) / 1e9 for i, tally in pairs]
        self.own.put(ITERATION, sum(durations_s), len(pairs), min(durations_s), max(durations_s))
        for iteration, tally in pairs:
            tally.own[schema.OTHER] = max(
                0, iteration.end_ns - iteration.start_ns - iteration.nested_ns
            )
            self._gc_ns += tally.gc_ns
        owns = [tally.own for _, tally in pairs]
        self._recent = (self._recent + owns)[-_MEDIAN_SAMPLES:]
        waits = [tally.waits for _, tally in pairs if tally.waits]
        for phase in set().union(*owns):
            own_s = sum([own.get(phase, 0) for own in owns]) / 1e9
            waited_s = sum([wait.get(phase, 0) for wait in waits]) / 1e9
            count = sum([t.forwards for _, t in pairs]) if phase is schema.FORWARD else len(pairs)
            self.own.put(phase, own_s + waited_s, count, 0, 0)
            self._seconds[phase] += own_s
            if totals is not None:
                totals.seconds[phase] += own_s
        if totals is not None:
            totals.add_iterations(durations_s, _microsteps_s(pairs))

    def fork(self) -> "MetricsWindow":
        """A copy that can take more iterations without changing this one."""
        unfolded, self._unfolded = self._unfolded, []
        other = copy.deepcopy(self)
        self._unfolded, other._unfolded = unfolded, list(unfolded)
        return other

    def summary(self) -> RankSummary:
        """Call `fold` first."""
        if self.iterations:
            self.own.add(RANKS, 1)
        if self._counted:
            self.own.add(COUNTED, self._counted)
        for name, seconds in self._timed_s.items():
            if seconds:
                self.own.add(f"{TIMED}/{name}", seconds)
        own, shared = self.own.pack(), self.shared.pack()
        return RankSummary(
            own=own, shared=shared, iteration=self.next_step, window=self._rank_window()
        )

    def _rank_window(self) -> dict[str, Any] | None:
        if self.first_step is None or self.start_ns is None:
            return None
        tokens = self.shared.total(f"{TIMED}/{logged.TOKENS}")
        phases = [phase for phase in PHASES if self._seconds[phase]]
        return {
            "first_step": self.first_step,
            "last_step": self.next_step - 1,
            "iterations": self.own.weight(ITERATION),
            "wall_s": (self.end_ns - self.start_ns) / 1e9,
            "seconds": self._seconds,
            "median_s": dict.fromkeys(PHASES, 0.0)
            | {p: statistics.median([own.get(p, 0) for own in self._recent]) / 1e9 for p in phases},
            "gc_s": self._gc_ns / 1e9,
            "tokens": None if tokens is None else float(tokens),
        }


def _microsteps_s(pairs: list[tuple[Iteration, Tally]]) -> list[float]:
    microsteps_s = []
    for iteration, tally in pairs:
        start_ns = iteration.start_ns
        for end_ns in tally.edges:
            microsteps_s.append((end_ns - start_ns) / 1e9)
            start_ns = end_ns
    return microsteps_s
