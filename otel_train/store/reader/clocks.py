"""Estimates how far each host's clock is ahead: a launch's ranks end their first step together."""

import statistics

from otel_train.base.phases import PAUSES, STEP_PHASES
from otel_train.diagnose.failures.progress import CLOCKS_S
from otel_train.diagnose.table import rows
from otel_train.store.reader.collect import RankInput

_TIMES = [*STEP_PHASES, *PAUSES, rows.STARTUP, rows.OUTSIDE, rows.COMPILE_OUTSIDE]


def offsets_s(launches: list[list[RankInput]]) -> dict[str, float]:
    """Return the seconds by host. A host that is in several launches ties their clocks together."""
    offsets: dict[str, float] = {}
    moments = [_one_moment_s(inputs) for inputs in launches]
    while moments:
        launch = max(moments, key=lambda each: (len(each.keys() & offsets.keys()), len(each)))
        moments.remove(launch)
        known = [time_s - offsets[host] for host, time_s in launch.items() if host in offsets]
        true_s = statistics.median_low(known or launch.values())
        for host, time_s in launch.items():
            offsets.setdefault(host, time_s - true_s if abs(time_s - true_s) > CLOCKS_S else 0)
    return offsets


def _one_moment_s(inputs: list[RankInput]) -> dict[str, float]:
    """If the first step is not in every host's input, take the start of the processes."""
    by_host = {each.host: each for each in inputs}
    ends = {host: _first_step(each) for host, each in by_host.items()}
    if len({end and end[0] for end in ends.values()}) == 1 and all(ends.values()):
        return {host: end[1] for host, end in ends.items() if end}
    return {host: each.start_ns / 1e9 for host, each in by_host.items()}


def _first_step(each: RankInput) -> tuple[float, float] | None:
    """Return its number and its end."""
    for piece in each.rows.read(_TIMES) if each.rows else ():
        if each.rows and piece.size:
            return float(piece[1, 0]), each.rows.start_ns / 1e9 + float(piece[2:, 0].sum())
    return None
