"""What a launch ran on and with, for telling two runs apart."""

from otel_train.base import schema
from otel_train.diagnose import wording
from otel_train.store.reader.launch import Launch

UNKNOWN = "unknown"
_LABELS = {
    schema.GIT_COMMIT: "git commit",
    schema.PYTHON_VERSION: "Python",
    **{f"{schema.VERSION_PREFIX}{name}": name for name in ("cuda", *schema.VERSIONED)},
    schema.GPU_NAME: "GPU",
    schema.CPU_MODEL: "CPU",
}


def differences(before: Launch, after: Launch) -> dict[str, tuple[str, str]]:
    """What only one of them has recorded counts, unless the other's version recorded none of it."""
    a, b = _setup(before), _setup(after)
    comparable = "Python" in a and "Python" in b
    labels = [label for label in a | b if comparable or (label in a and label in b)]
    pairs = {label: (a.get(label, UNKNOWN), b.get(label, UNKNOWN)) for label in labels}
    return {label: pair for label, pair in pairs.items() if pair[0] != pair[1]}


def _setup(launch: Launch) -> dict[str, str]:
    setup = {"world size": str(launch.world_size), "hosts": wording.hosts(launch.table.ranks.hosts)}
    for key, label in _LABELS.items():
        if values := {str(each[key]) for each in launch.resources if key in each}:
            setup[label] = wording.hosts(values)
    return setup
