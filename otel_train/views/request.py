"""Reads the run that a user has named, and the one to compare it with."""

from collections.abc import Sequence
from pathlib import Path

from otel_train.store.journal.locations import locate
from otel_train.store.reader.run import read_run
from otel_train.views.baseline import TOLERANCE, Comparison, compare
from otel_train.views.summary import RunReport


def read_report(
    names: Sequence[Path],
    run_id: str | None = None,
    baseline: Path | None = None,
    tolerance: float = TOLERANCE,
) -> tuple[RunReport, Comparison | None]:
    """Each name is a path or a run's id. Raises Unreadable if they or the baseline hold no run."""
    paths = [locate(name) for name in names] or [locate(None)]
    summary = RunReport(read_run(paths, run_id))
    if baseline is None:
        return summary, None
    found = locate(baseline, beside=paths)
    # A Collector's file holds several runs, and has no folder for each.
    in_input = not found.exists() and str(baseline) in summary.run.others
    base = RunReport(read_run(paths, str(baseline)) if in_input else read_run(found))
    summary.run.notes.extend(f"In the baseline: {note}" for note in base.run.notes)
    ids, base_ids = ([run.id, *(x.id for x in run.launches)] for run in (summary.run, base.run))
    if ids == base_ids:
        summary.run.notes.append("The baseline has the same ids as this run, and may be the same.")
    return summary, compare(summary, base, tolerance)
