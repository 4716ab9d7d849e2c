"""Splits a run's wall time into useful steps and what was lost, by cause."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from otel_train.base import schema
from otel_train.base.phases import PAUSES, PHASES, SPARSE_PHASES, STEP_PHASES
from otel_train.diagnose.table import losses, rows
from otel_train.diagnose.table.table import StepTable

USEFUL = "useful"
STARTUP = "startup"
DOWNTIME = "downtime"
REPEATED = losses.REPEATED_STEPS.removeprefix(losses.PREFIX)
OTHER = "other"

_PARTS = {name: PHASES[name].lost_to or name for name in PAUSES} | {rows.OUTSIDE: OTHER}
_PARTS_ONCE = {
    rows.STARTUP: STARTUP,
    schema.COMPILE: "compile",
    rows.COMPILE_OUTSIDE: "compile",
    rows.IDLE: "idle",
}
"""Steps that are missing from the input are not assumed to have had these losses too."""


@dataclass(frozen=True, slots=True)
class Goodput:
    ratio: float
    wall_seconds: float
    useful_seconds: float
    lost_seconds: dict[str, float]
    """The lost time for each cause that cost any. With the useful time it makes the wall time."""


@dataclass(frozen=True, slots=True)
class LaunchTime:
    """A launch's time as one of its ranks spent it, so that no second counts twice."""

    start_s: float
    """Unix time."""
    end_s: float
    parts: dict[str, float]


def launch_time(table: StepTable, first_step: float = np.inf) -> LaunchTime:
    """Split the time of a launch that began at `first_step`, which the table may no longer have."""
    row = _reference_rank(table)
    start_s, end_s = float(table.starts_s[row]), float(table.ends_s[row])
    if not table.steps:
        return LaunchTime(start_s, end_s, {STARTUP: end_s - start_s})
    once: dict[str, float] = defaultdict(float)
    parts = _step_parts(table, row, once)
    before_loop = np.nansum(table.first.total((rows.STARTUP, rows.COMPILE_OUTSIDE, *_PARTS)), 1)
    for name, part in _PARTS_ONCE.items():
        once[part] += float(table.sums(name)[row])
    for name, part in _PARTS.items():
        once[part] += (early_s := float(np.nansum(table.first[name][row])))
        parts[part] += float(table.sums(name)[row]) - early_s

    loop_s = max(0.0, end_s - start_s - sum(once.values()))
    if (missing_steps := float(table.first_steps[row] - first_step)) > 0:
        spanned = max(1, int(table.last_steps[row] - table.first_steps[row]) + 1)
        missing_s = min(missing_steps * loop_s / spanned, once[STARTUP])
        loop_s, once[STARTUP] = loop_s + missing_s, once[STARTUP] - missing_s
    # Steps that are not in the input are taken to have gone like the rest.
    scale = loop_s / (sum(parts.values()) or 1.0)
    # Another rank may have gone on for longer; only its own clock can say by how much.
    looped = table.ends_s - table.starts_s - before_loop
    longer_s = max(0.0, float(looped[table.recorded].max() - looped[row]))
    once[OTHER] += longer_s
    total = {part: once[part] + parts[part] * scale for part in [*once | parts]}
    return LaunchTime(start_s, end_s + longer_s, total)


def account(launches: list[LaunchTime]) -> Goodput | None:
    """Return the goodput of launches given in order of time; None if no time passed."""
    parts: dict[str, float] = Counter()  # type: ignore[assignment]
    for previous, launch in zip([None, *launches], launches, strict=False):
        parts.update(launch.parts)
        apart_s = launch.start_s - previous.end_s if previous else 0.0
        parts[DOWNTIME] += max(0.0, apart_s)
        # One process may hold several launches.
        parts[STARTUP] -= min(max(0.0, -apart_s), launch.parts[STARTUP])
    wall_s = sum(parts.values())
    if not wall_s > 0:
        return None
    useful_s = parts.pop(USEFUL, 0.0)
    rounding_s = min(1e-5, wall_s / 1e6)  # The table's numbers have seven digits.
    lost = {part: seconds for part, seconds in parts.items() if seconds > rounding_s}
    return Goodput(useful_s / wall_s, wall_s, useful_s, lost)


def _reference_rank(table: StepTable) -> int:
    """The rank that paused longest: the others sit out its checkpoints inside their steps."""
    # A live run's ranks are a few steps apart, which should not decide it.
    enough = (table.steps_by_rank >= 0.9 * table.steps_by_rank.max()) & ~np.isnan(table.ends_s)
    return int(np.where(enough, sum(map(table.sums, PAUSES)), -1).argmax())


def _step_parts(table: StepTable, row: int, once: dict[str, float]) -> dict[str, float]:
    """Split one rank's steps. What warm-up takes beyond the usual goes to `once`, as start-up."""
    warm_up, stalled_s = table.warm_up, float(table.stalled_s()[row])
    warm = np.maximum(
        warm_up.total(STEP_PHASES) - warm_up.total((schema.COMPILE, *SPARSE_PHASES)), 0
    )
    warming = np.maximum(warm - table.usual_s(row), 0)
    once[STARTUP] += float(np.nansum(warming[row]))
    spent = defaultdict(float, {name: float(sums[row]) for name, sums in table.timed.items()})
    for name, seconds in losses.split(warm_up, table.repeated_from, warming).items():
        spent[name] += float(np.nansum(seconds[row]))
    spent[losses.USEFUL] -= stalled_s
    spent[losses.STALLS] = stalled_s
    spent[losses.SLOWDOWNS] = slowed_s = min(_slowed_s(table), max(0.0, spent[losses.USEFUL]))
    spent[losses.USEFUL] -= slowed_s
    named = {name: name.removeprefix(losses.PREFIX) for name in spent}
    return defaultdict(float, {part: spent[name] for name, part in named.items() if part != name})


def _slowed_s(table: StepTable) -> float:
    """Return what slow spells have added to the phases that count as useful."""
    seconds = 0.0
    for spell in table.spells(np.arange(len(table.recorded))):
        grown = {name: max(0.0, each) for name, each in spell.grown_s.items()}
        useful_s = sum(each for name, each in grown.items() if not PHASES[name].lost_to)
        extra_s = float(spell.extra_s.sum()) * table.steps_per_column
        seconds += extra_s * useful_s / max(sum(grown.values()), 1e-9)
    return seconds
