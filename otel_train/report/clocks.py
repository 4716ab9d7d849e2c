"""Estimates how far each host's clock is ahead: the ranks of a launch start at about one moment."""

import statistics
from collections import defaultdict

from otel_train.report.collect import RankInput

NEGLIGIBLE_S = 3.0
"""A launcher can take this long to start all ranks."""


def offsets_s(launches: list[list[RankInput]]) -> dict[str, float]:
    """Return the seconds by host. A host that is in several launches ties their clocks together."""
    offsets: dict[str, float] = {}
    starts = [_starts_s(inputs) for inputs in launches]
    while starts:
        launch = max(starts, key=lambda each: (len(each.keys() & offsets.keys()), len(each)))
        starts.remove(launch)
        known = [start_s - offsets[host] for host, start_s in launch.items() if host in offsets]
        true_s = statistics.median_low(known or launch.values())
        for host, start_s in launch.items():
            offsets.setdefault(
                host, start_s - true_s if abs(start_s - true_s) > NEGLIGIBLE_S else 0
            )
    return offsets


def _starts_s(inputs: list[RankInput]) -> dict[str, float]:
    by_host = defaultdict(list)
    for each in inputs:
        by_host[each.host].append(each.start_ns / 1e9)
    return {host: min(starts_s) for host, starts_s in by_host.items()}
