"""The check for a GPU that waits for the host.

CUDA events show when the device had caught up with the host. Then it was idle, or the host was
waiting for it, as in `loss.item()`. The GPU's utilisation tells the two apart. It counts only
kernels, so a copy looks like idle time, and only the code's place can show that it is one.
"""

import math
from collections.abc import Iterator

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import HOST_PHASES, STEP_PHASES, WAIT_PHASES, WORK_PHASES
from otel_train.diagnose import robust, wording
from otel_train.diagnose.evidence import Evidence
from otel_train.diagnose.findings import Finding
from otel_train.diagnose.robust import Floats, Ints
from otel_train.diagnose.stragglers.causes import ADVICE
from otel_train.diagnose.table.code import CodePlace
from otel_train.diagnose.table.notes import SYNCS
from otel_train.diagnose.table.rows import CAUGHT_UP
from otel_train.diagnose.table.timings import Timings
from otel_train.sensors.places import COPIES

IDLE_SHARE = 0.2
MIN_READINGS = 3
UNSURE_SHARE = 0.5

COPYING = (
    "Copy less, or earlier: keep on the GPU what every step needs, and send small types such as "
    "uint8. Use pin_memory=True and non_blocking=True, on a second stream for the next batch."
)
_SYNCING = (
    "Read results less often: keep sums such as the loss on the GPU, and call .item(), .cpu() or "
    ".tolist() once for a whole tensor, every 50 steps or so. ot.log takes a tensor without "
    "waiting. The host can then do its work while the GPU does its own."
)
_LAUNCHES = (
    "If that code launches many small kernels, use a larger batch, torch.compile or CUDA graphs. "
    "If it reads results or copies between the host and the GPU, as .item(), .cpu() and "
    "offloading do, do less of that. torch.profiler shows which it is."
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
    """Find a job whose steps wait for hosts. Each step counts on the rank that the others waited
    for, stragglers aside: on the rest, the time is a wait in a collective."""
    if not evidence.timings.recorded(tuple(CAUGHT_UP.values())):
        return
    timings = evidence.timings.of_rows(evidence.healthy_rows)
    steps = timings.total(STEP_PHASES)
    last = np.nan_to_num(timings.total(WAIT_PHASES), nan=np.inf).argmin(axis=0)
    at_last = last[None, :], np.arange(timings.columns)[None, :]
    most = {n: float(robust.means_without_outlier(t[at_last])[0]) for n, t in _limits(timings)}
    step_s, loading_s = robust.mean(steps), most[schema.DATALOADING]

    busy, error = _utilization(timings)
    if measured := not math.isnan(busy):
        # The readings say what share of the rest of such time the GPUs were really idle.
        means = {name: robust.mean(table) for name, table in _limits(timings)}
        certain_s = means.pop(schema.DATALOADING)
        idle = (1 - busy - np.array([0, 2 * error])) * step_s - certain_s
        shares = np.clip(idle / max(sum(means.values()), 1e-9), 0, 1)
        idle_s, surely_s = (loading_s + shares * (sum(most.values()) - loading_s)).tolist()
    else:
        most = {name: most[name] for name in HOST_PHASES}
        idle_s = surely_s = sum(most.values())
    if not surely_s >= IDLE_SHARE * step_s:
        return

    longest = sorted((name for name in most if most[name] >= idle_s / 10), key=lambda n: -most[n])
    phases = _where(most, idle_s) or longest[:2]
    where = ", ".join(f"{wording.duration(min(most[name], idle_s))} in {name}" for name in longest)
    about = "" if measured or loading_s >= 0.9 * idle_s else "up to "
    text = (
        f"It waits for {about}{idle_s / step_s:.0%} of each step, {wording.duration(idle_s)} of "
        f"{wording.duration(step_s)}: at most {where}."
    )
    ranks = _sets_the_pace(timings, last)
    if ranks:
        text += f" It shows on rank {ranks[0]}, whose host is last; the others may be as slow."
    elif measured and len(steps) == 1:
        text += f" Its utilisation is {busy:.0%}."
    code = evidence.places(phases, idle_s, ranks=ranks)
    cause, advice = "the host", " ".join(dict.fromkeys(_ADVICE.get(n, _LAUNCHES) for n in phases))
    if mostly_copies(code):
        cause, advice = "copies", COPYING
    elif phases != [schema.DATALOADING] and (sync := _costly_sync(evidence, idle_s, ranks)):
        text += f" The host cannot work ahead, because it waits for the GPU in {sync.calls}."
        advice = _SYNCING
        code = [*code[:1], sync, *code[1:]]
    yield Finding(
        kind="gpu_idle",
        summary=f"The GPU waits for {cause}, mostly in {' or '.join(phases)}.",
        evidence=text,
        advice=advice,
        seconds_per_step=idle_s,
        ranks=ranks,
        phase=phases[0] if len(phases) == 1 else None,
        code=code,
    )


def _costly_sync(evidence: Evidence, idle_s: float, ranks: list[int]) -> CodePlace | None:
    """Return the line that waits longest for the GPU, with the time that the host could use.

    A host that is always behind hardly waits at its syncs, and removing them would gain nothing.
    """
    syncs = evidence.places((SYNCS,), idle_s, ranks=ranks)
    return syncs[0] if sum(each.seconds_per_step for each in syncs) >= idle_s / 3 else None


def mostly_copies(code: list[CodePlace]) -> bool:
    copying_s = sum(each.seconds_per_step for each in code if each.calls in COPIES)
    return 2 * copying_s > sum(each.seconds_per_step for each in code)


def idle_share(timings: Timings, phases: tuple[str, ...]) -> tuple[float, float]:
    """Return the least and the most of these phases' time in which the GPUs ran no kernel."""
    limits = {name: robust.mean(table) for name, table in _limits(timings)}
    least_s, most_s = 0.0, sum(limits[name] for name in phases)
    if not math.isnan(busy := _utilization(timings)[0]):
        idle_s = (1 - busy) * timings.mean_step_s()
        least_s = idle_s - (sum(limits.values()) - most_s)
        most_s = min(most_s, idle_s - limits[schema.DATALOADING])
    whole_s = robust.mean(timings.total(phases))
    return least_s / whole_s, most_s / whole_s


def cannot_tell(timings: Timings) -> bool:
    """Say whether the GPUs may well be idle in the model's own phases, with no reading to tell."""
    if not timings.recorded(tuple(CAUGHT_UP.values())):
        return False
    in_model = sum(table for name, table in _limits(timings) if name not in HOST_PHASES)
    unsure_s = robust.mean(np.fmax.reduce(in_model, axis=0))
    unsure = unsure_s >= UNSURE_SHARE * timings.mean_step_s()
    return unsure and math.isnan(_utilization(timings)[0])


def _limits(timings: Timings) -> Iterator[tuple[str, Floats]]:
    """Yield the longest that a GPU can have been idle in each phase."""
    return ((name, timings[CAUGHT_UP.get(name, name)]) for name in WORK_PHASES)


def _utilization(timings: Timings) -> tuple[float, float]:
    """Return the mean reading and its standard error; NaN with too few of them."""
    readings = timings[schema.GPU_UTILIZATION]
    # Ranks are read at about the same moments, so more of them do not make the mean surer.
    count = np.count_nonzero(~np.isnan(readings)) / len(readings)
    if count < MIN_READINGS:
        return math.nan, math.nan
    mean = robust.mean(readings)
    own = readings - robust.row_means(readings)[:, None]
    return mean, math.sqrt(robust.mean(own**2) / (count - 1))


def _where(most: dict[str, float], idle_s: float) -> list[str]:
    """Return the phase that must hold a good part of the idle time, as the others cannot."""
    least = {name: idle_s - (sum(most.values()) - seconds) for name, seconds in most.items()}
    least[schema.DATALOADING] = most[schema.DATALOADING]
    surest = max(least, key=least.__getitem__)
    return [surest] if least[surest] >= idle_s / 3 else []


def _sets_the_pace(timings: Timings, last: Ints) -> list[int]:
    """Return the rank that has most of the idle time, if one has."""
    caught_up = robust.row_means(timings.total(tuple(CAUGHT_UP.values())))
    row = np.bincount(last).argmax()
    alone = len(caught_up) > 1 and caught_up[row] > 2 * np.delete(caught_up, row).max()
    return [int(timings.ranks.numbers[row])] if alone else []
