"""Keeps a rank from being blamed for having the last of equally slow hosts.

When hosts cannot keep their GPUs busy, and nothing makes them wait for a result, they drift apart.
A host that is ahead has its kernels queued in time, so its slowness shows only as a wait for the
last one. That rank then seems to do all the work, though without it the next would take its place.
"""

from dataclasses import replace

import numpy as np

from otel_train.diagnose import robust
from otel_train.diagnose.robust import Floats
from otel_train.diagnose.stragglers import episodes
from otel_train.diagnose.stragglers.causes import PeerComparison
from otel_train.diagnose.stragglers.suspects import Suspect
from otel_train.diagnose.table.rows import CAUGHT_UP, ON_HOST
from otel_train.diagnose.table.timings import Timings

AHEAD_SHARE = 0.2
"""The peers' hosts must be ahead in this share of their steps.

A host that is ahead for a whole step has waited for no result in it.
"""
WANDERING = 2.5
"""Times the noise. A gap that the steps add up wanders, and one that each step makes does not."""
NEGLIGIBLE_SHARE = 0.1


def confirmed(timings: Timings, suspects: list[Suspect], step_s: float) -> list[Suspect]:
    """Return the suspects, each with only the excess that a head start cannot explain."""
    if not suspects or not timings.recorded(tuple(CAUGHT_UP.values())):
        return suspects
    caught_up = timings.total(tuple(CAUGHT_UP.values()))
    found = (_confirmed(timings, caught_up, each, step_s) for each in suspects)
    return [each for each in found if each is not None]


def _confirmed(
    timings: Timings, caught_up: Floats, suspect: Suspect, step_s: float
) -> Suspect | None:
    episode = suspect.episode
    slow = PeerComparison(suspect.row, suspect.group, episode.typical)

    def excess_s(column: str) -> float:
        own, peers = slow.means(timings[column])
        return own - peers

    seen = {phase: excess_s(phase) for phase in suspect.phases}
    proven = dict(seen)
    for phase in seen.keys() & CAUGHT_UP:
        hosts_s = max(0.0, min(excess_s(CAUGHT_UP[phase]), seen[phase]))
        proven[phase] -= hosts_s - max(0.0, min(excess_s(ON_HOST[phase]), hosts_s))
    seen_s, proven_s = sum(seen.values()), sum(proven.values())
    if not proven_s < (1 - NEGLIGIBLE_SHARE) * seen_s or not _drift(timings, caught_up, suspect):
        return suspect
    if proven_s < max(NEGLIGIBLE_SHARE * seen_s, episodes.smallest_excess(step_s)):
        return None
    episode = replace(episode, excess_s=episode.excess_s * proven_s / seen_s)
    return replace(suspect, episode=episode, proven_s=proven)


def _drift(timings: Timings, caught_up: Floats, suspect: Suspect) -> bool:
    """Say whether the hosts run free. Otherwise their own times hold waits, and prove nothing."""
    slow = PeerComparison(suspect.row, suspect.group, suspect.episode.slow)
    if (caught_up[slow.peers][:, slow.slow] == 0).mean() >= AHEAD_SHARE:
        return True
    work = timings.total(suspect.phases)[:, slow.slow]
    gap = work[suspect.row] - robust.row_medians(work[slow.peers].T)
    noise_s = robust.spread(np.diff(gap)) / np.sqrt(2)
    return bool(robust.spread(gap) > max(WANDERING * noise_s, NEGLIGIBLE_SHARE * robust.mean(gap)))
