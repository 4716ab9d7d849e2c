"""Finds the journals of a run, and reads them."""

from collections.abc import Iterator
from pathlib import Path

from otel_train.journal import segments
from otel_train.journal.frames import Frame
from otel_train.journal.segments import Unreadable


def journals(path: Path) -> list[Path]:
    """The journal folders of the run at `path`, or of the newest run below it."""
    if not path.exists():
        raise Unreadable(f"{path} does not exist")
    if path.suffix == ".journal":
        path = path.parent
    for pattern in ("*.journal", "*/*.journal"):
        if found := list(path.glob(pattern)):
            return sorted({segment.parent for segment in found})
    if found := list(path.glob("*/*/*.journal")):
        return journals(max(found, key=lambda segment: segment.stat().st_mtime_ns).parents[1])
    return []


def journal_frames(folder: Path, notes: list[str], *, heads: bool = False) -> Iterator[Frame]:
    """Yield one journal's frames, and note its damage and its losses."""
    end = missing = dropped = 0
    for frame in segments.read(folder, notes.append, heads=heads):
        missing += frame.first - end if frame.first > end else 0
        end, dropped = frame.first + frame.count, frame.dropped
        if frame.payload:
            yield frame
    if missing:
        notes.append(f"{folder.name} lacks {missing:,} spans: over the size cap, or lost on disk.")
    if dropped:
        notes.append(f"{folder.name} lacks {dropped:,} spans that came faster than it could write.")
