"""Diagnose a job while it runs, from the windows that rank 0 merges."""

from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from otel_train import schema
from otel_train.diagnose import episodes, findings, goodput, robust
from otel_train.diagnose.diagnosis import typical_step_s, worst_first
from otel_train.diagnose.findings import Finding
from otel_train.diagnose.groups import peer_groups
from otel_train.diagnose.shapes import RankWindow
from otel_train.diagnose.stragglers import Straggler, describe, find_suspects
from otel_train.diagnose.timings import (
    BETWEEN,
    ITERATION_PHASES,
    Floats,
    Ints,
    Ranks,
    Timings,
)

HISTORY = 10
"""Windows remembered. A verdict describes these, not the whole run."""

_PHASES = len(ITERATION_PHASES)
_MEDIANS, _MEANS = 0, _PHASES
_GC, _TOKENS, _TEMPERATURE, _FIELDS = range(2 * _PHASES, 2 * _PHASES + 4)
_ZEROS = dict.fromkeys(ITERATION_PHASES, 0.0)
_in_order = itemgetter(*ITERATION_PHASES)


@dataclass(frozen=True, kw_only=True, slots=True)
class LiveVerdict:
    gradient_sync_s: float | None = None
    """Mean per iteration, over the ranks that reported."""
    slowest_rank: int | None = None
    """The named straggler; None while there is none."""
    straggler_cost_s: float | None = None
    """What that rank adds to each step."""
    goodput: float | None = None
    """Since the end of warm-up."""
    announcement: str | None = None
    """A line for the log, when the verdict has changed."""


