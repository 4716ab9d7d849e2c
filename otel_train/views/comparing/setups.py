"""What a launch ran on and with, for telling two runs apart."""

import re
from typing import NamedTuple

from otel_train.base import schema
from otel_train.diagnose import wording
from otel_train.store.reader.launch import Launch
from otel_train.views.figures.step_setup import step_setup

UNKNOWN = "unknown"
_ARGUMENTS = "arguments"
_LABELS = {
    schema.GIT_COMMIT: "git commit",
    schema.GIT_CHANGES: "uncommitted changes",
    schema.ARGUMENTS: _ARGUMENTS,
    schema.PYTHON_VERSION: "Python",
    **{f"{schema.VERSION_PREFIX}{name}": name for name in ("cuda", *schema.VERSIONED)},
    schema.GPU_NAME: "GPU",
    schema.CPU_MODEL: "CPU",
}
_BEFORE_AN_OPTION = re.compile(r" (?=--?[A-Za-z]|[\w.+]+=)")


class Setups(NamedTuple):
    differences: dict[str, tuple[str, str]]
    """Each label's two values, where they differ."""
    same: list[str]


def compare(before: Launch, after: Launch) -> Setups:
    """A value that one launch lacks is a difference too, unless it recorded no set-up at all."""
    a, b = _setup(before), _setup(after)
    comparable = all(_LABELS[schema.PYTHON_VERSION] in each for each in (a, b))
    labels = [label for label in a | b if comparable or (label in a and label in b)]
    pairs = {label: (a.get(label, UNKNOWN), b.get(label, UNKNOWN)) for label in labels}
    # Only inspected steps show these, and a short run has none.
    a_steps, b_steps = step_setup(before.table), step_setup(after.table)
    pairs |= {label: (text, b_steps[label]) for label, text in a_steps.items() if label in b_steps}
    differences = {label: pair for label, pair in pairs.items() if pair[0] != pair[1]}
    if _ARGUMENTS in differences and _ARGUMENTS in a and _ARGUMENTS in b:
        differences[_ARGUMENTS] = _without_shared(*differences[_ARGUMENTS])
    return Setups(differences, [label for label in pairs if label not in differences])


def _without_shared(before: str, after: str) -> tuple[str, str]:
    """Leave out the options that both command lines have, unless only their order differs."""
    a, b = map(_BEFORE_AN_OPTION.split, (before, after))
    old, new = (" ".join(x for x in own if x not in other) for own, other in ((a, b), (b, a)))
    return (old or "-", new or "-") if old or new else (before, after)


def _setup(launch: Launch) -> dict[str, str]:
    setup = {"world size": str(launch.world_size), "hosts": wording.hosts(launch.table.ranks.hosts)}
    for key, label in _LABELS.items():
        if values := {str(each[key]) for each in launch.resources if key in each}:
            setup[label] = wording.hosts(values)
    return setup
