"""The check for a loss that is NaN or infinite."""

from collections.abc import Iterator

import numpy as np

from otel_train.diagnose import wording
from otel_train.diagnose.findings import NONFINITE_LOSS, Finding
from otel_train.diagnose.table.table import StepTable


def nonfinite_loss(table: StepTable) -> Iterator[Finding]:
    """Name the ranks that had it first. The all-reduce of the gradients brings it to the rest.

    It needs no timed steps, so it also judges a run that is too short for the other checks.
    """
    if not (hit := ~np.isnan(table.first_nonfinite)).any():
        return
    first, last = int(table.first_nonfinite[hit].min()), int(table.last_nonfinite[hit].max())
    ranks = table.ranks.numbers[table.first_nonfinite == first].tolist()
    where = f" on {wording.ranks(ranks)}" if len(ranks) < len(table.recorded) else ""
    recovered = (table.last_nonfinite[hit] < table.last_steps[hit]).all()
    text = (
        f"It was last so at step {last:,}, and has recovered."
        if recovered
        else "It has not recovered."
    )
    if np.count_nonzero(hit) > len(ranks):
        text += f" Other ranks had it from step {np.sort(table.first_nonfinite)[len(ranks)]:,.0f}."
    yield Finding(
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
