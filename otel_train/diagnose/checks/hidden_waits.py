"""Notices ranks whose times do not add up: one has extra work, and nobody is seen to wait."""

from collections.abc import Iterator

import numpy as np

from otel_train.base.phases import WORK_PHASES
from otel_train.diagnose import robust, wording
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.weight import matters

SHARE = 0.2
"""Of a step, in one phase."""


def unexplained_work(evidence: Evidence) -> Iterator[str]:
    """Yield a doubt if what a rank spends more in one phase, its peers spend more in another.

    That other phase probably holds a wait without a span, which would also hide a straggler.
    """
    timings, steps = evidence.timings, evidence.timings.steps
    for rows in (each for each in evidence.healthy if len(each) > 1):
        usual = np.array([robust.row_medians(timings[name][rows]) for name in WORK_PHASES]).T
        excess = np.nan_to_num(robust.excess_over_peers(usual))
        offset_s = np.minimum(excess.max(axis=1), -excess.min(axis=1))
        row = int(offset_s.argmax())
        seconds = float(offset_s[row])
        if seconds >= SHARE * evidence.step_s and matters(seconds * steps, steps, evidence.step_s):
            more, less = WORK_PHASES[excess[row].argmax()], WORK_PHASES[excess[row].argmin()]
            yield (
                f"The ranks' times do not add up. Rank {timings.ranks.numbers[rows[row]]} spends "
                f"{wording.duration(excess[row].max())} a step more in {more} than its peers, and "
                f"{wording.duration(-excess[row].min())} less in {less}. One of the two probably "
                "holds a wait for another rank that we cannot see, so no rank is blamed."
            )
            return
