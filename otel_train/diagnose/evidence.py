"""What a check is given: a stretch of the table of steps, and what several checks need of it."""

import functools

import numpy as np

from otel_train import schema
from otel_train.diagnose import ahead, robust
from otel_train.diagnose.groups import peer_groups
from otel_train.diagnose.suspects import Suspect, find_suspects
from otel_train.diagnose.table import StepTable
from otel_train.diagnose.timings import MARKED_PHASES, Floats, Timings


class Evidence:
    """It has at least five steps, without warm-up, and only ranks that have recorded a step."""

    def __init__(self, table: StepTable, timings: Timings, single_steps: Timings) -> None:
        self.timings = timings
        """Every step of the stretch; in a long run, as means of several."""
        self.single_steps = single_steps
        """Steps as they were: all of them, or in a long run the latest and the longest."""
        self.step_s = step_s = typical_step_s(timings)
        self.pauses, self.steps, self.steps_s = table.pauses(), table.steps, table.steps_s()
        """These three are of the whole launch, as pauses can be far apart."""
        groups, self.slow_groups = peer_groups(timings, step_s)
        marked = timings.recorded(MARKED_PHASES)
        suspects = find_suspects(timings, groups, step_s) if marked else []
        self.suspects = ahead.confirmed(timings, suspects, step_s)
        """The slow rows, worst first."""
        slow = [suspect.row for suspect in self.suspects]
        self.healthy = [np.setdiff1d(rows, slow) for rows in groups]
        """The other rows, in groups that do the same work."""
        self._total = functools.cache(timings.total)
        self._slowest: dict[tuple[str, ...], Floats] = {}

    def work(self, suspect: Suspect) -> Floats:
        """Return every rank's time in the phases that showed the suspect's excess."""
        return self._total(suspect.phases)

    def slowest_healthy(self, suspect: Suspect) -> Floats:
        """Return the longest such time in each column, of the ranks that are not slow."""
        if suspect.phases not in self._slowest:
            healthy = self.work(suspect)[np.concatenate(self.healthy)]
            self._slowest[suspect.phases] = np.fmax.reduce(healthy, axis=0, initial=0.0)
        return self._slowest[suspect.phases]


def typical_step_s(timings: Timings) -> float:
    return robust.median(timings.total(schema.STEP_PHASES))
