"""Names the cause and not its symptoms: drops what another finding already explains."""

from otel_train.base import schema
from otel_train.diagnose.findings import UNSYNCHRONIZED, Finding, Found, Stall, Straggler

EXPLAINED_SHARE = 0.6
LOST_RACE_S = 1.0
"""A stall that is shorter than this may be a run of bad luck in a race for cores."""
_OUTSIDE = (schema.OTHER, schema.BETWEEN)
_NOISE = ("workload_imbalance", "frequent_stalls", "communication_bound")
"""What ranks that race for cores also show."""
_OF_WAITING = (Straggler.kind, "workload_imbalance", "stage_imbalance", "communication_bound")
"""What cannot hold up ranks that exchange no gradients."""
_STALLS = ("periodic_stall", "frequent_stalls")
_IDLE_THE_GPU = ("many_small_calls", "slow_hook", "debug_mode", "memory_pressure")


def without_symptoms(found: list[Found]) -> list[Found]:
    causes = [each for each in found if isinstance(each, Finding)]
    return [each for each in found if not any(_explains(cause, each) for cause in causes)]


def _explains(cause: Finding, symptom: Found) -> bool:
    if isinstance(symptom, Stall):
        return cause.kind == "cpu_oversubscribed" and symptom.seconds < LOST_RACE_S
    if cause.kind == UNSYNCHRONIZED:
        return symptom.kind in _OF_WAITING
    if not isinstance(symptom, Finding):
        return False
    if cause.kind == "cpu_oversubscribed":
        starved_loader = symptom.kind == "input_bound" and cause.phase == schema.DATALOADING
        return starved_loader or (symptom.kind in _NOISE and cause.phase is None)
    if cause.kind == "gpu_idle" and symptom.kind == "optimizer_heavy":
        return cause.phase == schema.OPTIMIZER_STEP
    retries = cause.kind == "memory_pressure" and symptom.kind in _STALLS
    if retries or (cause.kind in _IDLE_THE_GPU and symptom.kind == "gpu_idle"):
        return (cause.seconds_per_step or 0) >= EXPLAINED_SHARE * (symptom.seconds_per_step or 0)
    averages = symptom.kind in ("input_bound", "outside_phases", "communication_bound")
    if cause.kind in _STALLS and averages:
        same = cause.phase == symptom.phase or {cause.phase, symptom.phase} <= set(_OUTSIDE)
        cost_s = EXPLAINED_SHARE * (symptom.seconds_per_step or 0)
        return same and (cause.seconds_per_step or 0) >= cost_s
    return False
