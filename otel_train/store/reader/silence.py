"""Finds the ranks that have stopped writing without shutting down, whatever their clocks say."""

import sys
import time

from otel_train.base import schema
from otel_train.diagnose import wording
from otel_train.diagnose.failures.progress import FAILED, HEARTBEAT_S, IDLE, RUNNING, SILENT_S
from otel_train.sensors import processes
from otel_train.store.reader.collect import RankInput
from otel_train.store.reader.growth import Growth

AHEAD_S = 2.0
LONG_AGO_S, WORST_CLOCK_S = 120.0, 2 * 86_400.0
GLANCE_S = 2 * HEARTBEAT_S
MOST_STACKS = 2
_POLL_S = 0.25


def mark_ended(inputs: list[RankInput]) -> None:
    """Take the ranks of a launch that another has followed."""
    for each in expected(inputs):
        each.silent = True


def mark_silent(launch_id: str, inputs: list[RankInput], growth: Growth | None) -> None:
    """Take the ranks of the last launch. Where no clock can be trusted, watch the input."""
    a_peer_failed = any(each.state == FAILED for each in inputs)
    watch_s, doubted = 0.0, []
    for each in expected(inputs):
        each.exists = processes.exists(each.setting(schema.PROCESS_PID, -1), each.mark or "")
        # Each of the two clocks may be wrong: the rank's, and the disk's.
        ages_s = [(growth.began_s if growth else time.time()) - each.written_ns / 1e9]
        ages_s += [growth.age_s((launch_id, each.rank))] if growth else []
        late = not (growth and growth.only_journals)
        if (its_s := doubt_s(each, ages_s, a_peer_failed=a_peer_failed, late=late)) is not None:
            doubted.append(each)
            watch_s = max(watch_s, its_s)
    writing = _watch(launch_id, {each.rank for each in doubted}, growth, watch_s)
    for each in doubted:
        each.silent = each.rank not in writing
    read_stacks(inputs)


def doubt_s(
    each: RankInput, ages_s: list[float], *, a_peer_failed: bool, late: bool = False
) -> float | None:
    """Return how long to wait for a rank to write, or None if it surely lives. `ages_s` are those
    of its last words, first by its own clock. `late` input comes through a Collector."""
    fresh = min(ages_s) >= -AHEAD_S and max(ages_s) <= SILENT_S
    if fresh and (each.exists or (each.exists is None and not a_peer_failed)):
        return None
    if each.exists is False:
        # A Collector may not have written the rank's last words yet.
        return late * min(SILENT_S - ages_s[0], SILENT_S)
    if min(ages_s) <= (SILENT_S if each.exists else LONG_AGO_S):
        return SILENT_S
    if not each.exists and min(ages_s) <= WORST_CLOCK_S:
        return GLANCE_S  # Our own clock may be the wrong one.
    return 0.0


def read_stacks(inputs: list[RankInput]) -> None:
    """Look from outside at a few ranks of this machine that should have spoken, and have not."""
    if not any(each.alarms for each in inputs):
        inputs = [each for each in inputs if each.silent]
    for each in [each for each in inputs if each.exists and not each.alarms][:MOST_STACKS]:
        each.stack = processes.stack_of(each.setting(schema.PROCESS_PID, -1))


def expected(inputs: list[RankInput]) -> list[RankInput]:
    """Return the ranks that must go on writing. A single process does not between its loops."""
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
