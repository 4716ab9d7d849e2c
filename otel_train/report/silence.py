"""Finds the ranks that have stopped writing without shutting down, whatever their clocks say."""

import sys
import time

from otel_train import schema
from otel_train.diagnose import wording
from otel_train.diagnose.progress import FAILED, HEARTBEAT_S, IDLE, RUNNING, SILENT_S
from otel_train.otlp.growth import Growth
from otel_train.report.collect import RankInput
from otel_train.sensors import processes

AHEAD_S = 2.0
LONG_AGO_S, WORST_CLOCK_S = 120.0, 2 * 86_400.0
GLANCE_S = 2 * HEARTBEAT_S
MOST_STACKS = 2
_POLL_S = 0.25


def mark_ended(inputs: list[RankInput]) -> None:
    """Take the ranks of a launch that another has followed."""
    for each in _open(inputs):
        each.silent = True


def mark_silent(launch_id: str, inputs: list[RankInput], growth: Growth | None) -> None:
    """Take the ranks of the last launch. Where no clock can be trusted, watch the input."""
    a_peer_failed = any(each.state == FAILED for each in inputs)
    watch_s, doubted = 0.0, []
    for each in _open(inputs):
        each.exists = processes.exists(each.setting(schema.PROCESS_PID, -1), each.mark or "")
        # Each of the two clocks may be wrong: the rank's, and the disk's.
        ages_s = [(growth.began_s if growth else time.time()) - each.written_ns / 1e9]
        ages_s += [growth.age_s((launch_id, each.rank))] if growth else []
        fresh = min(ages_s) >= -AHEAD_S and max(ages_s) <= SILENT_S
        if fresh and (each.exists or (each.exists is None and not a_peer_failed)):
            continue
        doubted.append(each)
        if each.exists is False:
            # A Collector may not have written the rank's last words yet.
            late = not (growth and growth.only_journals)
            watch_s = max(watch_s, late * min(SILENT_S - ages_s[0], SILENT_S))
        elif min(ages_s) <= (SILENT_S if each.exists else LONG_AGO_S):
            watch_s = SILENT_S
        elif not each.exists and min(ages_s) <= WORST_CLOCK_S:
            watch_s = max(watch_s, GLANCE_S)  # Our own clock may be the wrong one.
    writing = _watch(launch_id, {each.rank for each in doubted}, growth, watch_s)
    for each in doubted:
        each.silent = each.rank not in writing
    if not any(each.alarms for each in inputs):
        inputs = [each for each in inputs if each.silent]
    for each in [each for each in inputs if each.exists and not each.alarms][:MOST_STACKS]:
        each.stack = processes.stack_of(each.setting(schema.PROCESS_PID, -1))


def _open(inputs: list[RankInput]) -> list[RankInput]:
    """A single process gives no signs of life between its loops."""
    with_peers = inputs[0].setting(schema.WORLD_SIZE, 1) > 1
    return [each for each in inputs if each.state == RUNNING or (each.state == IDLE and with_peers)]


def _watch(launch_id: str, ranks: set[int], growth: Growth | None, watch_s: float) -> set[int]:
    """Return the ranks that have written since the input was read, or do so within that time."""
    told = False
    while ranks and growth is not None:
        writing = {rank for launch, rank in growth.writers() if launch == launch_id}
        if ranks <= writing or (left_s := growth.began_s + watch_s - time.time()) <= 0:
            return writing
        if not told:
            subject = wording.ranks(ranks - writing)
            print(
                f"Waiting up to {left_s:.0f} s for a sign of life from {subject}", file=sys.stderr
            )
            told = True
        time.sleep(_POLL_S)
    return set()
