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
    """Return each label's two values, where they differ.

    A value that one launch lacks is a difference too, unless that launch recorded no set-up at all.
    """
    a, b = _setup(before), _setup(after)
    comparable = all(_LABELS[schema.PYTHON_VERSION] in each for each in (a, b))
    labels = [label for label in a | b if comparable or (label in a and label in b)]
    pairs = {label: (a.get(label, UNKNOWN), b.get(label, UNKNOWN)) for label in labels}
    return {label: pair for label, pair in pairs.items() if pair[0] != pair[1]}


def _setup(launch: Launch) -> dict[str, str]:
    setup = {"world size": str(launch.world_size), "hosts": wording.hosts(launch.table.ranks.hosts)}
    for key, label in _LABELS.items():
        if values := {str(each[key]) for each in launch.resources if key in each}:
            setup[label] = wording.hosts(values)
    return setup
