"""Connects the processes of one `otel-train run`, and prints their verdict at the end."""

import atexit
import contextlib
import json
import os
import secrets
import signal
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from otel_train.base import settings
from otel_train.base.guard import contained
from otel_train.base.identity import Identity
from otel_train.cli.run import alerts
from otel_train.runtime import current
from otel_train.runtime.ranks.identity import suffix_of
from otel_train.store.journal.locations import journal_folder, temporary_folder

_DIR, _LISTS = "_OTEL_TRAIN_DIR", "_OTEL_TRAIN_LISTS"
RUNS, STARTS = ".runs", ".starts"
"""The lists that the processes share. Each is a file, whose path is `_LISTS` with this ending."""
_SITE = str(Path(__file__).with_name("site"))
MOST_RUNS = 5
MOST_BYTES = 200 << 20
"""A larger run takes too long to read while the job's machines are still held."""

_hurried = False
_owner: int | None = None
"""The process that prints the verdict, and removes the lists."""
_ended: dict[int, int] = {}
"""The exit statuses of the children whose end is noted, by their ids."""


class _NotedRun(NamedTuple):
    pid: int
    identity: Identity
    journal: Path
    time_ns: int


def begin() -> None:
    """Follow the Python processes that this one starts. The outermost one prints the verdict."""
    global _owner
    if _LISTS in os.environ:
        join()
        return
    os.environ[_DIR] = str(settings.load({}).dir)
    if os.environ.get(variable := f"{settings.PREFIX}DIR", "").strip():
        os.environ[variable] = os.environ[_DIR]
    os.environ[_LISTS] = str(temporary_folder() / f"otel-train-{secrets.token_hex(8)}")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_SITE, os.environ.get("PYTHONPATH")]))
    # Before any run begins, so that it is called after they have ended.
    _owner = os.getpid()
    atexit.register(conclude)


def join() -> None:
    """Put this process's runs where the command was typed, wherever it has moved to."""
    if _DIR in os.environ and not os.environ.get(f"{settings.PREFIX}DIR", "").strip():
        current.defaults["dir"] = os.environ[_DIR]


def variables() -> dict[str, str]:
    """What a process needs that does not inherit our environment."""
    return {k: v for k, v in os.environ.items() if k.lstrip("_").startswith(settings.PREFIX)}


def append(name: str, entry: object) -> None:
    # The temporary folder may be full, or on another host missing.
    with contextlib.suppress(OSError, KeyError), open(os.environ[_LISTS] + name, "a") as file:
        file.write(json.dumps(entry) + "\n")


def entries(name: str) -> Iterator[Any]:
    with contextlib.suppress(OSError, KeyError), open(os.environ[_LISTS] + name) as file:
        for line in file:
            with contextlib.suppress(ValueError):
                yield json.loads(line)


@contained("noting the run")
def note_run(identity: Identity, folder: Path) -> None:
    journal = str(journal_folder(folder, identity))
    append(RUNS, [os.getpid(), asdict(identity), journal, time.time_ns()])


@contained("noting how a rank ended")
def note_exits(
    statuses: Mapping[int, int | None], *, stopped: Collection[int] = (), time_ns: int | None = None
) -> None:
    """Take the exit statuses of children by their ids; None for one that still runs. This process
    has `stopped` some of them, at `time_ns`, because another had failed."""
    new = {pid: s for pid, s in statuses.items() if s is not None and pid not in _ended}
    if not new or not (any(new.values()) or has_runs()):
        return
    time_ns, any_left = time_ns or time.time_ns(), has_runs()
    from otel_train.export.otlp import stops

    _ended.update(new)
    for pid, run in {each.pid: each for each in _noted()}.items():
        if (status := new.get(pid)) is None:
            continue
        with contextlib.suppress(OSError):
            # A rank that has launched the job itself must not get a run beside that.
            peers = run.journal.parent.glob(f"{run.identity.launch_id}-rank*")
            lost = run.identity.world_size > 1 and not run.journal.exists()
            if status > 0 and lost and (not any_left or any(peers)):
                name = run.identity.run_id.removesuffix(f"-{suffix_of(run.identity)}")
                stops.restore(run.journal, run.identity, name, run.time_ns)
            by_launcher = pid in stopped and status < 0
            stops.append_exit(run.journal, status, time_ns, by_launcher=by_launcher)
    for run in [each for each in _noted() if new.get(each.pid)][-1:]:
        alerts.tell_of_failure(run.identity, run.journal.parent)


