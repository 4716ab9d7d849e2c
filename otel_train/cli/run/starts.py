"""Decides which processes of `otel-train run` begin a run at their launch, and ends that run."""

import contextlib
import functools
import json
import os
import re
import secrets
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import wrapt

from otel_train.base import imports, settings
from otel_train.base.guard import contained
from otel_train.base.identity import Identity
from otel_train.cli.run import children, launch, relatives
from otel_train.record.records import Failure
from otel_train.runtime import current
from otel_train.runtime.ranks import identity, meeting
from otel_train.runtime.start import Spawned, Start
from otel_train.store.journal import last_words
from otel_train.store.journal.locations import journal_folder

SPAWNED = "_OTEL_TRAIN_SPAWNED"
"""Tells a child of `mp.spawn` its rank, before it has imported the script."""
_AGENT = "torch.distributed.elastic.agent.server.local_elastic_agent"
_LAUNCHERS = re.compile(
    r"(.*/)?(torchrun|accelerate(-launch)?|deepspeed|ds)$"
    r"|(torch\.distributed|accelerate\.commands|deepspeed\.launcher)\."
)

_spawning = threading.local()


@contained("beginning the run")
def begin(program: str, told: str | None = None) -> None:
    """Begin the run of this process, which runs that script or module, if it may be the job.

    `told` is what the parent of a rank of `mp.spawn` has said of it.
    """
    told = os.environ.pop(SPAWNED, None) or told
    if current.starting is not None or settings.switched_off():
        return
    if told is None and (_LAUNCHERS.match(program) or relatives.is_helper()):
        return
    with contextlib.suppress(settings.SettingError):  # The session will name it.
        loaded, spawned = settings.load(current.defaults), None
        if told is not None:
            name, *place = json.loads(told)
            loaded, spawned = replace(loaded, run_name=name), Spawned(*place)
        family, thread = relatives.Relatives(loaded.run_name), threading.main_thread().ident or 0
        wrapt.register_post_import_hook(lambda _: setattr(family, "has_torch", True), "torch")
        current.starting = Start(loaded, thread, family, spawned)


@contained("the end of the start-up")
def finish(error: BaseException | None) -> None:
    """The program ends. Unless a session has taken the run over, keep only one that has failed."""
    if (start := current.starting) is None:
        return
    failure = Failure.of(error)
    start.failing = failure is not None
    if failure is not None and current.session is not None and current.session.loops.used:
        return
    # Such as a wrong argument, of a script that may have nothing to do with training.
    on_purpose = isinstance(error, SystemExit | KeyboardInterrupt) and not start.note.is_overdue()
    if failure is None or (on_purpose and not start.is_rank and "torch" not in sys.modules):
        start.withdraw()
    else:
        start.fail(failure)


def note_run(own: Identity, folder: Path) -> None:
    """A process has a run. If it had no start-up of its own, its launcher must still learn that."""
    launch.note_run(own, folder)
    if current.starting is None:
        with contained("noting the run"):
            relatives.note_training(journal_folder(folder, own))


def install() -> None:
    """Make the launchers in this process tell their ranks what those cannot find out in time."""
    os.register_at_fork(after_in_child=_forget_in_child)
    wrapt.wrap_function_wrapper(BaseProcess, "start", _start_process)
    for name in ("execv", "execve", "_exit"):
        setattr(os, name, _leaving(getattr(os, name)))
    imports.after_import(children.SPAWN, _patch("start_processes", _spawn))
    imports.after_import(_AGENT, _patch("LocalElasticAgent._start_workers", _start_workers))


def _forget_in_child() -> None:
    current.starting = _spawning.job = None


def _leaving(original: Callable[..., Any]) -> Callable[..., Any]:
    """After these calls no exit handler runs, so a sound script would seem to have vanished."""

    @functools.wraps(original, assigned=("__name__", "__qualname__", "__doc__"))
    def leave(*args: Any, **kwargs: Any) -> Any:
        if original.__name__ != "_exit":
            finish(None)
        elif [*args, *kwargs.values()] == [0]:
            finish(None)
            if current.session is not None:
                last_words.say_left()
        return original(*args, **kwargs)

    leave.__module__ = os.__name__  # Where `pickle` looks for it.
    return leave


def _patch(name: str, wrapper: Callable[..., Any]) -> Callable[[Any], object]:
    patch = contained("tracing a launcher")(wrapt.wrap_function_wrapper)
    return lambda module: patch(module, name, wrapper)


def _spawn(original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    _spawning.job = secrets.token_hex(8), kwargs.get("nprocs", args[2] if args[2:] else 1)
    try:
        return original(*args, **kwargs)
    finally:
        _spawning.job = None


def _start_process(original: Callable[[], None], process: Any, args: Any, kwargs: Any) -> None:
    with contained("tracing a child"):
        if job := getattr(_spawning, "job", None):
            name = settings.load(current.defaults).run_name
            process.otel_train_told = json.dumps([name, job[0], process._args[1], int(job[1])])
            # A fork server would keep the variable, and give it to all its children.
            if process._start_method == "spawn":
                os.environ[SPAWNED] = process.otel_train_told
    try:
        original()
    finally:
        os.environ.pop(SPAWNED, None)


def _start_workers(original: Callable[..., Any], agent: Any, args: Any, kwargs: Any) -> Any:
    with contained("agreeing on the run"):
        _agree_with_other_nodes(args[0])
    return original(*args, **kwargs)


def _agree_with_other_nodes(group: Any) -> None:
    """The agents have just met through this store. Each takes a seat in it, as a rank would."""
    os.environ.pop(meeting.AGREED, None)
    if group.spec.rdzv_handler.get_backend() == "static" and group.group_world_size == 1:
        return
    dist, store = sys.modules["torch.distributed"], group.store
    # The outer prefixes change with each round.
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    store = dist.PrefixStore(f"otel_train/agents/{group.spec.rdzv_handler.get_run_id()}", store)
    loaded = settings.Settings(run_name="run")
    own = identity.propose(loaded)
    own = replace(own, rank=group.group_rank, world_size=group.group_world_size)
    agreed = identity.from_store(own, loaded, 0, store)
    os.environ[meeting.AGREED] = f"{identity.suffix_of(agreed)} {agreed.launch_id}"
