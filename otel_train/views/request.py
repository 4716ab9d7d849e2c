"""Reads the run that a user has named, and the ones to compare it with."""

from collections.abc import Sequence
from pathlib import Path

from otel_train.store.journal.locations import locate
from otel_train.store.reader.run import read_run
from otel_train.views.baseline import TOLERANCE, Comparison, compare
from otel_train.views.summary import RunReport


def read_report(
    names: Sequence[Path],
    run_id: str | None = None,
    baselines: Sequence[Path] = (),
    tolerance: float = TOLERANCE,
) -> tuple[RunReport, Comparison | None]:
    """Each name is a path or a run's id. Raises Unreadable if they or a baseline hold no run."""
    paths = [locate(name) for name in names] or [locate(None)]
    summary = RunReport(read_run(paths, run_id))
    bases: dict[tuple[str, ...], RunReport] = {}
    for baseline in baselines:
        found = locate(baseline, beside=paths)
        # A Collector's file holds several runs, and has no folder for each.
        in_input = not found.exists() and str(baseline) in summary.run.others
        base = RunReport(read_run(paths, str(baseline)) if in_input else read_run(found))
        whose = "the baseline" if len(baselines) == 1 else f"baseline {base.run.id}"
        summary.run.notes.extend(f"In {whose}: {note}" for note in base.run.notes)
        # A run that is given twice would pass for a rerun without noise.
        bases[(*_ids(base), str(base.table.step_s))] = base
    if any(_ids(base) == _ids(summary) for base in bases.values()):
        summary.run.notes.append("The baseline has the same ids as this run, and may be the same.")
    return summary, compare(summary, *bases.values(), tolerance=tolerance) if bases else None


def _ids(summary: RunReport) -> list[str]:
    return [summary.run.id, *(launch.id for launch in summary.run.launches)]
