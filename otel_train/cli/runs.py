"""`otel-train runs`."""

import io
import json
import math
import shutil
import sys
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from otel_train.diagnose import wording
from otel_train.views import terminal
from otel_train.views.fleet.hosts import KINDS, ranked_hosts
from otel_train.views.fleet.listing import list_runs
from otel_train.views.grids.tables import Grid

_WORDS = ["run", "state", "verdict", "start"]
_NUMBERS = ["length", "ranks", "steps", "step time", "lost device-h"]
_DISPENSABLE = ("length", "steps", "ranks", "start")
"""A narrow terminal loses these columns, in this order."""
_MOST_IDS = 3


def runs(path: Path, as_json: bool, hosts: bool = False) -> None:
    """List the runs below `path`, the newest first; or the `hosts` that their verdicts blame."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    listed = list_runs(path, _warn)
    if as_json:
        print(json.dumps(ranked_hosts(listed) if hosts else listed, indent=2))
    elif not listed:
        print(f"{path} holds no runs.")
    elif hosts:
        _show_hosts(listed)
    else:
        _show_runs([[*_WORDS, *_NUMBERS, "owner", "headline"], *map(_cells, listed)])


def _warn(error: Exception) -> None:
    print(terminal.printable(f"otel-train: {error}"), file=sys.stderr)


def _cells(run: dict[str, Any]) -> list[str]:
    known = ["-"] * (2 + len(_NUMBERS))
    if run["start"] is not None:
        step_s, lost_h = run["step_seconds"], run["lost_device_hours"]
        known = [
            run["status"],
            run["start"][:16].replace("T", " "),
            wording.duration(run["seconds"]),
            *(f"{run[name]:,}" for name in ("world_size", "iterations")),
            "-" if step_s is None else wording.duration(step_s),
            f"{lost_h:,.2f}",
        ]
    cells = [run["run_id"], run["state"], *known, run["owner"] or "-", run["headline"] or "-"]
    return list(map(terminal.printable, cells))


def _show_runs(rows: list[list[str]]) -> None:
    """Print the table without Rich, which is slow to lay out hundreds of rows."""
    columns = {column[0]: _aligned(column) for column in zip(*rows, strict=True)}
    # In a file or a pipe, a run stays whole and on one line, where grep finds it.
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf

    def too_wide() -> bool:
        return sum(len(column[0]) + 2 for column in columns.values()) - 2 > room

    apart, headlines = "\n  " if too_wide() else "  ", columns.pop("headline")
    for header in _DISPENSABLE:
        if too_wide():
            del columns[header]
    for *cells, headline in zip(*columns.values(), headlines, strict=True):
        print("  ".join(cells), headline.rstrip(), sep=apart)


def _aligned(column: tuple[str, ...]) -> list[str]:
    width = max(map(cell_len, column))
    pad = str.rjust if column[0] in _NUMBERS else str.ljust
    return [pad(cell, width + len(cell) - cell_len(cell)) for cell in column]


def _show_hosts(listed: list[dict[str, Any]]) -> None:
    rows = [
        [
            each["host"],
            ", ".join(each["run_ids"][:_MOST_IDS]),
            f"{each['blamed_runs']:,} of {each['runs']:,}",
            *(f"{each[kind]:,}" for kind in KINDS),
        ]
        for each in ranked_hosts(listed)
    ]
    if rows:
        headers = ["host", "latest runs that blame it", "blamed in", *KINDS]
        terminal.show_grid(Grid(headers, rows, labels=2, folded=(1,)))
    else:
        read = sum(run["hosts"] is not None for run in listed)
        print(f"No host is blamed in {wording.count(read, 'run')}.")
