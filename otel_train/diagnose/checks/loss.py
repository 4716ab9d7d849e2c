"""The check for a loss that is NaN or infinite."""

from collections.abc import Iterator

import numpy as np

from otel_train.diagnose import wording
from otel_train.diagnose.findings import NONFINITE_LOSS, Finding, Relapse
from otel_train.diagnose.table.table import StepTable

RELAPSE_STEPS = 20
"""A NaN after one that passed is news once it has lasted this long. A shorter one may pass too."""


def nonfinite_loss(table: StepTable) -> Iterator[Finding]:
    """Name the ranks that had it first. The all-reduce of the gradients brings it to the rest.

    It needs no timed steps, so it also judges a run that is too short for the other checks.
    """
    if np.isnan(table.first_nonfinite).all():
        return
    # What has passed says nothing of the checkpoint to resume from.
    recovered = np.isnan(table.nonfinite_since).all()
    began = table.first_nonfinite if recovered else table.nonfinite_since
    first, earliest = int(np.nanmin(began)), int(np.nanmin(table.first_nonfinite))
    last = int(np.nanmax(table.last_nonfinite))
    ranks = table.ranks.numbers[began == first].tolist()
    where = f" on {wording.ranks(ranks)}" if len(ranks) < len(table.recorded) else ""
    text = (
        f"It was last so at step {last:,}, and has recovered."
        if recovered
        else "It has not recovered."
    )
    if (later := began[began > first]).size:
        text += f" Other ranks had it from step {later.min():,.0f}."
    if earliest < first:
        text += f" It was first so at step {earliest:,}, but that passed."
    finding_class = Relapse if earliest < first <= last - RELAPSE_STEPS + 1 else Finding
    yield finding_class(
        kind=NONFINITE_LOSS,
        summary=f"The loss became NaN or infinite at step {first:,}{where}.",
        evidence=text,
        advice="Look at that step's batch for a division by zero, such as a mean over no labelled "
        "token, or the log of zero. If the loss rose before, lower the learning rate or clip the "
        "gradients." + ("" if recovered else " Resume from a checkpoint before that step."),
        seconds_per_step=None,
        ranks=ranks,
        first_step=first,
    )
