"""Holds what the hooks have seen in an inspected step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from otel_train.sensors.cuda import Mark
from otel_train.sensors.places import Place

OUTSIDE = -1
"""In place of a call or an owner: code outside all modules."""
FORWARD, BACKWARD, RECOMPUTING = range(3)
"""The modes in which a module can run."""

# The kinds of hooks
FORWARD_HOOK, BACKWARD_HOOK, GRADIENT_HOOK = "forward", "backward", "gradient"
UPDATE_HOOK = "post-accumulate"
PARALLEL_HOOK = "sharding"
"""A hook with which FSDP or its like gathers weights, and reduces gradients."""

Change = tuple[int, int, int, int, int, int, Mark | None]
"""From here on, the time belongs to another call. The fields are that call, the phase's place in
`phases`, the mode, autograd's sequence number, when our own work on it began and ended, and the
GPU's mark. It is a plain tuple, which the garbage collector soon stops following."""


@dataclass(slots=True)
class Owner:
    """Time belongs to a module or to a hook."""

    label: str
    """A module's name in its model, or a hook's function."""
    kind: str
    """A module's class, or the kind of a hook."""
    root: int
    """The outermost module around it, or itself."""
    caller: int
    """The owner that first called it."""
    code: Place | None = None
    """Where its function begins, unless that is torch's own."""
    is_hook: bool = False
    calls: int = 0
    untimed_calls: int = 0
    """The calls whose time has gone to their caller."""
    untimed_passes: int = 0
    """The calls as an outermost module in which nothing was timed."""
    called_from: Place | None = None
    """The line that calls it again and again."""


@dataclass(slots=True)
class Inspected:
    """The training thread fills this, and the worker works out the times."""

    owners: list[Owner] = field(default_factory=list)
    calls: list[tuple[int, int]] = field(default_factory=list)
    """Each timed call's owner, and the call that it is in."""
    changes: list[Change] = field(default_factory=list)
    phases: list[Any] = field(default_factory=list)
    """The records of the forward and backward passes."""
    skipped: set[str] = field(default_factory=set)
    """Why a part was not measured. `base/skips.py` has the reasons."""
    setup: Callable[[], dict[str, Any]] = dict
    """Returns the facts about the set-up, once their values have come from the device."""
