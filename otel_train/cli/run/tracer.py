"""Keeps the hooks on a whole process's main thread. They go in when it imports torch."""

import atexit
import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import wrapt

from otel_train.base import imports, settings
from otel_train.base.guard import contained, warn_once
from otel_train.cli.run import children, ending, launch, relatives, script, starts
from otel_train.hooks import leasing, registry
from otel_train.record.machine import LoopMachine
from otel_train.record.rules import warn_of_no_iterations
from otel_train.runtime import current
from otel_train.runtime.ranks import store

if TYPE_CHECKING:
    from otel_train.hooks.install import Lease

_NOT_FOLLOWED = re.compile(
    r"-c from multiprocessing\.|\S*/(torch/_inductor|ray/_private)/|(-m |\S*/)otel[-_]train$"
)
"""Command lines of helpers, of ranks that are traced in another way, and our own."""

_tracer: "_Tracer | None" = None


@contextmanager
def tracing(*, advise: bool, program: str | None = None, told: str | None = None) -> Iterator[None]:
    """Trace the block. With `advise`, warn if neither it nor a child of it has trained.

    With a `program`, the run begins now, as `starts.begin` says.
    """
    tracer = _begin(threading.get_ident(), program, told)
    try:
        yield
    except BaseException as error:
        tracer.finish(ending.cause(error), advise=advise)
        raise
    tracer.finish(None, advise=advise)


@contained("starting to trace")
def follow_process() -> None:
    """Trace a subprocess of `otel-train run`, from its launch or as it imports torch."""
    # Not `sys.argv`, which the program may have changed.
    words = sys.orig_argv[1:]
    end = next((at for at, word in enumerate(words) if not word.startswith("-")), len(words))
    if starts.SPAWNED in os.environ:
        launch.join()
        starts.begin("")  # `_run_child` does the rest, unless importing the script fails.
        atexit.register(lambda: starts.finish(getattr(sys, "last_value", None)))
    if _tracer is not None or _NOT_FOLLOWED.search(" ".join(words[: end + 1])):
        return
    launch.join()
    if sys.argv[:1] == words[end - 1 : end] == ["-m"]:
        # Its package imports torch, before Python has found the file.
        script.name_after_module(words[end])
    tracer = _begin(threading.main_thread().ident or 0, "".join(words[end : end + 1]))
    watch = ending.ExitWatch(lambda: tracer.step, functools.partial(tracer.finish, advise=False))
    watch.install()
    tracer.note_exit = watch.finish
    atexit.register(watch.finish)
    # Again after the session has begun, so that it is called before that ends.
    wrapt.register_post_import_hook(lambda _: atexit.register(watch.finish), "torch")


def _begin(thread: int, program: str | None, told: str | None = None) -> "_Tracer":
    global _tracer
    first, _tracer = _tracer is None, _Tracer(thread)
    with contained("starting to trace"):
        current.watcher, current.on_run = _tracer.follow, starts.note_run
        if program is not None:
            starts.begin(program, told)
        if first:
            _install()
        if current.session is not None:
            _tracer.follow(current.attach())
        # Not before the script does: it may set variables that torch reads as it is imported.
        wrapt.register_post_import_hook(_tracer.on_torch, "torch")
    return _tracer


class _Tracer:
    def __init__(self, thread: int) -> None:
        self.launched = False
        """The process has started others that may train."""
        self.note_exit: Callable[[], None] = lambda: None
        self._home = (os.getpid(), thread)
        self._lease: Lease | None = None
        self._following = self._trained = self._finished = False

    @property
    def step(self) -> int | None:
        return None if self._lease is None else self._lease.machine.next_step

    @contained("starting to trace")
    def on_torch(self, torch: Any) -> None:
        if self._at_home() and not self._following:
            current.attach()

    @contained("following the run")
    def follow(self, machine: LoopMachine | None) -> None:
        """A run starts, or is about to end: the script may have settings of its own."""
        if not self._at_home():
            return
        self.forget_if_idle()
        self._release()
        self._following |= machine is not None
        if machine is not None and current.session is not None:
            current.session.flusher.note_exit = lambda: self.note_exit()
        if machine is not None and not machine.hooked:
            self._lease = leasing.lease(machine, opens_loop=True)

    @contained("following the run")
    def forget_if_idle(self) -> None:
        """Leave no run behind that holds nothing but the set-up of another."""
        if self._lease is not None and self._at_home() and not store.process_group():
            self._lease.machine.forget_if_idle()

    @contained("the end of the script")
    def finish(self, error: BaseException | None, *, advise: bool) -> None:
        if not self._at_home() or self._finished:
            return
        self._finished = True
        if isinstance(error, KeyboardInterrupt) or (error is not None and _is_one_of_several()):
            launch.hurry()
        if self.launched or not advise or relatives.others_have_runs():
            self.forget_if_idle()
        if self._lease is not None:
            self._lease.machine.ending.end_program(error)
        self._release()
        current.watcher = None
        starts.finish(error)
        traced = self._trained or self.launched or (not _has_a_run() and launch.has_runs())
        if advise and error is None and not (traced or current.off):
            self._advise()

    def _advise(self) -> None:
        if self._following:
            warn_of_no_iterations()
        else:
            warn_once(
                "no torch",
                "nothing was traced: no process trained with torch",
            )

    def _release(self) -> None:
        lease, self._lease = self._lease, None
        if lease is not None:
            self._trained |= lease.machine.has_trained()
            lease.release()

    def _at_home(self) -> bool:
        return self._home == (os.getpid(), threading.get_ident())


class _FrameworkLaunch:
    """Implements `integrations.base.Launch`."""

    def when_imported(self, module: str, attach: Callable[[Any], None]) -> None:
        imports.after_import(module, contained(f"the hooks for {module}")(attach))

    def traced_in_worker(self, function: Callable[[], Any]) -> Callable[[], Any]:
        starts.finish(None)  # This process is a launcher, whose workers may be on other hosts.
        with contained("tracing a worker"):
            name = {f"{settings.PREFIX}RUN_NAME": settings.load(current.defaults).run_name}
            return functools.partial(_in_worker, function, launch.variables() | name)
        return function


def _in_worker(function: Callable[[], Any], variables: dict[str, str]) -> Any:
    os.environ.update(variables | os.environ)
    launch.join()
    try:
        with tracing(advise=True):
            return function()
    finally:
        # A worker may be killed, and then runs no exit handlers.
        current.stop()


def _install() -> None:
    """A forked child inherits all this."""
    for attach in registry.functions("attach"):
        attach(_FrameworkLaunch())
    children.install(_on_launch, _run_child)
    starts.install()


def _run_child(process: Any) -> None:
    is_rank = getattr(process._target, "__module__", None) == children.SPAWN
    with tracing(advise=is_rank, program="", told=getattr(process, "otel_train_told", None)):
        type(process).run(process)


def _on_launch(*, waits: bool) -> None:
    if _tracer is not None:
        _tracer.launched = True
        if waits:
            _tracer.forget_if_idle()


def _has_a_run() -> bool:
    return current.session is not None and current.session.membership.proposed is not None


def _is_one_of_several() -> bool:
    identity = current.session.membership.proposed if current.session else None
    identity = identity or (current.starting.identity if current.starting else None)
    return identity is not None and identity.world_size > 1
