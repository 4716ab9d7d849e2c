"""Tells a cost that matters from a trifle, in one way for all checks."""

from otel_train.diagnose.findings import WASTED_TRAINING, Found, Stall, Straggler
from otel_train.diagnose.table.timings import Timings

WEIGHT_S = 0.1
"""The time lost, times its share of the run: 0.2 s at a half, 5 s at 2%, 100 s at 0.1%."""
TRIAL_S, TRIAL_STEP_S, TRIAL_SHARE = 0.2, 0.002, 0.01
"""A short trial of a real job loses little in all. It must lose this much, also in each step."""
TRIAL_STEPS = 100
"""A rank that is still slow is taken to stay so for this many steps in all."""


def matters(lost_s: float, steps: int, step_s: float) -> bool:
    """Take what a fix would have saved in so many steps, and their mean length."""
    share = min(1.0, lost_s / max(steps * step_s, 1e-9))
    in_trial = lost_s >= max(TRIAL_S, steps * TRIAL_STEP_S) and share >= TRIAL_SHARE
    return in_trial or (lost_s >= TRIAL_S and lost_s * share >= WEIGHT_S)


def without_trifles(found: list[Found], timings: Timings) -> list[Found]:
    """Return what matters in these steps. Single stalls are only remarks, and all stay."""
    step_s, all_steps = timings.mean_step_s(), timings.steps

    def is_grave(each: Found, *, masked: bool = False) -> bool:
        if isinstance(each, Stall) or each.cost_seconds is None or each.kind in WASTED_TRAINING:
            return not isinstance(each, Stall)
        cost_s, steps = each.cost_seconds, all_steps
        if each.first_step is not None and each.last_step is not None:
            own_steps = min(abs(each.last_step - each.first_step) + 1, all_steps)
            # What still goes on is judged by its own steps, as the rest will be like them.
            goes_on = each.last_step == timings.last_steps[-1]
            steps = own_steps if goes_on else all_steps
            if goes_on and isinstance(each, Straggler) and steps < TRIAL_STEPS:
                cost_s, steps = each.seconds_per_step * TRIAL_STEPS, TRIAL_STEPS
            if masked and isinstance(each, Straggler):
                cost_s = each.excess_seconds_per_step * own_steps
        return matters(cost_s, steps, step_s)

    # A slow rank that a graver problem hides saves little yet, but is the next thing to fix.
    masked = any(map(is_grave, found))
    return [each for each in found if isinstance(each, Stall) or is_grave(each, masked=masked)]
