"""Estimates how far each host's clock is ahead: a launch's ranks end their first step together."""

import statistics

from otel_train.diagnose.failures.progress import CLOCKS_S
from otel_train.store.reader.collect import RankInput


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
    """Return each host's time at the end of the first step, or else at the start of a process."""
    by_host = {each.host: each for each in inputs}
    stored = {host: each.rows for host, each in by_host.items() if each.rows}
    first_steps = {each.first_step for each in stored.values()}
    if len(first_steps) == 1 and None not in first_steps:
        return {host: each.first_step_end_s for host, each in stored.items()}
    return {host: each.start_ns / 1e9 for host, each in by_host.items()}
