"""Keeps what `runs` has worked out about runs that have ended, in the user's own cache folder."""

import contextlib
import functools
import hashlib
import json
import os
import socket
from pathlib import Path
from typing import Any

from otel_train.sensors import processes

Entries = dict[str, dict[str, Any]]


class Cache:
    """One file for each listed folder and machine. Its entries are named by `journals_key`.

    The file's first line is a digest of the rest, of our source files and of this boot, on which it
    depends whether a rank's process is known to be gone. So a damaged file, or one that other code
    has written, is empty. A cache that cannot be read or written only costs time.
    """

    def __init__(self, listed: Path) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        name = _digest(socket.gethostname(), os.path.realpath(listed))
        self._file = Path(home, "otel-train", "runs", name)
        sources = sorted(Path(__file__).parents[2].rglob("*.py"))
        boot = processes.mark(os.getpid()).partition(" ")[0]
        self._code = _digest(boot, [_version(each) for each in sources])

    def read(self) -> Entries:
        with contextlib.suppress(OSError, ValueError):
            if self._file.stat().st_uid == os.getuid():
                digest, _, text = self._file.read_text(encoding="ascii").partition("\n")
                return dict(json.loads(text)) if digest == _digest(self._code, text) else {}
        return {}

    def write(self, entries: Entries) -> None:
        if not self._file.is_absolute():  # The user has no home.
            return
        text = json.dumps(entries)
        with contextlib.suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            # In place: the digest makes a reader ignore a file that is half written.
            with open(self._file, "w", opener=functools.partial(os.open, mode=0o600)) as file:
                file.write(f"{_digest(self._code, text)}\n{text}")


def journals_key(journals: list[Path]) -> str | None:
    """Return a key that changes with any file in these folders; None if one cannot be opened."""
    try:
        paths = [f"{folder}/{name}" for folder in journals for name in sorted(os.listdir(folder))]
        return _digest([(path, _version(path)) for path in paths])
    except OSError:
        return None


def _version(path: Path | str) -> tuple[int, ...]:
    # NFS shows what is new only to one who opens the file.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
