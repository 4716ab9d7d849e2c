"""Finds this process's script and working folder, which give a run its default name and place."""

import multiprocessing
import os
import sys
import traceback
from pathlib import Path

_PACKAGES = ("site-packages", "dist-packages", "otel_train")

_sent_file: str | None = None
_imported_in = os.getpid()


def in_ray_worker() -> bool:
    """Whether Ray runs this process. Its script and folder are then Ray's, and Ray will kill it."""
    return "ray" in sys.modules and sys.argv[:1] != [] and sys.argv[0].endswith("default_worker.py")


def may_end_abruptly() -> bool:
    """Whether no exit handler may run: a child of a bare `os.fork` leaves through `os._exit`."""
    parent = multiprocessing.parent_process()
    of_multiprocessing = parent is not None and parent.pid == os.getppid()
    return (os.getpid() != _imported_in and not of_multiprocessing) or in_ray_worker()


def note_function(function: object) -> None:
    """Remember the file of a function to trace. A worker may have no more of the user's script."""
    global _sent_file
    _sent_file = getattr(getattr(function, "__code__", None), "co_filename", None)


def script_name() -> str:
    script = Path(sys.argv[0] if sys.argv else "")
    if in_ray_worker():
        script = Path(_sent_file or _innermost_file() or script)
    name = script.parent.name if script.stem == "__main__" else script.stem
    return name if name and not name.startswith("-") else "python"


def working_folder() -> Path:
    if not in_ray_worker():
        return Path.cwd()
    import psutil

    # The raylet is still where `ray.init` or `ray start` was called.
    return Path(psutil.Process(os.getppid()).cwd())


def _innermost_file() -> str | None:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return next((file for file in files if not set(_PACKAGES) & set(Path(file).parts)), None)
