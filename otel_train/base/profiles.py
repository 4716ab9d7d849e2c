"""What somebody asks of a profile, from the command, a setting or the script."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

STEPS, MOST_STEPS = 3, 20
"""The profiler keeps all events in memory until it stops."""
RANKS = 8
"""By default, this many of the first ranks are profiled."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Plan:
    """Without `at_step` or `at_update`, the profile begins with the next step."""

    steps: int = STEPS
    ranks: tuple[int, ...] | None = None
    at_step: int | None = None
    at_update: int | None = None
    """The updates before it in this launch. Unlike the step, that count never goes back."""

    def ranks_of(self, world_size: int) -> list[int]:
        return [rank for rank in self.ranks or range(RANKS) if rank < world_size]


def check_steps(value: Any) -> int:
    if not (str(value).strip().isdecimal() and 1 <= int(value) <= MOST_STEPS):
        raise ValueError(f"must be a whole number from 1 to {MOST_STEPS}")
    return int(value)


def check_ranks(value: Any) -> tuple[int, ...]:
    """Take a number, several numbers, or a text such as `0,4-7`."""
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    text = ",".join(map(str, value)) if is_list else str(value)
    ranks: set[int] = set()
    for part in re.split(r"\s*,\s*|\s+", text.strip("[](), ")):
        found = re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", part)
        if not found or not (named := range(int(found[1]), int(found[2] or found[1]) + 1)):
            raise ValueError("must be ranks, such as 0 or 0,4-7")
        ranks.update(named)
    return tuple(sorted(ranks))


def check_range(value: Any) -> range:
    """Take the first step, or `A:B` for the steps from A until before B."""
    text = f"{value.start}:{value.stop}" if isinstance(value, range) else str(value)
    if found := re.fullmatch(r"(\d{1,15})(?::(\d{1,15}))?", text.replace(" ", "")):
        steps = range(int(found[1]), int(found[2] or int(found[1]) + STEPS))
        if 1 <= len(steps) <= MOST_STEPS:
            return steps
    raise ValueError(f"must be a step, or up to {MOST_STEPS} steps as in 100:105")
