"""Names the cause and not its symptoms: drops what another finding already explains."""

from otel_train.base import schema
from otel_train.diagnose.findings import Finding, Found, Stall

EXPLAINED_SHARE = 0.6
LOST_RACE_S = 1.0
"""A stall that is shorter than this may be a run of bad luck in a race for cores."""
_OUTSIDE = (schema.OTHER, schema.BETWEEN)
_NOISE = ("workload_imbalance", "frequent_stalls", "communication_bound")
"""What ranks that race for cores also show."""


def without_symptoms(found: list[Found]) -> list[Found]:
    causes = [each for each in found if isinstance(each, Finding)]
    return [each for each in found if not any(_explains(cause, each) for cause in causes)]


def _explains(cause: Finding, symptom: Found) -> bool:
    if isinstance(symptom, Stall):
        return cause.kind == "cpu_oversubscribed" and symptom.seconds < LOST_RACE_S
    if not isinstance(symptom, Finding):
        return False
    if cause.kind == "cpu_oversubscribed":
        starved_loader = symptom.kind == "input_bound" and cause.phase == schema.DATALOADING
        return starved_loader or (symptom.kind in _NOISE and cause.phase is None)
    if cause.kind in ("many_small_calls", "slow_hook") and symptom.kind == "gpu_idle":
        return (cause.seconds_per_step or 0) >= EXPLAINED_SHARE * (symptom.seconds_per_step or 0)
    averages = symptom.kind in ("input_bound", "outside_phases", "communication_bound")
    if cause.kind in ("periodic_stall", "frequent_stalls") and averages:
        same = cause.phase == symptom.phase or {cause.phase, symptom.phase} <= set(_OUTSIDE)
        cost_s = EXPLAINED_SHARE * (symptom.seconds_per_step or 0)
        return same and (cause.seconds_per_step or 0) >= cost_s
    return False
