"""The check for single steps that took far longer than usual."""

from collections.abc import Iterator

import numpy as np

from otel_train import schema
from otel_train.diagnose import robust
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.findings import Stall
from otel_train.diagnose.losses import least_stall_s
from otel_train.diagnose.timings import Floats

MOST_STALLS = 5


def stalls(evidence: Evidence) -> Iterator[Stall]:
    """Find the longest steps in which some rank worked, or every rank waited, for much longer."""
    timings = evidence.single_steps
    views = [
        (phases, _beyond_usual(evidence, phases))
        for phases in (timings.trusted_phases(), timings.visible(schema.WORK_PHASES))
    ]
    # Only a wait that every rank sits through is nobody's work: the network's, for example.
    waiting = schema.WAIT_PHASES + timings.hidden_phases()
    waits = timings.total(waiting)
    shared = waits.min(axis=0) - robust.median(waits.min(axis=0))
    views.append((waiting, np.broadcast_to(shared, waits.shape)))
    longest = np.fmax(robust.column_maxima(views[1][1]), shared)
    columns = np.flatnonzero(longest >= least_stall_s(evidence.step_s))
    for column in columns[np.argsort(-longest[columns])][:MOST_STALLS]:
        enough = longest[column] / 2
        phases, extra = next(view for view in views if (view[1][:, column] >= enough).any())
        row = np.nanargmax(extra[:, column])
        unusual = {p: timings[p][row, column] - robust.median(timings[p][row]) for p in phases}
        yield Stall(
            ranks=timings.ranks.numbers[extra[:, column] >= enough].tolist(),
            phase=max(unusual, key=unusual.__getitem__),
            step=int(timings.first_steps[column]),
            seconds=float(extra[row, column]),
        )


def _beyond_usual(evidence: Evidence, phases: tuple[str, ...]) -> Floats:
    """Return each step's work beyond its rank's usual, which for a straggler is to be slow."""
    whole, steps = evidence.timings, evidence.single_steps.first_steps
    work = evidence.single_steps.total(phases)
    extra: Floats = work - robust.row_medians(work)[:, None]
    for suspect in evidence.suspects:
        row, episode = suspect.row, suspect.episode
        slow = (steps >= whole.first_steps[episode.first]) & (
            steps <= whole.last_steps[episode.last]
        )
        usual = np.nan if episode.intermittent else robust.median(work[row, slow])
        extra[row, slow] = work[row, slow] - usual
    return extra
