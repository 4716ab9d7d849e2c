"""The check for a GPU that waits for the host.

CUDA events show when the device had caught up with the host. Then it was idle, or the host was
waiting for it, as in `loss.item()`. The GPU's utilisation tells the two apart.
"""

import math
from collections.abc import Iterator

import numpy as np

from otel_train import schema
from otel_train.diagnose import robust, wording
from otel_train.diagnose.causes import ADVICE
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.findings import Finding
from otel_train.diagnose.rows import CAUGHT_UP
from otel_train.diagnose.timings import Floats, Timings

IDLE_SHARE = 0.2
MIN_IDLE_S = 0.001
MIN_READINGS = 3
UNSURE_SHARE = 0.5

_HOSTS_OWN = (schema.DATALOADING, schema.OTHER, schema.BETWEEN)
"""The phases that usually give the device little to do."""
_LAUNCHES = (
    "The host launches kernels more slowly than the GPU runs them, or waits for results. Use a "
    "larger batch, torch.compile or CUDA graphs, and remove .item() and .cpu() from that code."
)
_OUTSIDE = (
    "Move that host work to the loader's workers, or do it less often. Read results such as "
    "loss.item() only now and then, so that the host can run ahead of the GPU."
)
_ADVICE = {
    schema.DATALOADING: ADVICE["input"],
    schema.OPTIMIZER_STEP: "Give the optimizer fused=True, or compile its step.",
    schema.OTHER: _OUTSIDE,
    schema.BETWEEN: _OUTSIDE,
}


def gpu_idle(evidence: Evidence) -> Iterator[Finding]:
    """Find a job in which most GPUs wait for their hosts. One alone is a straggler."""
    timings = evidence.timings
    if not timings.recorded(tuple(CAUGHT_UP.values())):
        return
    limits, step_s = _limits(timings), robust.row_means(timings.total(schema.STEP_PHASES))
    busy, error = _utilization(timings)

    def idle(busy: Floats) -> Floats:
        measured = np.clip((1 - busy) * step_s, limits[schema.DATALOADING], sum(limits.values()))
        return np.where(np.isnan(busy), sum(limits[name] for name in _HOSTS_OWN), measured)

    surely = np.nan_to_num(idle(busy + 2 * error))
    row = int(np.argsort(surely)[len(surely) // 4])
    if not surely[row] >= max(IDLE_SHARE * step_s[row], MIN_IDLE_S):
        return
    idle_s, measured = float(idle(busy)[row]), not math.isnan(busy[row])
    most = {name: float(s[row]) for name, s in limits.items() if measured or name in _HOSTS_OWN}
    least = {name: idle_s - (sum(most.values()) - seconds) for name, seconds in most.items()}
    least[schema.DATALOADING] = most[schema.DATALOADING]
    longest = sorted(most, key=lambda name: -most[name])
    surest = max(least, key=least.__getitem__)
    phases = [surest] if least[surest] >= idle_s / 3 else longest[:2]

    shown = [name for name in longest if most[name] >= idle_s / 10]
    where = ", ".join(f"{wording.duration(min(most[name], idle_s))} in {name}" for name in shown)
    sure = measured or least[schema.DATALOADING] >= 0.9 * idle_s
    amount = f"{'' if sure else 'up to '}{idle_s / step_s[row]:.0%} of each step"
    yield Finding(
        kind="gpu_idle",
        summary=f"The GPU waits for the host for {amount}, mostly in {' or '.join(phases)}.",
        evidence=f"That is {wording.duration(idle_s)} of {wording.duration(step_s[row])}: at most "
        f"{where}." + (f" Its utilisation is {busy[row]:.0%}." if measured else ""),
        advice=" ".join(dict.fromkeys(_ADVICE.get(name, _LAUNCHES) for name in phases)),
        seconds_per_step=idle_s,
        phase=phases[0] if len(phases) == 1 else None,
    )


def cannot_tell(timings: Timings) -> bool:
    """Say whether the GPUs may well be idle in the model's own phases, with no reading to tell."""
    if not timings.recorded(tuple(CAUGHT_UP.values())):
        return False
    in_model = sum(s for name, s in _limits(timings).items() if name not in _HOSTS_OWN)
    unsure = in_model >= UNSURE_SHARE * robust.row_means(timings.total(schema.STEP_PHASES))
    return bool((unsure & np.isnan(_utilization(timings)[0])).mean() > 0.5)


def _limits(timings: Timings) -> dict[str, Floats]:
    """Return the longest that each rank's GPU can have been idle in each phase of a mean step."""
    columns = {name: CAUGHT_UP.get(name, name) for name in schema.WORK_PHASES}
    return {n: robust.means_without_outlier(timings[column]) for n, column in columns.items()}


def _utilization(timings: Timings) -> tuple[Floats, Floats]:
    """Return each rank's mean reading and its standard error; NaN with too few of them."""
    readings = timings[schema.GPU_UTILIZATION]
    count = np.count_nonzero(~np.isnan(readings), axis=1)
    means = np.where(count >= MIN_READINGS, robust.row_means(readings), np.nan)
    variance = robust.row_means((readings - means[:, None]) ** 2)
    return means, np.sqrt(variance / np.maximum(count - 1, 1))
