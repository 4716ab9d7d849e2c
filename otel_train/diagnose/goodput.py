"""Split a run's wall time into useful steps and what was lost, by cause."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from otel_train import schema
from otel_train.diagnose import robust
from otel_train.diagnose.timings import PHASES, Flags, Floats, Ints, Timings

USEFUL = "useful"
STARTUP = "startup"
COMPILE = "compile"
DATALOADING = "dataloading"
STRAGGLERS = "stragglers"
VALIDATION = "validation"
CHECKPOINTS = "checkpoints"
DOWNTIME = "downtime"
REPEATED_STEPS = "repeated_steps"
OTHER = "other"
CAUSES = (
    STARTUP,
    COMPILE,
    DATALOADING,
    STRAGGLERS,
    VALIDATION,
    CHECKPOINTS,
    DOWNTIME,
    REPEATED_STEPS,
    OTHER,
)


@dataclass(frozen=True, kw_only=True, slots=True)
class Timeline:
    """One launch as one of its ranks lived it, so that no second counts twice."""

    process_start_s: float
    """Unix time, as are the next two."""
    loop_start_s: float
    end_s: float
    paused_before_loop_s: dict[str, float]
    """By cause: checkpoints, validation and compilation before the first step."""
    checkpoints_s: float
    validation_s: float
    compile_s: float
    """Not part of the two above, nor of `iteration_s`."""
    unrecorded_s: float
    """Time spent on steps that are not in the input."""
    steps: Ints
    warm_up: Flags
    iteration_s: Floats
    dataloading_s: Floats
    straggling_s: Floats


@dataclass(frozen=True, kw_only=True, slots=True)
class Goodput:
    ratio: float
    wall_seconds: float
    useful_seconds: float
    lost_seconds: dict[str, float]
    """By cause, leaving out those that cost nothing. With the useful time, they are the whole."""


def step_losses(timings: Timings) -> tuple[Floats, Floats]:
    """Return what each step lost to dataloading, and to waiting for its slowest rank.

    Both are a typical rank's, in the stage of the slowest one. So one rank's slow loader is
    straggling, and communication that even the slowest rank sits through is useful.
    """
    # A wait without a span makes all ranks' work look equal, in the phases that include it.
    views = (*timings.doubtful_phases(), timings.trusted_phases())
    loading, straggling = zip(*(_losses(timings, timings.total(v)) for v in views), strict=True)
    return loading[0], np.max(straggling, axis=0)


def _losses(timings: Timings, work: Floats) -> tuple[Floats, Floats]:
    idle = timings.total(PHASES) - work
    columns = np.arange(timings.columns)
    longest, loading, straggling = np.zeros((3, timings.columns))
    for rows in timings.ranks.by_stage():
        present = np.count_nonzero(~np.isnan(work[rows]), axis=0)
        typical = rows[np.argsort(work[rows], axis=0)[(present - 1) // 2, columns]], columns
        slowest = robust.column_maxima(work[rows])
        decides = slowest > longest
        longest[decides] = slowest[decides]
        loading[decides] = timings.seconds[schema.DATALOADING][typical][decides]
        straggling[decides] = np.minimum(slowest - work[typical], idle[typical])[decides]
    return loading, straggling


def account(launches: list[Timeline]) -> Goodput | None:
    """Return the goodput of launches given in order of time; None if no time passed."""
    parts: dict[str, float] = defaultdict(float)
    previous_end = None
    for index, launch in enumerate(launches):
        start = launch.process_start_s
        if previous_end is not None:
            parts[DOWNTIME] += max(0.0, start - previous_end)
            # One process may hold several launches.
            start = max(start, previous_end)
        before_loop = max(0.0, launch.loop_start_s - start)
        for cause, seconds in launch.paused_before_loop_s.items():
            parts[cause] += min(seconds, before_loop)
            before_loop -= min(seconds, before_loop)
        parts[STARTUP] += before_loop

        resumed = [int(later.steps[0]) for later in launches[index + 1 :] if later.steps.size]
        for cause, seconds in _loop_parts(launch, min(resumed, default=None)).items():
            parts[cause] += seconds
        previous_end = launch.end_s

    wall = sum(parts.values())
    if wall <= 0:
        return None
    return Goodput(
        ratio=parts[USEFUL] / wall,
        wall_seconds=wall,
        useful_seconds=parts[USEFUL],
        lost_seconds={cause: parts[cause] for cause in CAUSES if parts[cause] > 0},
    )


def _loop_parts(launch: Timeline, resumed_at: int | None) -> dict[str, float]:
    usual_s = np.nan_to_num(robust.median(launch.iteration_s[~launch.warm_up]), nan=np.inf)
    warming = np.where(launch.warm_up, np.maximum(launch.iteration_s - usual_s, 0.0), 0.0)
    step = launch.iteration_s - warming
    kept = launch.steps < (np.inf if resumed_at is None else resumed_at)
    loading = np.minimum(launch.dataloading_s, step)
    straggling = np.minimum(launch.straggling_s, step - loading)
    parts = {
        USEFUL: float((step - loading - straggling)[kept].sum()),
        DATALOADING: float(loading[kept].sum()),
        STRAGGLERS: float(straggling[kept].sum()),
        REPEATED_STEPS: float(step[~kept].sum()),
        VALIDATION: launch.validation_s,
        CHECKPOINTS: launch.checkpoints_s,
    }
    # These happen once, so steps that are not in the input get no share of them.
    once = {STARTUP: float(warming.sum()), COMPILE: launch.compile_s}
    loop_s = max(0.0, launch.end_s - launch.loop_start_s - sum(once.values()))
    parts[OTHER] = max(0.0, loop_s - launch.unrecorded_s - sum(parts.values()))
    # Steps that are not in the input are taken to have gone like the rest.
    recorded_s = sum(parts.values())
    scale = loop_s / recorded_s if recorded_s else 0.0
    return once | {cause: parts[cause] * scale for cause in parts}
