"""Tells the training job from the launchers and helpers among the processes of one command.

Each process that may be the job begins a journal, and lists it in a file that all of them share.
What the others then do shows which of those journals are to be removed again.
"""

import os
from pathlib import Path
from typing import NamedTuple

from otel_train.base.identity import Identity
from otel_train.cli.run import launch
from otel_train.export.otlp.early import remove_journal
from otel_train.sensors import processes

ABOVE, SEAT = "_OTEL_TRAIN_ABOVE", "_OTEL_TRAIN_SEAT"
"""The ids of the listed processes that have led to this one, and the values that the nearest of
those had in `_PLACING`. `sitecustomize` reads both."""
_PLACING = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "SLURM_STEP_ID")


class _Entry(NamedTuple):
    pid: int
    mark: str
    above: list[int]
    name: str
    journal: str
    trains: bool
    is_rank: bool
    has_torch: bool

    @property
    def launch(self) -> str:
        return self.journal.rpartition("-rank")[0]

    @property
    def is_alive(self) -> bool:
        return processes.exists(self.pid, self.mark) is not False


class Relatives:
    """Implements `runtime.start.Relatives`."""

    def __init__(self, name: str) -> None:
        self.has_torch = False
        self._name, self._above = name, _above()
        self._own: _Entry | None = None
        self._serves = False
        if os.getpid() in self._above:  # As after an `exec`.
            self._above.remove(os.getpid())
        os.environ[ABOVE] = " ".join(map(str, [*self._above, os.getpid()]))
        os.environ[SEAT] = _seat()

    def announce(self, own: Identity, journal: Path, *, trains: bool, is_rank: bool) -> None:
        about = os.getpid(), processes.mark(os.getpid()), self._above, self._name, str(journal)
        self._list(_Entry(*about, trains, is_rank or own.world_size > 1, self.has_torch))
        if not trains:
            launch.note_run(own, journal.parent)
        _remove_superseded(also_living=trains)

    def have_the_run(self, *, raised: bool) -> bool:
        if (own := self._own) is None:
            return False
        if own.has_torch != self.has_torch:
            self._list(own := own._replace(has_torch=self.has_torch))
        entries = _entries()
        # A server beside the job is idle for long, and is killed in the end. That is no failure.
        beside = (each for each in entries if each.trains and each.name != own.name)
        self._serves = self._serves or (not own.is_rank and any(e.is_alive for e in beside))
        return (self._serves and not raised) or _is_superseded(own, entries)

    def _list(self, entry: _Entry) -> None:
        self._own = entry
        launch.append(launch.STARTS, entry)


def note_training(journal: Path) -> None:
    """List a process that trains, and had no journal before: a pool's worker, for one."""
    about = os.getpid(), processes.mark(os.getpid()), _above(), "", str(journal)
    launch.append(launch.STARTS, _Entry(*about, trains=True, is_rank=False, has_torch=True))


def is_helper() -> bool:
    """Say whether this process was started by a rank, or by a process that trains, and was given
    no rank of its own."""
    if os.environ.get(SEAT) != _seat():
        return False
    above = (each for each in _entries() if each.pid in _above())
    return any(each.trains or (each.is_rank and each.pid != os.getpid()) for each in above)


def others_have_runs() -> bool:
    others = (each for each in _entries() if each.pid != os.getpid() and each.pid not in _above())
    return any(each.trains or os.path.exists(each.journal) for each in others)


def _remove_superseded(*, also_living: bool) -> None:
    """A living process removes its own journal, unless an `exec` has made it another program."""
    for each in (entries := _entries()):
        if _is_superseded(each, entries) and (also_living or not each.is_alive):
            remove_journal(Path(each.journal))


def _is_superseded(own: _Entry, entries: list[_Entry]) -> bool:
    if own.trains:
        return False
    later = False
    for other in entries:
        later |= other == own
        has_journal = other.trains or os.path.exists(other.journal)
        if other.launch == own.launch or not has_journal:
            continue
        if own.pid in other.above:
            return True  # It is a launcher.
        if own.is_rank or not (other.trains or other.is_rank) or other.pid == own.pid:
            continue
        # Beside the job, a script without torch is a helper, unless it is the job's own script.
        beside = not own.has_torch and own.name != other.name and (later or other.is_alive)
        if beside or other.pid in own.above:
            return True
    return False


def _entries() -> list[_Entry]:
    """Return the last entry of each journal, in the order in which those were written."""
    entries: dict[str, _Entry] = {}
    for entry in map(_Entry._make, launch.entries(launch.STARTS)):
        entries.pop(entry.journal, None)
        entries[entry.journal] = entry
    return list(entries.values())


def _above() -> list[int]:
    return [int(word) for word in os.environ.get(ABOVE, "").split()]


def _seat() -> str:
    return " ".join(f"{name}={os.environ.get(name, '')}" for name in _PLACING)
