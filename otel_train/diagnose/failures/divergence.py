"""Finds the step in which two ranks fell out of step, which can be long before they hang."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from otel_train.diagnose.failures.alarms import Alarm
from otel_train.record.calls import Changes

BATCHES, FORWARDS, COLLECTIVES = range(3)
"""The counts of `CallCounts`."""
MOST_UNLIKE = 0.5
"""Ranks that differ in more of their steps have different jobs, as a pipeline's stages do."""


class Divergence(NamedTuple):
    step: int
    rank: int
    """The rank that did not do what it usually does."""
    deed: str


class _Stretch(NamedTuple):
    step: int
    length: int
    counts: tuple[int, int]


def find_divergence(one: Alarm, other: Alarm) -> Divergence | None:
    """Compare the steps that both have finished. Return None if they show no lasting difference."""
    if one.calls is None or other.calls is None:
        return None
    last_step = min(one.calls.last_step, other.calls.last_step)
    pairs = zip(one.calls.changes, other.calls.changes, strict=True)
    stretches = [list(_stretches(*pair, last_step)) for pair in pairs]
    # Where fetches are seen they say more than forwards, of which a batch may need several.
    sees_fetches = any(min(each.counts) >= 0 for each in stretches[BATCHES])
    counts = BATCHES if sees_fetches else FORWARDS, COLLECTIVES
    found = [(at.step, n, at) for n in counts if (at := _parting(stretches[n]))]
    if not found:
        return None
    step, count, parting = min(found)
    usual = Counter[int]()
    for stretch in stretches[count]:
        if stretch.counts[0] == stretch.counts[1]:
            usual[stretch.counts[0]] += stretch.length
    odd = int(parting.counts[0] == usual.most_common(1)[0][0])
    more = parting.counts[odd] > parting.counts[1 - odd]
    if count == COLLECTIVES:
        deed = f"called {'more' if more else 'fewer'} collectives than its peers"
    elif not more:
        deed = "ran more backward passes than its peers, for the same work"
    elif any(
        each.step <= step < each.step + each.length and each.counts[odd] > each.counts[1 - odd]
        for each in stretches[FORWARDS]
    ):
        deed = "ran a forward without a backward"
    else:
        deed = "fetched a batch that it did not train on"
    return Divergence(step, (one, other)[odd].rank, deed)


def _stretches(one: Changes, other: Changes, last_step: int) -> Iterator[_Stretch]:
    """Cut the steps that are known of both ranks wherever a count changes."""
    steps = sorted({step for step, _ in (*one, *other) if step <= last_step})
    for step, end in pairwise([*steps, last_step + 1]):
        first, second = ([count for at, count in each if at <= step] for each in (one, other))
        if first and second:
            yield _Stretch(step, end - step, (first[-1], second[-1]))


def _parting(stretches: list[_Stretch]) -> _Stretch | None:
    """Return the first difference that was never made up for."""
    parting, lead, unlike = None, 0, 0
    for stretch in stretches:
        difference = stretch.counts[0] - stretch.counts[1]
        lead += difference * stretch.length
        unlike += stretch.length if difference else 0
        parting = (parting or stretch) if lead else None
    return parting if unlike <= MOST_UNLIKE * sum(each.length for each in stretches) else None
