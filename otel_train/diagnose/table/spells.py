"""Finds the stretches in which all ranks' steps took longer than they had before."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import WAIT_PHASES, WORK_PHASES
from otel_train.diagnose import changes, robust
from otel_train.diagnose.changes import Piece
from otel_train.diagnose.robust import Floats, Ints
from otel_train.diagnose.table import sparse
from otel_train.diagnose.table.rows import CAUGHT_UP
from otel_train.diagnose.table.timings import Timings

MIN_COLUMNS = 30
LEAST_PASSED_STEPS = 25
"""Fewer slow steps that are over count as stalls."""
STANDS_OUT = 4.0
"""A spell's peak is this many times the run's own noise above the earlier steps."""
RISE, RISE_IF_STEADY, LONG_S = 0.25, 0.05, 60.0
"""A machine's speed wanders by itself. The smaller rise counts only as a jump between level
stretches, in a run that has few of them, and if both last that long."""
STEADY_PIECES = 3
SWING, SWING_S = 0.75, 10.0
"""A core that is shared with a hyperthread or another virtual machine computes up to this much
longer, for seconds at a time."""
_MOST_RANKS = 64


class Spell(NamedTuple):
    columns: slice
    before: slice
    """The earlier columns that it is compared with."""
    before_s: float
    peak_s: float
    extra_s: Floats
    """For each of its columns, by the fitted line. So a single stall does not count."""
    sudden: bool
    grown_s: dict[str, float]
    """What each phase had added at the peak."""
    peak: slice

    def moved(self, by: int) -> "Spell":
        columns, before, peak = (
            slice(each.start + by, each.stop + by)
            for each in (self.columns, self.before, self.peak)
        )
        return self._replace(columns=columns, before=before, peak=peak)


def is_cpu_training(timings: Timings) -> bool:
    """Say whether the model runs on the cores, so that its times follow their speed."""
    busy = robust.mean(timings[schema.HOST_CPU]) >= 0.5
    return busy and not timings.recorded(tuple(CAUGHT_UP.values()))


def comparable_stretches(timings: Timings) -> list[slice]:
    """Return the stretches of columns that train the same weights, and are long enough to judge."""
    stages = np.searchsorted(sorted(timings.ranks.model_changes), timings.first_steps, "right")
    edges = [0, *(np.flatnonzero(np.diff(stages)) + 1).tolist(), timings.columns]
    return [slice(start, stop) for start, stop in pairwise(edges) if stop - start >= MIN_COLUMNS]


def find_spells(timings: Timings, rows: Ints) -> list[Spell]:
    """Judge the work of the typical one of those ranks, and the wait that all sit through."""
    return [
        spell.moved(stretch.start)
        for stretch in comparable_stretches(timings)
        for spell in _spells_within(timings.select(stretch), rows)
    ]


def _spells_within(timings: Timings, rows: Ints) -> list[Spell]:
    timings = sparse.levelled(timings)
    some = timings.of_rows(rows[:: len(rows) // _MOST_RANKS + 1])
    work = some.total(WORK_PHASES) - some[schema.COMPILE]
    # Of two ranks the quicker one, as one slow rank is a straggler.
    middle = (np.count_nonzero(~np.isnan(work), axis=0) - 1) // 2
    columns = np.arange(timings.columns)
    typical = np.argsort(work, axis=0)[middle, columns], columns
    series = work[typical] + timings.shared_wait()
    series = np.nan_to_num(series, nan=np.nan_to_num(robust.median(series)))
    pieces, noise_s = changes.fit(series)
    if len(pieces) == 1 and pieces[0].last <= pieces[0].first:
        return []
    phases = {name: some[name][typical] for name in WORK_PHASES}
    phases |= {name: np.fmin.reduce(timings[name], axis=0) for name in WAIT_PHASES}
    spells = (
        _describe(low, _trimmed(rise, low, series), phases) for low, rise in _rises(pieces, noise_s)
    )
    steady = len(pieces) <= STEADY_PIECES and all(each.first == each.last for each in pieces)
    return [each for each in spells if _is_more_than_noise(each, some, phases, noise_s, steady)]


def _rises(pieces: list[Piece], noise_s: float) -> Iterator[tuple[Piece, list[Piece]]]:
    """Yield each run of pieces above the quickest steps so far, and those steps."""
    lowest, rise = _end_of(pieces[0], first=True), []
    for piece in pieces:
        margin_s = max(STANDS_OUT * noise_s, RISE_IF_STEADY * lowest.first) / 2
        if max(piece.first, piece.last) > lowest.first + margin_s:
            rise.append(piece)
        if piece.last <= lowest.first + margin_s:
            if rise:
                yield lowest, rise
            rise = []
            if piece.last <= lowest.first:
                lowest = _end_of(piece, first=False)
    if rise:
        yield lowest, rise


def _trimmed(rise: list[Piece], lowest: Piece, series: Floats) -> list[Piece]:
    """Drop the pieces at its ends that are hardly slow, as is one that has only caught an edge."""
    extra = np.array([robust.median(series[p.start : p.stop]) for p in rise]) - lowest.first
    slow = np.flatnonzero(extra >= min(extra.max() / 5, extra.max()))
    return rise[slow[0] : slow[-1] + 1]


def _end_of(piece: Piece, *, first: bool) -> Piece:
    """Return a level piece whole, and of a sloped one the columns at one end."""
    if piece.first == piece.last:
        return piece
    size = max(changes.LEAST_BLOCK, (piece.stop - piece.start) // 8)
    if first:
        return Piece(piece.start, piece.start + size, piece.first, piece.first)
    return Piece(piece.stop - size, piece.stop, piece.last, piece.last)


def _describe(lowest: Piece, rise: list[Piece], phases: dict[str, Floats]) -> Spell:
    highest = max(rise, key=lambda piece: max(piece.first, piece.last))
    top = _end_of(highest, first=highest.first > highest.last)
    before, peak = slice(lowest.start, lowest.stop), slice(top.start, top.stop)
    extra_s = np.concatenate([piece.values for piece in rise]) - lowest.first
    grown_s = {n: robust.median(s[peak]) - robust.median(s[before]) for n, s in phases.items()}
    # On a slope, the medians lie closer together than the two ends.
    scale = (top.first - lowest.first) / max(sum(grown_s.values()), (top.first - lowest.first) / 2)
    return Spell(
        columns=slice(rise[0].start, rise[-1].stop),
        before=before,
        before_s=lowest.first,
        peak_s=top.first,
        extra_s=extra_s.clip(0),
        sudden=bool(extra_s[0] >= extra_s.max() / 2),
        grown_s={name: scale * seconds for name, seconds in grown_s.items()},
        peak=peak,
    )


def _is_more_than_noise(
    spell: Spell, timings: Timings, phases: dict[str, Floats], noise_s: float, steady: bool
) -> bool:
    columns, width = len(spell.extra_s), timings.steps_per_column
    is_over = spell.columns.stop < timings.columns
    if is_over and columns * width < LEAST_PASSED_STEPS:
        return False
    # A quick moment does not make the rest slow, so both must have lasted.
    others = timings.columns - columns if spell.sudden else columns
    lasted_s = min(columns * spell.peak_s, others * spell.before_s) * width
    expected_s = spell.before_s * _more_data(spell, timings)
    if lasted_s < SWING_S:
        expected_s *= _slower_machine(spell, timings, phases)
    is_clean = steady and spell.peak_s - spell.before_s >= 2 * STANDS_OUT * noise_s
    least = RISE_IF_STEADY if is_clean and lasted_s >= LONG_S else RISE
    beyond_swing = spell.peak_s > (1 + SWING) * spell.before_s * _more_data(spell, timings)
    stands_out = spell.peak_s - spell.before_s >= STANDS_OUT * noise_s
    return stands_out and (beyond_swing or spell.peak_s >= (1 + least) * expected_s)


def _more_data(spell: Spell, timings: Timings) -> float:
    """Return by what factor the batches have grown, which is a reason for longer steps."""
    for column in (schema.TOKENS, schema.SAMPLES):
        before = robust.median(timings[column][:, spell.before])
        if before > 0:
            return float(np.fmax(1.0, robust.median(timings[column][:, spell.peak]) / before))
    return 1.0


def _slower_machine(spell: Spell, timings: Timings, phases: dict[str, Floats]) -> float:
    """Return the factor that slower cores explain: they slow every phase, or make it wait."""
    waits = [robust.mean(timings[schema.HOST_CPU_WAIT][:, at]) for at in (spell.before, spell.peak)]
    factor = float(np.fmax(1.0, (1 - np.nan_to_num(waits[0])) / max(1 - waits[1], 0.01)))
    if not is_cpu_training(timings):
        return factor
    before = {name: robust.median(phases[name][spell.before]) for name in WORK_PHASES}
    grown = [spell.grown_s[name] / s for name, s in before.items() if s > 0.01 * spell.before_s]
    return max(factor, 1 + min(grown, default=0.0))
