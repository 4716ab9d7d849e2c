"""Finds the journals of a run, and reads them."""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from google.protobuf.message import DecodeError

from otel_train.base import schema
from otel_train.store.journal import segments
from otel_train.store.journal.finder import Finder
from otel_train.store.journal.frames import Frame
from otel_train.store.journal.segments import Unreadable


def journals(path: Path) -> list[Path]:
    """Return the journal folders of the run at `path`, or of the newest run below it."""
    return next(iter(by_run(folders_below(path)).values()), [])


def folders_below(path: Path) -> list[Path]:
    """Return the journal folders that are nearest to `path`, of whichever run."""
    if not path.exists():
        raise Unreadable(f"{path} does not exist")
    return Finder(path).folders()


def by_run(folders: Iterable[Path]) -> dict[str, list[Path]]:
    """Group journals by their run's id, beginning with the run whose last launch started last."""
    launches: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for folder in folders:
        launches[folder.parent, (owner(folder) or (folder.name,))[0]].append(folder)
    runs: dict[str, list[Path]] = defaultdict(list)
    starts_s: dict[tuple[str, str], list[float]] = defaultdict(list)
    for (_, launch_id), alike in launches.items():
        run_id, start_s = _run_and_start(alike)
        runs[run_id] += alike
        starts_s[run_id, launch_id].append(start_s)
    # Each host's copy has that host's clock.
    newest = sorted(starts_s, key=lambda key: -statistics.median_low(starts_s[key]))
    return {run_id: runs[run_id] for run_id, _ in newest}


def owner(folder: Path) -> tuple[str, int] | None:
    """Return the launch's id and the rank that a journal's folder is named for."""
    launch_id, _, rank = folder.name.rpartition("-rank")
    return (launch_id, int(rank)) if rank.isdecimal() else None


def _run_and_start(folders: list[Path]) -> tuple[str, float]:
    """Return the run's id and start from the first sound frame, or else from the folders."""
    for folder in folders:
        with contextlib.suppress(DecodeError, Unreadable, LookupError, StopIteration):
            frame = next(each for each in segments.read(folder, lambda note: None) if each.payload)
            values = {a.key: a.value for a in frame.request().resource_spans[0].resource.attributes}
            return values[schema.RUN_ID].string_value, values[schema.PROCESS_START].int_value / 1e9
    changed_s = [path.stat().st_mtime for path in folders[0].glob("*.journal")]
    return unquote(folders[0].parent.name), min(changed_s, default=0)


def journal_frames(folder: Path, notes: list[str], *, heads: bool = False) -> Iterator[Frame]:
    """Yield one journal's frames, and note its damage and its losses."""
    return (frame for frame in segments.read(folder, notes.append, heads=heads) if frame.payload)
