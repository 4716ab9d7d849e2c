"""What a process runs with: versions, the processor and the git commit. No command or variable."""

import contextlib
import platform
import re
import subprocess
import sys
from pathlib import Path

from otel_train import schema

_GIT_S = 2.0


def describe() -> dict[str, str]:
    """It starts git, so it is for a background thread."""
    versions = {
        name: vars(sys.modules[name]).get("__version__")
        for name in schema.VERSIONED
        if name in sys.modules
    }
    versions["cuda"] = getattr(sys.modules.get("torch.version"), "cuda", None)
    found = {f"{schema.VERSION_PREFIX}{name}": each for name, each in versions.items()}
    found |= {schema.PYTHON_VERSION: platform.python_version(), schema.CPU_MODEL: _processor()}
    found[schema.GIT_COMMIT] = _commit()
    return {key: str(value) for key, value in found.items() if value}


def _processor() -> str | None:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as file:
        if found := re.search(r"model name\s*: (.+)", file.read(4096)):
            return found[1]
    return platform.machine()


def _commit() -> str | None:
    """That of the script's repository, or of the working folder's if the script is installed."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "x").absolute()
    folder = None if "site-packages" in script.parts else script.parent
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "rev-parse", "--verify", "HEAD"]
        answer = subprocess.run(
            command,
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=_GIT_S,
            stdin=subprocess.DEVNULL,
        )
        return answer.stdout.strip() if answer.returncode == 0 else None
    return None
