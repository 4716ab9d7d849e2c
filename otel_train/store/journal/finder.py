"""Finds the journal folders below a path, again and again, without listing what has not changed."""

import os
from dataclasses import dataclass, field
from pathlib import Path

DEEPEST = 7
"""Folders above a journal's own, as in copies/host/scratch/me/otel_runs/run."""


@dataclass(slots=True)
class _Listing:
    changed_ns: int
    settled: bool = False
    """Listed twice at this time of change. Within one tick of its clock a folder can change again
    without showing it."""
    journals: set[str] = field(default_factory=set)
    others: set[str] = field(default_factory=set)
    """The paths of its folders, with and without segments."""


class Finder:
    """Looks below `path`, which is a run's folder or a folder above it, and need not exist yet."""

    def __init__(self, path: Path) -> None:
        self._path = path.parent if path.suffix == ".journal" else path
        self._listings: dict[str, _Listing] = {}
        self._found: list[set[str]] = []
        self._folders: list[Path] = []

    def folders(self) -> list[Path]:
        """Return the nearest journal folders, of any run; the same list while none has changed."""
        if (found := self._nearest()) != self._found:
            self._found, self._folders = found, sorted(map(Path, set().union(*found)))
        return self._folders

    def _nearest(self) -> list[set[str]]:
        level = [str(self._path)]
        if _has_segments(level[0]):
            return [set(level)]
        before, self._listings = self._listings, {}
        for _ in range(DEEPEST):
            listings = {folder: _listing(folder, before.get(folder)) for folder in level}
            self._listings |= listings
            if found := [each.journals for each in listings.values() if each.journals]:
                return found
            level = [folder for each in listings.values() for folder in each.others]
        return []


def _listing(folder: str, before: _Listing | None) -> _Listing:
    try:
        changed_ns = os.stat(folder).st_mtime_ns
        same = before is not None and before.changed_ns == changed_ns
        if before and same and before.settled:
            listing, unknown = before, before.others
        else:
            with os.scandir(folder) as entries:
                below = {entry.path for entry in entries if entry.is_dir()}
            known = below & before.journals if before else set()
            listing, unknown = _Listing(changed_ns, same, known), below - known
    except OSError:
        return _Listing(0)
    # A journal's folder is made before its first segment, which changes nothing above it.
    if new := set(filter(_has_segments, unknown)):
        listing.journals = listing.journals | new
    listing.others = unknown - new
    return listing


def _has_segments(folder: str) -> bool:
    try:
        return any(name.endswith(".journal") for name in os.listdir(folder))
    except OSError:
        return False
