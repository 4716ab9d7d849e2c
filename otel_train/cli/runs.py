"""`otel-train runs`."""

import json
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

from otel_train.diagnose import wording
from otel_train.diagnose.failures import progress
from otel_train.store.journal import reader
from otel_train.store.journal.locations import later_runs
from otel_train.store.journal.segments import Unreadable
from otel_train.store.reader.run import read_run
from otel_train.views import terminal, verdict
from otel_train.views.summary import RunReport
from otel_train.views.tables import Grid

_FIELDS = ("run_name", "start", "seconds", "world_size", "iterations", "launches", "status")


def runs(path: Path, as_json: bool) -> None:
    """List the runs below `path`, the newest first. A run brings those of its later models."""
    paths = [path, *later_runs(path)]
    found = reader.by_run(folder for each in paths for folder in reader.folders_below(each))
    listed = [_describe(run_id, folders) for run_id, folders in found.items()]
    if as_json:
        print(json.dumps(listed, indent=2))
    elif listed:
        headers = ["run", "state", "verdict", "start", "length", "ranks", "steps"]
        terminal.show_grid(Grid(headers, list(map(_cells, listed)), labels=4, folded=(0,)))
    else:
        print(f"{path} holds no runs.")


def _describe(run_id: str, journals: list[Path]) -> dict[str, Any]:
    folders = list(dict.fromkeys(journal.parent for journal in journals))
    known = {"run_id": run_id, "path": str(folders[0])}
    try:
        summary = RunReport(read_run(folders, run_id, progress=False))
    except Unreadable as error:
        print(terminal.printable(f"otel-train: {error}"), file=sys.stderr)
        return known | dict.fromkeys(_FIELDS) | {"state": progress.UNKNOWN}
    launches = summary.run.launches
    start_s = min(each.time.start_s for each in launches)
    values = (
        summary.run.name,
        datetime.fromtimestamp(start_s).astimezone().isoformat(timespec="seconds"),
        max(each.time.end_s for each in launches) - start_s,
        summary.world_size,
        summary.iterations,
        len(launches),
        verdict.status(verdict.statements(summary)),
    )
    return known | dict(zip(_FIELDS, values, strict=True)) | {"state": summary.state}


def _cells(run: dict[str, Any]) -> list[str]:
    if run["start"] is None:
        return [run["run_id"], run["state"], *"-----"]
    start, length = run["start"][:16].replace("T", " "), wording.duration(run["seconds"])
    counts = (f"{run[name]:,}" for name in ("world_size", "iterations"))
    return [run["run_id"], run["state"], run["status"], start, length, *counts]
