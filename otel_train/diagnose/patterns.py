"""Finds the slow steps that belong together: at each epoch's start, every n steps, or just many."""

from dataclasses import dataclass

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import INTERRUPTIONS, STEP_PHASES, WAIT_PHASES, WORK_PHASES
from otel_train.diagnose import robust
from otel_train.diagnose.robust import Flags, Floats, Ints
from otel_train.diagnose.table import rows
from otel_train.diagnose.table.timings import Timings

LARGE = (2.0, 0.1)
SMALL = (0.5, 0.02)
"""How much longer than usual a slow step is: in steps, and at least in seconds. Small ones count
only if they are regular."""
MOST = 0.7
MIN_FREQUENT = 5
RANKS_RATE, HUGE = 0.015, 8
"""Among many ranks, some rank has a hiccup all the time. So the average rank must stall in this
share of the steps, or each stall last this many steps."""
MIN_SHARE = 0.03
"""A pattern that costs less than this share of the time is listed as single stalls."""
MOST_FREQUENT_SHARE = 0.2
"""If more than this share of the steps are slow, the job just runs that way."""
ASSUMED_WORKERS = 8


@dataclass(frozen=True, kw_only=True, slots=True)
class Pattern:
    steps: Ints
    """The slow steps. Consecutive ones count as one stall."""
    stalls: int
    seconds: float
    """What a stall takes on average, beyond the usual step."""
    seconds_per_step: float
    phase: str
    phase_share: float
    ranks: list[int]
    """The ranks that had most of the stalls; empty if all ranks had them."""
    period: int | None = None
    each_epoch: bool = False


def find_patterns(steps: Timings, healthy: Ints, whole: Timings) -> list[Pattern]:
    """Return a regular pattern, and one of the other stalls, if there are any. `steps` has single
    steps of the stretch `whole`. Compiling and garbage collection have checks of their own."""
    own = steps.total(steps.visible(WORK_PHASES)) - steps.total(INTERRUPTIONS)
    shared = np.fmin.reduce(steps.total(WAIT_PHASES + steps.hidden_phases()), axis=0)
    length = robust.column_maxima(own[healthy]) + shared
    usual = robust.local_medians(length)
    extra, found = np.nan_to_num(length - usual), []
    large, small = (
        extra >= np.maximum(times * usual, least_s) for times, least_s in (LARGE, SMALL)
    )
    if np.count_nonzero(small) < 2:
        return []

    step_s = robust.median(usual)

    def on_ranks(slow: Flags) -> Floats:
        """Return the share of those steps that were slow on each rank."""
        own_extra = own[healthy][:, slow] - robust.row_medians(own[healthy])[:, None]
        longer = np.fmax(own_extra, shared[slow] - robust.median(shared))
        shares: Floats = (longer >= extra[slow] / 2).mean(axis=1)
        return shares

    def describe(slow: Flags, rate: float, period: int | None, each_epoch: bool) -> Pattern:
        stalls = np.count_nonzero(_starts(slow, steps))
        seconds = float(extra[slow].sum() / stalls)
        phase, share, ranks = _shared_by(steps, healthy, own, slow)
        return Pattern(
            steps=steps.first_steps[slow],
            stalls=int(stalls),
            seconds=seconds,
            seconds_per_step=seconds * rate,
            phase=phase,
            phase_share=share,
            ranks=ranks,
            period=period,
            each_epoch=each_epoch,
        )

    new_epoch = (steps[rows.NEW_EPOCH] > 0).any(axis=0)
    for slow in (large, small):
        starts = _starts(slow, steps)
        if (hit := starts & new_epoch).sum() >= max(2, MOST * new_epoch.sum()):
            rate = robust.mean(robust.column_maxima(whole[rows.NEW_EPOCH]))
            found.append(describe(_whole_stalls(slow, starts, hit), rate, None, True))
        elif (regular := _period(starts, steps.first_steps)) and on_ranks(regular[1]).max() >= MOST:
            period, hit = regular
            pattern = describe(_whole_stalls(slow, starts, hit), 1 / period, period, False)
            # One routine stalls in one phase, and hiccups that happen to be evenly spaced do not.
            if pattern.stalls >= MIN_FREQUENT or pattern.phase_share >= MOST:
                found.append(pattern)
        if found:
            large = large & ~np.isin(steps.first_steps, found[0].steps)
            break
    count = np.count_nonzero(_starts(large, steps))
    if count >= MIN_FREQUENT and large.mean() <= MOST_FREQUENT_SHARE:
        rate = count / whole.steps
        frequent = describe(large, rate, None, False)
        if rate * on_ranks(large).mean() >= RANKS_RATE or frequent.seconds >= HUGE * step_s:
            found.append(frequent)
    least_s = MIN_SHARE * step_s
    return [p for p in found if p.seconds_per_step >= least_s and not _workers_turns(p, whole)]


def _starts(slow: Flags, steps: Timings) -> Flags:
    follows = np.concatenate([[False], slow[:-1] & (np.diff(steps.first_steps) == 1)])
    starts: Flags = slow & ~follows
    return starts


def _whole_stalls(slow: Flags, starts: Flags, chosen: Flags) -> Flags:
    """Return the slow steps of the stalls whose starts are `chosen`."""
    number = np.cumsum(starts)
    return slow & np.isin(number, number[chosen])


def _period(starts: Flags, numbers: Ints) -> tuple[int, Flags] | None:
    """Return n if most stalls come every n steps, and most such steps have one; and those."""
    at = numbers[starts]
    if len(at) < 3:
        return None
    period = _commonest(np.diff(at))
    if period < 2:
        return None
    on_grid = numbers % period == _commonest(at % period)
    hit = starts & on_grid
    # Three stalls can be evenly spaced by chance, so those must also fill the whole stretch.
    due = on_grid & (numbers >= (numbers[hit][0] if hit.sum() > 3 else 0))
    return (period, hit) if hit.sum() >= max(3, MOST * len(at), MOST * due.sum()) else None


def _commonest(values: Ints) -> int:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()])


def _shared_by(
    steps: Timings, healthy: Ints, own: Floats, slow: Flags
) -> tuple[str, float, list[int]]:
    """Return the phase that holds most of these steps' extra time, its share, and the ranks."""
    longest = healthy[np.nan_to_num(own[healthy][:, slow]).argmax(axis=0)]
    extra_s = {}
    for phase in STEP_PHASES:
        table = steps[phase]
        extra = table[:, slow] - robust.row_medians(table)[:, None]
        waits = phase in WAIT_PHASES
        at = np.fmin.reduce(extra, axis=0) if waits else extra[longest, np.arange(len(longest))]
        extra_s[phase] = max(0.0, float(np.nansum(at)))
    phase = max(extra_s, key=extra_s.__getitem__)
    by_rank = np.nansum(own[:, slow] - robust.row_medians(own)[:, None], axis=1)[healthy]
    some = healthy[by_rank >= by_rank.max() / 2]
    everyone = len(some) == len(healthy) or phase in WAIT_PHASES
    ranks = [] if everyone else steps.ranks.numbers[some].tolist()
    return phase, extra_s[phase] / (sum(extra_s.values()) or 1.0), ranks


def _workers_turns(pattern: Pattern, whole: Timings) -> bool:
    """n workers that cannot keep up deliver n batches at a time. That is `input_bound`."""
    workers = np.nan_to_num(robust.median(whole[schema.HOST_WORKERS]), nan=ASSUMED_WORKERS)
    return pattern.phase == schema.DATALOADING and (pattern.period or np.inf) <= workers
