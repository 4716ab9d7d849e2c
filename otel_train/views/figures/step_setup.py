"""Says how a launch has trained, as its inspected steps show."""

import statistics

from otel_train.diagnose.table.table import StepTable

NOT_SEEN = "not seen"


def step_setup(table: StepTable) -> dict[str, str]:
    """Return a text for each label, from the lowest rank that has inspected a step.

    The rate is the first inspected step's, which runs of different lengths can compare.
    """
    kept = next((each for _, each in sorted(table.inspections.items()) if each), None)
    if not (kept and (setups := kept.setups())):
        return {}
    first, last = setups[0], setups[-1]
    padded = [each.padding for each in setups if each.padding is not None]
    texts = {
        "weights": last.dtype,
        "autocast": last.autocast or NOT_SEEN,
        "TF32": "" if last.tf32 is None else "on" if last.tf32 else "off",
        "debugging aids": last.debug or NOT_SEEN,
        "optimizer": last.optimizer,
        "early learning rate": "" if first.rate is None else f"{first.rate:.3g}",
        # Roughly, so that other batches of the same data are no difference.
        "padding": f"about {round(statistics.fmean(padded), 1):.0%}" if padded else "",
    }
    return {label: text for label, text in texts.items() if text}
