"""Finds what a user means by a path or a run's id."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from otel_train.base import settings
from otel_train.base.identity import Identity

ALERTS = "alerts"
"""The folder in a run's folder that notes which alerts have been posted."""


def journal_folder(run: Path, identity: Identity) -> Path:
    return run / f"{identity.launch_id}-rank{identity.rank:05d}"


def default_folder() -> Path:
    """Return where training puts its runs, unless the script says otherwise."""
    return Path(os.environ.get(f"{settings.PREFIX}DIR", "").strip() or "otel_runs").expanduser()


def temporary_folder() -> Path:
    """`tempfile` would keep its first answer, though the script may be about to set TMPDIR."""
    folders = (*map(os.environ.get, ("TMPDIR", "TEMP", "TMP")), "/tmp", "/var/tmp")
    usable = (each for each in folders if each and os.access(f"{each}/.", os.W_OK))
    return Path(next(usable, "/tmp")).absolute()


def locate(name: Path | None, beside: Iterable[Path] = ()) -> Path:
    """Return the path if that exists, and otherwise the folder of the run with that id: in the
    default folder, or in or next to the paths `beside`. A name that is neither stays as it is."""
    if name is None:
        return default_folder()
    folders = [default_folder(), *(each for path in beside for each in (path, path.parent))]
    runs = [settings.run_folder(folder, str(name)) for folder in folders]
    # For `../runs/team/job`, whose folder has the `/` of its id spelled out.
    runs += [settings.run_folder(above, str(name.relative_to(above))) for above in name.parents]
    found = next((each for each in runs if each != name and os.path.isdir(each)), None)
    return found if found and (not os.path.exists(name) or _holds_nothing(name)) else name


def later_runs(run: Path) -> list[Path]:
    """Return the folders of the models that were trained after that of a run with a user's id."""
    stem = settings.later_run_id(run.name, "")
    beside = run.parent.glob(f"{glob.escape(stem)}*") if run.name else ()
    numbers = (each.name.removeprefix(stem) for each in beside)
    return [run.with_name(stem + each) for each in sorted(filter(str.isdecimal, numbers), key=int)]


def _holds_nothing(path: Path) -> bool:
    """Say whether a folder has no journals. An id such as `resnet` may also name some code."""
    return (
        path.is_dir() and not any(path.glob("*/*.journal")) and not any(path.glob("*/*/*.journal"))
    )
