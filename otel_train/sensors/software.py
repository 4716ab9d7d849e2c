"""A run records its versions, processor, arguments and state in git, but no variable."""

import contextlib
import platform
import re
import sys
from importlib import metadata
from pathlib import Path

from otel_train.base import origin, schema, text
from otel_train.sensors import git
from otel_train.sensors.disk import Lookup

_PATIENCE_S = 0.5
"""We wait this long for the repository's disk, and the spans wait meanwhile."""


def describe() -> dict[str, str]:
    """Return resource attributes. This reads files, so call it in a background thread."""
    versions = {
        name: vars(sys.modules[name]).get("__version__")
        for name in schema.VERSIONED
        if name in sys.modules
    }
    versions["cuda"] = getattr(sys.modules.get("torch.version"), "cuda", None)
    found = {f"{schema.VERSION_PREFIX}{name}": each for name, each in versions.items()}
    found |= {schema.PYTHON_VERSION: platform.python_version(), schema.CPU_MODEL: _processor()}
    if sys.argv and not origin.in_ray_worker():
        found[schema.ARGUMENTS] = text.command_line([Path(sys.argv[0]).name, *sys.argv[1:]])
    commit = Lookup(lambda: git.commit(_folder()))
    changes = Lookup(lambda: git.changes(_folder(), _PATIENCE_S))
    found[schema.GIT_COMMIT] = commit.result(_PATIENCE_S)
    found[schema.GIT_CHANGES] = changes.result(_PATIENCE_S)
    return {key: text.storable(str(value)) for key, value in found.items() if value}


def own_version() -> str:
    try:
        return metadata.version("otel-train")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _processor() -> str | None:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as file:
        if found := re.search(r"model name\s*: (.+)", file.read(4096)):
            return found[1]
    return platform.machine()


def _folder() -> Path:
    """Return the script's folder, or the working one if the script is installed."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "x").absolute()
    return Path.cwd() if "site-packages" in script.parts else script.parent
