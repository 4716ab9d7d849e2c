"""Finds the steps at which a run changed, so that a page without room for all steps keeps those."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from otel_train.diagnose import changes, robust
from otel_train.diagnose.findings import Finding, Found, Straggler
from otel_train.diagnose.robust import Floats
from otel_train.diagnose.table.timings import Timings
from otel_train.store.reader.launch import Launch
from otel_train.store.reader.run import Run
from otel_train.views.page import waterfalls
from otel_train.views.page.page_spans import read_step_lengths

MOST = 10
"""In one launch."""
LEAST_JUMP, LEAST_NOISES = 0.05, 4.0
"""A change of the step time is at least this share of a step, and this many times its noise."""


def first_steps_after(run: Run, launch: Launch, whole: Timings, found: list[Found]) -> list[int]:
    """Return the first step after each change: of the verdict's, and of the step time's."""
    named = np.searchsorted(np.maximum.accumulate(whole.last_steps), list(_named(found))).tolist()
    columns = [at for at in dict.fromkeys([*named, *_jumps(whole)]) if 0 < at < whole.columns]
    steps = [int(whole.first_steps[at]) for at in columns[:MOST]]
    if whole.steps_per_column == 1 or not steps:
        return steps
    # The table has only means here. The change is in this column or the one before.
    reach = 2 * whole.steps_per_column
    windows = [range(step - reach, step + reach) for step in steps]
    single = launch.table.latest_and_longest()
    lengths = dict(zip(single.first_steps.tolist(), waterfalls.lengths_s(single), strict=True))
    if lacking := [each for each in windows if each[0] not in lengths]:
        lengths |= read_step_lengths(run, launch.id, {step for each in lacking for step in each})
    return [
        _exact(step, [at for at in window if at in lengths], lengths)
        for step, window in zip(steps, windows, strict=True)
    ]


def _named(found: list[Found]) -> Iterator[int]:
    for each in found:
        if isinstance(each, Finding | Straggler) and each.first_step is not None:
            yield each.first_step
            if each.last_step is not None:
                yield each.last_step + 1


def _jumps(whole: Timings) -> Iterator[int]:
    """Yield the columns in which the step time goes to another level."""
    if whole.columns < changes.LEAST_BLOCK * changes.LEAST_LEVEL_BLOCKS:
        return
    pieces, noise_s = changes.fit(waterfalls.lengths_s(whole))
    for before, after in pairwise(pieces):
        if abs(after.first - before.last) > max(LEAST_JUMP * before.last, LEAST_NOISES * noise_s):
            yield after.start


def _exact(guess: int, steps: list[int], lengths: dict[int, float]) -> int:
    """Return the one of `steps` from which they are more like the last ones than the first."""
    if len(steps) < 4 or not steps[0] < guess <= steps[-1]:
        return guess
    series: Floats = np.array([lengths[step] for step in steps])
    quarter = len(steps) // 4
    before, after = robust.median(series[:quarter]), robust.median(series[-quarter:])
    gains = np.abs(series - after) - np.abs(series - before)
    return steps[1 + int(np.cumsum(gains)[:-1].argmax())]
