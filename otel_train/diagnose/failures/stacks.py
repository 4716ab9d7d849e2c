"""Shortens the stacks of a hang, and joins those that are alike."""

from collections import defaultdict

from otel_train.diagnose import wording
from otel_train.diagnose.failures.alarms import Alarm
from otel_train.diagnose.failures.blame import Hang

LINES = 8
MOST_GROUPS = 4


def innermost(stack: str) -> str:
    """Return the end of the first thread's stack, which is the one that trains."""
    return "\n".join(stack.split("\nThread ")[0].rstrip().splitlines()[-LINES:])


def grouped(hang: Hang, alarms: list[Alarm]) -> str:
    """Show each stack once with its ranks: the culprits' first, and then the rarest."""
    alike: dict[tuple[bool, str], list[int]] = defaultdict(list)
    stacks = {alarm.rank: alarm.stack for alarm in alarms}
    stacks |= {each.rank: each.stack for each in hang.culprits if each.stack}
    for culprit in (each for each in hang.culprits if each.worker_stack):
        alike[True, innermost(culprit.worker_stack or "")].append(culprit.rank)
    for rank, stack in stacks.items():
        alike[False, innermost(stack)].append(rank)
    blamed = {each.rank for each in hang.culprits}
    groups = sorted(alike.items(), key=lambda item: (blamed.isdisjoint(item[1]), len(item[1])))
    parts = []
    for (in_worker, stack), ranks in groups[:MOST_GROUPS]:
        whose = f"{'a child process of ' * in_worker}{wording.ranks(ranks)}"
        parts.append(f"The stack of {whose}:\n{stack}")
    if rest := [rank for _, ranks in groups[MOST_GROUPS:] for rank in ranks]:
        parts.append(f"The stacks of {wording.ranks(rest)} are in their journals.")
    return "\n".join(parts)