@contained("noting how a rank ended")
def note_command_exit(pid: int, status: int) -> None:
    """The command has ended. If that is a shell, its status tells how its one rank died."""
    import psutil

    from otel_train.store.journal import last_words

    runs = [each for each in _noted() if each.journal.exists()]
    if runs and all(each.pid != pid for each in runs):
        last = runs[-1]
        ranks = {each.pid for each in runs if each.journal.parent == last.journal.parent}
        # A shell gives 128 + n for a child that has died of the signal n.
        status = 128 - status if 128 < status < 128 + signal.NSIG else status
        gone = status < 0 and len(ranks) == 1 and not psutil.pid_exists(last.pid)
        pid = last.pid if gone and last_words.read(last.journal) is None else pid
    note_exits({pid: status})


def _noted() -> list[_NotedRun]:
    return [_NotedRun(pid, Identity(**own), Path(at), ns) for pid, own, at, ns in entries(RUNS)]


def has_runs() -> bool:
    """A process that has turned out not to train has removed its journal again."""
    return any(os.path.exists(each.journal) for each in _noted())


def hurry() -> None:
    """End without a verdict: the user has interrupted, or other ranks wait for this one to go."""
    global _hurried
    _hurried = True


@contained("the verdict")
def conclude() -> None:
    """Print the verdict and the folder of each run, on rank 0's host or where a child failed."""
    if os.getpid() != _owner:
        return
    failed = any(_ended.values())
    noted = (each for each in _noted() if failed or each.identity.rank == 0)
    folders = list(dict.fromkeys(each.journal.parent for each in noted))
    for run in [each for each in _noted() if each.journal.exists() and not _hurried][-1:]:
        alerts.tell_of_failure(run.identity, run.journal.parent)
    for name in (RUNS, STARTS):
        with contextlib.suppress(OSError, KeyError):
            os.unlink(os.environ[_LISTS] + name)
    if earlier := sum(map(Path.is_dir, folders[:-MOST_RUNS])):
        print(
            f"otel-train: `otel-train runs` also lists {earlier:,} before these.", file=sys.stderr
        )
    for folder in filter(Path.is_dir, folders[-MOST_RUNS:]):
        shown = os.path.relpath(folder) if folder.is_relative_to(Path.cwd()) else str(folder)
        print(f"otel-train: {_verdict(folder)}The run is in {shown}", file=sys.stderr)


def _verdict(folder: Path) -> str:
    from otel_train.diagnose.failures.progress import RUNNING
    from otel_train.diagnose.findings import FAILURE, INCONCLUSIVE
    from otel_train.store.journal.segments import Unreadable
    from otel_train.store.reader.run import read_run
    from otel_train.views.summary import RunReport
    from otel_train.views.terminal import printable
    from otel_train.views.verdict import statements

    if _hurried or sum(file.stat().st_size for file in folder.rglob("*")) > MOST_BYTES:
        return "For the verdict, use `otel-train report`. "
    try:
        first, *more = statements(summary := RunReport(read_run(folder, progress=False)))
    except Unreadable:
        return ""
    words = [first.headline]
    if first.status == FAILURE:
        evidence = first.evidence.partition("\n")[0].rstrip(".")
        words += [evidence and f"{evidence}.", first.code]
    words += ["The run has not ended."] if summary.state == RUNNING else []
    if more and more[0].status != INCONCLUSIVE:
        words.append(more.pop(0).headline)
    words += ["`otel-train report` has more."] if more else []
    return "".join(f"{printable(each)} " for each in words if each)
