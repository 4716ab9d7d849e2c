"""A checkpoint's size is read from the disk, and for folders in the background."""

import os
import stat
from collections.abc import Callable
from typing import Any

from otel_train.base import schema
from otel_train.sensors.disk import Lookup

MAX_FILES = 2000
"""Every rank asks, so a larger folder is not measured."""
GLANCE_S = 0.05
"""The training thread's wait for a folder, which the script may rename or delete next."""
PATIENCE_S = 1.0
"""After this long the span goes without its size, as all later spans wait behind it."""

Sizes = dict[str, int]


class Size:
    """A size stands in a span's attributes until `measure` puts the number of bytes there."""

    def __init__(self) -> None:
        self._paths: set[str] = set()
        self._files: Sizes = {}
        self._folders: list[Lookup[Sizes]] = []

    def add(self, path: str, *, nested: bool = True) -> None:
        """Count a file or folder that is complete. It costs one `stat`, and at most GLANCE_S."""
        if (path := os.path.abspath(path)) in self._paths:
            return
        self._paths.add(path)
        try:
            found = os.stat(path)
        except (OSError, ValueError):
            return
        if stat.S_ISREG(found.st_mode):
            self._files[path] = found.st_size
        elif stat.S_ISDIR(found.st_mode):
            self.add_later(path, nested=nested).result(GLANCE_S)

    def add_later(self, path: str, *, nested: bool = True) -> Lookup[Sizes]:
        """Count a file or folder without touching the disk in this thread."""
        self._folders.append(lookup := Lookup(lambda: _sizes(path, nested)))
        return lookup

    def total(self, within_s: float) -> int | None:
        """A file counts once, also if its folder was added too."""
        sizes: Sizes = {}
        for folder in self._folders:
            if (found := folder.result(within_s)) is None:
                return None
            sizes |= found
        return sum((sizes | self._files).values()) if self._files or self._folders else None

    def when_known(self, tell: Callable[[int], None]) -> None:
        def check(_: object) -> None:
            if (total := self.total(0)) is not None:
                tell(total)

        for folder in self._folders:
            folder.future.add_done_callback(check)


def is_ready(name: str, attributes: dict[str, Any]) -> bool:
    """Return whether the span's path is local, and is completely written at the span's end."""
    path = attributes.get(schema.CHECKPOINT_PATH)
    goes_on = name == schema.CHECKPOINT_SAVE and attributes.get(schema.CHECKPOINT_MODE) == "async"
    return isinstance(path, str) and "://" not in path and not goes_on


def measure(name: str, attributes: dict[str, Any], tell: Callable[[int], None]) -> None:
    """Put the size into a span's attributes.

    `tell` gets the size of what was saved, if need be later and in another thread.
    """
    path, size = str(attributes[schema.CHECKPOINT_PATH]), attributes.get(schema.CHECKPOINT_BYTES)
    if size is None and is_ready(name, attributes):
        (size := Size()).add_later(path)
    saved = name != schema.CHECKPOINT_LOAD
    if isinstance(size, Size):
        attributes[schema.CHECKPOINT_BYTES] = total = size.total(PATIENCE_S)
        if total is None and saved:
            size.when_known(tell)
        size = total
    if isinstance(size, int) and saved:
        tell(size)


def _sizes(path: str, nested: bool) -> Sizes | None:
    """Return each file's size. Raise OSError if one goes away, as a part of the sum is wrong."""
    if "\0" in path:
        return None
    if not os.path.isdir(path):
        return {path: os.path.getsize(path)}
    sizes, folders, seen = {}, [path], 0
    while folders:
        if (seen := seen + 1) > MAX_FILES:
            return None
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                if not entry.is_dir():
                    sizes[entry.path] = entry.stat().st_size
                elif nested and not entry.is_symlink():
                    folders.append(entry.path)
                if len(sizes) > MAX_FILES:
                    return None
    return sizes
