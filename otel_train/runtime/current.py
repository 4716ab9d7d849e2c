"""Holds the process's current session, and each thread's machine in it."""

import atexit
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from otel_train.base import guard, settings

if TYPE_CHECKING:
    from pathlib import Path

    from otel_train.base.identity import Identity
    from otel_train.record.boundary import Boundary
    from otel_train.record.machine import LoopMachine
    from otel_train.runtime.session import Session
    from otel_train.runtime.start import Start

session: "Session | None" = None
starting: "Start | None" = None
"""Under `otel-train run`, the start-up of this process."""
off = False
"""Tracing is switched off, until the next `init` or `shutdown`."""
defaults: dict[str, Any] = {}
"""Settings beneath the user's arguments and above the environment, for `testing`."""
overrides: dict[str, Any] = {}
"""Settings above the user's arguments, for `testing`."""
watcher: "Callable[[LoopMachine | None], None] | None" = None
"""This callback gets each new run's machine, and None just before a run ends."""
takes_user_spans = False
"""Whether `span_processor` has been called."""
last_folder: "Path | None" = None
"""The folder of this process's latest run."""
on_run: "Callable[[Identity, Path], None] | None" = None
"""This callback gets each run's folder, in any thread, once it is sure that there will be one."""


class _Threads(threading.local):
    machine: "LoopMachine | None" = None


threads = _Threads()
"""This object is replaced whenever the session ends, which clears it for every thread."""

_arguments: dict[str, Any] = {}
"""The arguments that the current run was started with."""
_lasting: dict[str, Any] = {}
"""The arguments given to `init`. Until `stop`, they are the defaults of each new run."""
_inherited: list["Session"] = []
_lock = threading.RLock()
_exit_prepared_in: int | None = None


def start(arguments: Mapping[str, Any], *, lasting: bool = False) -> None:
    """Join the current run, or start a new one if `arguments` ask for other settings."""
    global session, off, _arguments, _lasting
    checked = settings.check(arguments)
    given = checked | overrides
    with _lock:
        previous, kept = session, (_lasting | checked) if lasting else _lasting
        beneath, untrained = kept, None
        if previous is not None:
            changed = [name for name in given if getattr(previous.settings, name) != given[name]]
            if not changed:
                _lasting = kept
                return
            if previous.loops.busy:
                names = ", ".join(changed)
                guard.warn_once("nested", f"a run is in progress, so these are ignored: {names}")
                return
            if not previous.loops.used:
                beneath = kept | _arguments
            if not (previous.loops.used and previous.loops.looped):
                untrained = previous
            stop()
        given, _lasting = beneath | given, kept
        loaded = settings.load(defaults | given)
        guard.forget_warnings()
        off = settings.switched_off() or _in_loader_worker()
        if not off:
            from otel_train.runtime.session import Session

            session = Session(loaded, _note_run, lambda: takes_user_spans, starting)
            _arguments = given
            if untrained is not None:
                session.take_over(untrained)
            threads.machine = session.new_machine()
            _prepare_exit()
            if watcher is not None:
                watcher(threads.machine)


def attach() -> "LoopMachine | None":
    """Give this thread its machine, starting a run if there is none. None if switched off."""
    if off:
        return None
    if session is None:
        start(_arguments)
    with _lock:
        if session is not None and threads.machine is None:
            threads.machine = session.new_machine()
        return threads.machine


def follow_model(
    machine: "LoopMachine", boundary: "Boundary", *, is_new: bool, failed: bool
) -> bool:
    """Training has moved to other weights. Return whether a new run has begun at the boundary."""
    global session, threads
    with _lock:
        if session is None or machine not in session.loops.machines:
            return False
        if not session.may_end_at(boundary, machine, is_new=is_new, failed=failed):
            return False
        # If Ctrl-C comes in between, no run is left half ended.
        ending, session, threads = session, None, _Threads()
        session, threads.machine = ending.next_run(boundary, machine), machine
        return True


def stop(timeout_s: float | None = None, *, exiting: bool = False) -> None:
    """End the current run, if there is one, and forget its settings."""
    global session, off, threads, _arguments, _lasting
    if watcher is not None and session is not None:
        watcher(None)
    with _lock:
        ending, session, off, threads = session, None, False, _Threads()
        _arguments, _lasting = {}, {}
    if ending is not None:
        with guard.contained("shutdown"):
            ending.close(timeout_s, exiting=exiting)


def swap(state: "tuple[Any, ...] | None" = None) -> tuple[Any, ...]:
    """Set the current run aside and return it. `state`, from an earlier call, takes its place."""
    global session, off, threads, _arguments, _lasting, defaults, overrides
    with _lock:
        previous = (session, off, threads, _arguments, _lasting, defaults, overrides)
        state = state or (None, False, _Threads(), {}, {}, {}, {})
        session, off, threads, _arguments, _lasting, defaults, overrides = state
    return previous


def _note_run(identity: "Identity", folder: "Path") -> None:
    global last_folder
    last_folder = folder
    if on_run is not None:
        on_run(identity, folder)


def _in_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def _prepare_exit() -> None:
    global _exit_prepared_in
    if _exit_prepared_in is None:
        atexit.register(_at_exit)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_forget_in_child)
    if _exit_prepared_in != os.getpid() and multiprocessing.parent_process() is not None:
        # A forked child of multiprocessing leaves through os._exit, and runs only these.
        multiprocessing.util.Finalize(None, _at_exit, exitpriority=100)
    _exit_prepared_in = os.getpid()


def _at_exit() -> None:
    global off
    stop(exiting=True)
    # A phase in a later exit handler must not start a run that nothing would end.
    off = True


def _forget_in_child() -> None:
    global session, threads, watcher, _lock, _arguments, _lasting
    # A child that trains beside its parent has a run of its own. A launcher's children are ranks.
    trains = session is not None and session.loops.looped
    parents = {"exporters", "run_id"} if trains else {"exporters"}
    if session is not None:
        for machine in session.loops.machines:
            machine.ending.forked()
        # The session's finalizers would close connections that the parent is using.
        _inherited.append(session)
    session, watcher, threads, _lock = None, None, _Threads(), threading.RLock()
    _arguments = {name: value for name, value in _arguments.items() if name not in parents}
    _lasting = {name: value for name, value in _lasting.items() if name not in parents}
