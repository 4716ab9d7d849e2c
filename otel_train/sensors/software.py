"""A run records its versions, processor and git commit, but no command line or variable."""

import contextlib
import platform
import re
import sys
from pathlib import Path

from otel_train.base import schema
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
    found[schema.GIT_COMMIT] = Lookup(_commit).result(_PATIENCE_S)
    return {key: str(value) for key, value in found.items() if value}


def _processor() -> str | None:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as file:
        if found := re.search(r"model name\s*: (.+)", file.read(4096)):
            return found[1]
    return platform.machine()


def _commit() -> str | None:
    """Return the commit of the script's folder, or of the working one if it is installed."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "x").absolute()
    folder = Path.cwd() if "site-packages" in script.parts else script.parent
    # The user's program would hear of git as our child process, and to import dulwich would cost
    # each rank 0.2 s of CPU.
    with contextlib.suppress(OSError, StopIteration, ValueError):
        git = next(found for each in (folder, *folder.parents) if (found := each / ".git").exists())
        if git.is_file():
            git = git.parent / _text(git).removeprefix("gitdir: ")
        head = _text(git / "HEAD")
        if head.startswith("ref: "):
            shared = git / _text(git / "commondir") if (git / "commondir").exists() else git
            head = _target(shared, head.removeprefix("ref: "))
        return head if re.fullmatch("[0-9a-f]{40,64}", head) else None
    return None


def _target(git: Path, branch: str) -> str:
    if (git / branch).exists():
        return _text(git / branch)
    packed = (line.partition(" ") for line in _text(git / "packed-refs").splitlines())
    return next(commit for commit, _, name in packed if name == branch)


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8").strip()
