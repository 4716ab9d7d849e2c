"""Lets the ranks of one host agree on their ids through a small file, without the job's store.

That store needs torch, may not exist yet, and may not outlive a restart.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import orjson

from otel_train.base.identity import Identity
from otel_train.base.settings import Settings
from otel_train.runtime.ranks.identity import with_suffix
from otel_train.sensors import processes
from otel_train.store.journal.locations import temporary_folder

AGREED = "_OTEL_TRAIN_AGREED"
"""The variable in which torchrun's agent gives its ranks the ids that all nodes have agreed on."""
_ATTEMPT = ("TORCHELASTIC_RESTART_COUNT", "WORLD_SIZE", "MASTER_PORT", AGREED)
_TOGETHER_S = 10.0
"""A launcher starts its ranks within this time, so one that began before is of another job."""


@dataclass(frozen=True, slots=True)
class Meeting:
    """The file of one job. Where it cannot be used, each rank keeps the ids that it has made up."""

    path: Path
    restarts: bool = False
    """Whether the launcher is torchrun, all of whose launches are one run."""

    @classmethod
    def of_torchrun(cls, ordinal: int) -> "Meeting | None":
        """`ordinal` counts the runs that this process has had before."""
        if "TORCHELASTIC_RESTART_COUNT" not in os.environ:
            return None
        # It is <the agent's own folder>/attempt_0/<local rank>/error.json.
        folders = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents
        if len(folders) > 3 and folders[1].name.startswith("attempt_"):
            return cls(folders[2] / f"otel-train-{ordinal}.json", restarts=True)
        agent = os.getppid()
        return replace(cls.named(agent, processes.mark(agent), ordinal), restarts=True)

    @classmethod
    def find(cls, own: Identity, ordinal: int) -> "Meeting | None":
        """Return the meeting of the launcher that has set this rank's variables, if one has."""
        if (meeting := cls.of_torchrun(ordinal)) is not None or own.world_size == 1:
            return meeting
        # No two jobs have the same address at the same time.
        address = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT") or os.getppid()
        return cls.named(*address, own.world_size, ordinal)

    @classmethod
    def named(cls, *parts: object) -> "Meeting":
        digest = hashlib.sha256(repr((os.getuid(), parts)).encode()).hexdigest()[:16]
        return cls(temporary_folder() / f"otel-train-{digest}.json")

    def join(self, own: Identity, settings: Settings) -> Identity:
        """Take this rank's seat in a launch that has it free, or else begin a new launch."""
        run_id, launch_id = own.run_id, own.launch_id
        if agreed := os.environ.get(AGREED, "").split():
            run_id, launch_id = with_suffix(settings, agreed[0]), agreed[1]
        attempt = [os.environ.get(name) for name in _ATTEMPT] if self.restarts else []
        with contextlib.suppress(OSError), self._opened() as job:
            launches = job.get("launches", []) if job.get("attempt") == attempt else []
            _stand_up(launches)  # As after an `exec`.
            free = [each for each in launches if str(own.rank) not in each["seats"]]
            if not self.restarts and not (free and _is_recent(free[0]["seats"])):
                job.clear()
                launches, free = [], []
            if not free:
                free = [{"id": own.launch_id if launches else launch_id, "seats": {}}]
                launches += free
            free[0]["seats"][str(own.rank)] = os.getpid(), processes.mark(os.getpid()), _born_s()
            job.update(attempt=attempt, launches=launches)
            run_id, launch_id = job.setdefault("run_id", run_id), free[0]["id"]
            if len(free[0]["seats"]) == own.world_size:
                self._close()
        return replace(own, run_id=settings.run_id or run_id, launch_id=launch_id)

    def remember(self, agreed: Identity, settings: Settings) -> None:
        """Keep the run that the ranks of all hosts have agreed on, for the next launch. That may
        die before its script has named the run or its folder."""
        with contextlib.suppress(OSError), self._opened() as job:
            job.update(run_id=agreed.run_id, dir=str(settings.dir))
            self._close()

    def with_last_folder(self, settings: Settings) -> Settings:
        """Return the settings with the folder that the launch before this one has used."""
        if is_restart():
            with contextlib.suppress(OSError), self._opened() as job:
                return replace(settings, dir=Path(job.get("dir", settings.dir)))
        return settings

    def leave(self) -> None:
        """Free this process's seat, as it has turned out to be no rank."""
        with contextlib.suppress(OSError), self._opened() as job:
            _stand_up(job.get("launches", []))
            if not any(launch["seats"] for launch in job.get("launches", [])) and not is_restart():
                job.clear()
                self._close()

    def _close(self) -> None:
        """Remove the file, unless a later launch may need it."""
        if not self.restarts:
            with contextlib.suppress(OSError):
                self.path.unlink()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[dict[str, Any]]:
        import fcntl

        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with open(descriptor, "r+b") as file:
            if os.fstat(descriptor).st_uid != os.geteuid():
                raise PermissionError(self.path)
            # A child that is forked meanwhile would inherit an `flock`, and keep it.
            fcntl.lockf(file, fcntl.LOCK_EX)
            try:
                job = orjson.loads(file.read())
            except ValueError:
                job = {}
            yield job
            file.seek(0)
            file.write(orjson.dumps(job))
            file.truncate()


def is_restart() -> bool:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


def _stand_up(launches: list[dict[str, Any]]) -> None:
    own = [os.getpid(), processes.mark(os.getpid())]
    for launch in launches:
        launch["seats"] = {rank: seat for rank, seat in launch["seats"].items() if seat[:2] != own}


def _is_recent(seats: dict[str, Any]) -> bool:
    return any(
        abs(born_s - _born_s()) < _TOGETHER_S or processes.exists(pid, mark)
        for pid, mark, born_s in seats.values()
    )


def _born_s() -> float:
    return time.time() - processes.age_s()
