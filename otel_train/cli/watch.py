"""`otel-train watch` refreshes the view until it is interrupted, or prints it once."""

import contextlib
import io
import json
import math
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text

from otel_train.store.journal.segments import Unreadable
from otel_train.views.document import document
from otel_train.views.summary import RunReport
from otel_train.views.terminal import printable
from otel_train.views.watch import view
from otel_train.views.watch.follower import Follower
from otel_train.views.watch.status import Status, status_of

REFRESH_S = 2.0
PLAIN_EVERY_S = 60.0
"""Without a terminal, a view is printed this often, and whenever the state or verdict changes."""


def watch(path: Path, once: bool, as_json: bool = False) -> int:
    """Follow the newest run at `path`, which need not exist yet, until Ctrl-C.

    Raises Unreadable if `path` is a file other than a journal, or if `once` finds no run.
    """
    if path.is_file() and path.suffix != ".journal":
        raise Unreadable(f"{path} is a file, and watch follows journals. Try otel-train report.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A login shell's locale may be ASCII, and a host's name or a message need not be.
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(highlight=False)
    in_terminal = sys.stdout.isatty() and not console.is_dumb_terminal
    if once or as_json:
        summary, status = _settled(path)
        if as_json:
            print(json.dumps(document(summary) | {"now": status.now}, indent=2, allow_nan=False))
        else:
            _print(console, status, in_terminal)
    elif in_terminal:
        _show_live(console, path)
    else:
        _print_changes(console, path)
    return 0


def _settled(path: Path) -> tuple[RunReport, Status]:
    with contextlib.closing(Follower(path)) as follower:
        follower.refresh(settle=True)
        if follower.summary is None:
            raise Unreadable(" ".join([f"{path} holds no run.", *follower.reader.source.notes[:3]]))
        return follower.summary, status_of(follower, path)


def _statuses(path: Path) -> Iterator[Status]:
    with contextlib.closing(Follower(path)) as follower:
        while True:
            due_s = time.monotonic() + REFRESH_S
            follower.refresh()
            yield status_of(follower, path)
            time.sleep(max(0.0, due_s - time.monotonic()))


@contextlib.contextmanager
def _until_stopped() -> Iterator[None]:
    """Let SIGTERM stop us as Ctrl-C does, so that the terminal gets its cursor and screen back."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _show_live(console: Console, path: Path) -> None:
    status, first = None, Text(printable(f"Reading {path} ..."))
    with _until_stopped(), Live(first, console=console, screen=True, auto_refresh=False) as live:
        live.refresh()
        for status in _statuses(path):
            live.update(view.screen(status, console), refresh=True)
    if status is not None:
        _print(console, status, in_terminal=True)


def _print_changes(console: Console, path: Path) -> None:
    printed, due_s = None, -math.inf
    with _until_stopped():
        for status in _statuses(path):
            if status.gist != printed or time.monotonic() >= due_s:
                print(time.strftime("--- %Y-%m-%d %H:%M:%S"))
                _print(console, status, in_terminal=False)
                printed, due_s = status.gist, time.monotonic() + PLAIN_EVERY_S


def _print(console: Console, status: Status, in_terminal: bool) -> None:
    if in_terminal:
        console.print(view.page(status, console))
    else:
        print(view.plain(status), flush=True)