class LiveDiagnosis:
    """Feed it each merged window. Its memory depends on the number of ranks only."""

    def __init__(self, world_size: int) -> None:
        self._values = np.full((_FIELDS, world_size, HISTORY), np.nan)
        self._throttled: dict[str, np.ndarray] = {}
        self._windows: list[tuple[int, int, int]] = []
        """First step, last step and iterations of each remembered window."""
        self._hosts = [""] * world_size
        self._stages = np.zeros(world_size, dtype=np.int64)
        self._layout_known = False
        self._useful_s = 0.0
        self._wall_s = 0.0
        self._straggler: Straggler | None = None
        self._announced_findings: set[str] = set()
        self._previous_findings: set[str] = set()

    def update(self, windows: list[RankWindow]) -> LiveVerdict:
        """Take the ranks that reported one window, and return the verdict so far."""
        windows = [window for window in windows if 0 <= window.rank < len(self._hosts)]
        if not windows:
            return self._verdict(None, None)
        self._remember(windows)
        medians, means = self._timings(_MEDIANS), self._timings(_MEANS)
        latest = means.select(slice(-1, None))
        self._add_goodput(latest, windows)
        announcement = self._judge(medians, means)
        sync_s = robust.mean(latest.seconds[schema.GRADIENT_SYNC])
        return self._verdict(sync_s if sync_s > 0 else None, announcement)

    def _verdict(self, gradient_sync_s: float | None, announcement: str | None) -> LiveVerdict:
        straggler = self._straggler
        return LiveVerdict(
            gradient_sync_s=gradient_sync_s,
            slowest_rank=straggler.rank if straggler else None,
            straggler_cost_s=straggler.excess_seconds_per_step if straggler else None,
            goodput=self._useful_s / self._wall_s if self._wall_s else None,
            announcement=announcement,
        )

    def _remember(self, windows: list[RankWindow]) -> None:
        longest = max(windows, key=lambda window: window.iterations)
        self._windows.append((longest.first_step, longest.last_step, longest.iterations))
        del self._windows[:-HISTORY]
        for table in self._throttled.values():
            table[:, :-1] = table[:, 1:]
            table[:, -1] = False
        for window in windows:
            self._hosts[window.rank] = window.host
            for reason in window.gpu_throttled:
                if reason not in self._throttled:
                    self._throttled[reason] = np.zeros(self._values.shape[1:], dtype=bool)
                self._throttled[reason][window.rank, -1] = True
        rows = [window.rank for window in windows]
        self._stages[rows] = [window.pipeline_stage for window in windows]
        self._layout_known = longest.layout_known
        self._values[:, :, :-1] = self._values[:, :, 1:]
        self._values[:, :, -1] = np.nan
        self._values[:, rows, -1] = _per_iteration(windows)

    def _timings(self, offset: int) -> Timings:
        firsts, lasts, iterations = np.array(self._windows).T
        values = self._values[:, :, -len(firsts) :]
        seconds = dict(zip(ITERATION_PHASES, values[offset : offset + _PHASES], strict=True))
        nothing = values[_GC] * 0.0
        return Timings(
            ranks=Ranks(
                numbers=np.arange(len(self._hosts)),
                hosts=self._hosts,
                stages=self._stages,
                layout_known=self._layout_known,
            ),
            first_steps=firsts,
            last_steps=lasts,
            seconds=seconds | {BETWEEN: nothing},
            gc_s=values[_GC],
            compile_s=nothing,
            tokens=values[_TOKENS],
            temperature_c=values[_TEMPERATURE],
            throttled={name: table[:, -len(firsts) :] for name, table in self._throttled.items()},
            # A window's mean may owe everything to one stall, so it counts as a single step.
            steps_per_column=float(np.median(iterations)) if offset == _MEDIANS else 1.0,
        )

    def _add_goodput(self, latest: Timings, windows: list[RankWindow]) -> None:
        iterations = self._windows[-1][2]
        # The others sit out one rank's checkpoint inside their next iteration.
        witness = max(
            (window for window in windows if window.iterations == iterations),
            key=lambda window: (
                window.seconds.get(schema.CHECKPOINT_SAVE, 0.0)
                + window.seconds.get(schema.VALIDATION_LOOP, 0.0)
            ),
        )
        step_s = latest.total(ITERATION_PHASES)[witness.rank, 0]
        useful_s = (step_s - sum(loss[0] for loss in goodput.step_losses(latest))) * iterations
        self._useful_s += min(max(float(useful_s), 0.0), witness.wall_s)
        self._wall_s += witness.wall_s

    def _judge(self, medians: Timings, means: Timings) -> str | None:
        step_s = typical_step_s(medians)
        if sum(iterations for _, _, iterations in self._windows) < episodes.MIN_STEPS:
            return None
        if not step_s > 0:
            return None
        groups, slow_groups = peer_groups(medians, step_s)
        straggler = self._still_slow(medians, groups, step_s)
        if straggler is None:
            # Medians do not show a rank that stalls in a minority of its steps.
            straggler = self._still_slow(means, groups, step_s)
        before, self._straggler = self._straggler, straggler
        lines = self._new_findings(
            [
                findings.input_bound(means, step_s),
                findings.stage_imbalance(medians, np.concatenate(groups)),
                findings.gc_pause(means, step_s),
                findings.gpu_throttled(means),
                *(findings.slow_group(medians, group) for group in slow_groups),
            ]
        )
        if straggler and (before is None or before.rank != straggler.rank):
            lines.insert(0, f"{straggler.headline()} {straggler.evidence}")
        elif before and straggler is None:
            lines.insert(0, f"Rank {before.rank} no longer stands out as slow.")
        return " ".join(lines) or None

    def _still_slow(self, timings: Timings, groups: list[Ints], step_s: float) -> Straggler | None:
        """Return the worst rank that is still slow, keeping to the named one in a close call."""
        named = self._straggler.rank if self._straggler else None
        current = [
            suspect
            for suspect in find_suspects(timings, groups, step_s)
            # One quiet or missed window does not clear a rank.
            if suspect.episode.last >= timings.columns - (2 if suspect.row == named else 1)
            or suspect.episode.intermittent
        ]
        if not current:
            return None
        worst = max(current, key=lambda s: s.episode.excess_s * (1.5 if s.row == named else 1))
        return describe(timings, worst)

    def _new_findings(self, candidates: list[Finding | None]) -> list[str]:
        """Announce a finding once it has held for two windows, and not again while it hovers."""
        found = {f.kind: f for f in worst_first([finding for finding in candidates if finding])}
        settled = found.keys() & self._previous_findings
        lines = [
            f"{finding.summary} {finding.evidence}"
            for kind, finding in found.items()
            if kind in settled - self._announced_findings
        ]
        self._announced_findings &= found.keys() | self._previous_findings
        self._announced_findings |= settled
        self._previous_findings = set(found)
        return lines


def _per_iteration(windows: list[RankWindow]) -> Floats:
    """Return the fields of `LiveDiagnosis._values`, with a column for each rank's window."""
    values = np.array(
        [
            (
                *_in_order(_ZEROS | window.median_s),
                *_in_order(_ZEROS | window.seconds),
                window.gc_s,
                np.nan if window.tokens is None else window.tokens,
                np.nan if window.gpu_temperature_c is None else window.gpu_temperature_c,
            )
            for window in windows
        ]
    ).T
    values[~np.isfinite(values)] = np.nan
    values[_MEANS:_TEMPERATURE] /= [window.iterations for window in windows]
    without_medians = [not window.median_s for window in windows]
    values[:_MEANS, without_medians] = values[_MEANS:_GC, without_medians]
    return values
