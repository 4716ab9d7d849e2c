"""Stores the profiler's traces with their run, within a limit of size."""

import contextlib
import errno
import gzip
from collections.abc import Iterator
from pathlib import Path

FOLDER = "profiles"
"""In a run's folder. It has a folder for each profile, named after its first step."""
_PIECE_BYTES = 1 << 20


def trace_path(run: Path, first_step: int, rank: int) -> Path:
    return run / FOLDER / str(first_step) / f"rank-{rank}.pt.trace.json.gz"


def pack(source: Path, partial: Path, target: Path, most_bytes: float) -> Iterator[None]:
    """Gzip a trace, and yield after each piece. It becomes `target` once it is whole."""
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        with source.open("rb") as plain, partial.open("wb") as file:
            with gzip.GzipFile(target.name, "wb", 2, file) as packed:
                while file.tell() <= most_bytes and (piece := plain.read(_PIECE_BYTES)):
                    packed.write(piece)
                    yield
            if file.tell() > most_bytes:
                raise OSError(errno.EFBIG, "over max_profile_mb. Ask for fewer steps or ranks")
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def remove_oldest(newest: Path, most_bytes: float) -> None:
    """Remove whole profiles beside the folder `newest`, until all fit. Other ranks do so too."""
    with contextlib.suppress(OSError):
        folders = (each for each in newest.parent.iterdir() if each.name.isdecimal())
        used = 0
        for folder in sorted(folders, key=lambda each: (each != newest, -each.stat().st_mtime)):
            files = list(folder.glob("rank-*.pt.trace.json.gz"))
            used += sum(each.stat().st_size for each in files)
            if used > most_bytes and folder != newest:
                for each in files:
                    each.unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    folder.rmdir()
