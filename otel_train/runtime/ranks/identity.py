"""Finds this process's rank and host, and the run and launch ids that all ranks must share."""

import hashlib
import os
import re
import secrets
import socket
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import orjson

from otel_train.base.identity import Identity
from otel_train.base.settings import Settings
from otel_train.runtime.ranks.store import process_group
from otel_train.sensors import processes

# Rank, world size and local rank. Slurm's are those of a job step: its batch script has a task
# count too, but is a single process.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
_BY_LOCAL_RANK = ("LOCAL_RANK", "WORLD_SIZE", "LOCAL_RANK")
_JOB_VARIABLES = (
    "SLURM_CLUSTER_NAME",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
)
_ATTEMPT_VARIABLES = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")


class Seat(NamedTuple):
    host: str
    pid: int
    mark: str
    """As `processes.mark` gives it."""


def propose(settings: Settings, *, grouped: bool = True) -> Identity:
    """Return this process's identity, with ids that hold unless the other ranks have others.

    Unless `grouped`, only the launcher's variables count, and not the process group.
    """
    rank, world_size, local_rank = _ranks(grouped)
    return Identity(
        run_id=with_suffix(settings, _new_suffix()),
        launch_id=secrets.token_hex(8),
        rank=rank,
        local_rank=local_rank,
        world_size=world_size,
        host=socket.gethostname(),
    )


def with_suffix(settings: Settings, suffix: str) -> str:
    """Return the id of a run. Unless the user has given one, it is the run's name and `suffix`."""
    name = re.sub(r"[^\w-]+", "_", settings.run_name, flags=re.ASCII).strip("_-")[:40] or "run"
    return settings.run_id or f"{name}-{suffix}"


def suffix_of(own: Identity) -> str:
    """Return the date, the time and the random part of a run's id. For a user's id, make one up."""
    found = re.search(r"\d{8}-\d{6}-[0-9a-f]{6}$", own.run_id)
    return found[0] if found else _new_suffix()


def is_placed_by_scheduler() -> bool:
    """Say whether Slurm or Open MPI has started this very process as a rank."""
    has_step = any(map(os.environ.get, _JOB_VARIABLES[2:]))
    return has_step and "TORCHELASTIC_RUN_ID" not in os.environ and _placed(_LAUNCHERS[1:])[1] > 1


def from_scheduler(proposed: Identity, settings: Settings, ordinal: int) -> Identity:
    """Agree on the ids without a store, if Slurm or Open MPI names the job.

    `ordinal` counts the runs that this process has had before.
    """
    job = [os.environ.get(variable, "") for variable in _JOB_VARIABLES]
    if proposed.world_size == 1 or not any(job[2:]):
        return proposed
    attempt = [os.environ.get(variable, "") for variable in _ATTEMPT_VARIABLES]
    name = proposed.run_id.rsplit("-", 3)[0]
    return replace(
        proposed,
        run_id=settings.run_id or f"{name}-{_digest(*job, ordinal)}",
        launch_id=_digest("launch", *job, *attempt, ordinal),
    )


def from_store(proposed: Identity, settings: Settings, ordinal: int, store: Any) -> Identity:
    """Take the ids of the first rank to get here. Nobody waits for anybody."""
    # torchrun's store survives a restart, and each node counts restarts in its own way. So a rank
    # takes its seat in the latest launch, and begins a new one if it does not fit into that.
    key, own = f"launch/{ordinal}", f"{proposed.world_size}/{proposed.launch_id}"
    seat = orjson.dumps(
        [proposed.launch_id, proposed.host, os.getpid(), processes.mark(os.getpid())]
    )
    latest = store.compare_set(key, "", own).decode()
    while True:
        size, launch_id = latest.split("/")
        fits = size == str(proposed.world_size) and _is_same_attempt(proposed, launch_id, store)
        if fits and store.compare_set(f"{launch_id}/seat/{proposed.rank}", "", seat) == seat:
            break
        if latest == own:  # The ranks of a host propose the same id.
            own = f"{proposed.world_size}/{secrets.token_hex(8)}"
        latest = store.compare_set(key, latest, own).decode()
    run_id = store.compare_set(f"run/{ordinal}", "", proposed.run_id).decode()
    return replace(proposed, run_id=settings.run_id or run_id, launch_id=launch_id)


def _is_same_attempt(own: Identity, launch_id: str, store: Any) -> bool:
    """Whether this node's torchrun has not restarted its ranks since one of them joined that
    launch. Ranks that were stopped by a signal could not say that the launch is over."""
    if "GROUP_RANK" not in os.environ:
        return True
    key = f"{launch_id}/restarts/{own.host}/{os.environ['GROUP_RANK']}"
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT") or "0"
    return bool(store.compare_set(key, "", restarts).decode() == restarts)


def end_launch(own: Identity, ordinal: int, store: Any) -> None:
    """Mark a failed launch as over, so that no rank of the next takes a free seat in it."""
    store.compare_set(f"launch/{ordinal}", f"{own.world_size}/{own.launch_id}", "over/")


def has_seat(store: Any, own: Identity) -> bool:
    """Whether this is the store in which the rank has joined its launch."""
    return bool(store.check([f"{own.launch_id}/seat/{own.rank}"]))


def seats(store: Any, own: Identity) -> dict[int, Seat]:
    """Return who has joined this launch, by rank."""
    keys = {rank: f"{own.launch_id}/seat/{rank}" for rank in range(own.world_size)}
    if not store.check(list(keys.values())):
        keys = {rank: key for rank, key in keys.items() if store.check([key])}
    texts = zip(keys, store.multi_get(list(keys.values())), strict=True)
    return {rank: Seat(*orjson.loads(text)[1:]) for rank, text in texts}


def _new_suffix() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def _placed(launchers: Sequence[tuple[str, str, str]]) -> tuple[int, int, int | None]:
    for variables in launchers:
        rank, world_size, local_rank = map(_whole, variables)
        if rank is not None and world_size is not None and rank < world_size:
            return rank, world_size, local_rank
    return 0, 1, None


def _ranks(grouped: bool) -> tuple[int, int, int]:
    # Lightning gives the ranks that it starts no RANK. On the first node, the local one is that.
    first_node = not grouped and os.environ.get("NODE_RANK") == "0"
    rank, world_size, local_rank = _placed([*_LAUNCHERS, *[_BY_LOCAL_RANK] * first_node])
    if grouped and (dist := process_group()) is not None:
        rank, world_size = dist.get_rank(), dist.get_world_size()
    if local_rank is None:
        local_rank = _whole("LOCAL_RANK")
    return rank, world_size, rank if local_rank is None else local_rank


def _whole(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else None


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
