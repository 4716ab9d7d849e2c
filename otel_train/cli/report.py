"""`otel-train report`."""

import json
import sys
from pathlib import Path

from otel_train.journal.segments import Unreadable
from otel_train.report import page, terminal
from otel_train.report.baseline import compare
from otel_train.report.document import document
from otel_train.report.phases import PhaseTable
from otel_train.report.run import read_run
from otel_train.report.summary import RunReport


def report(
    *paths: Path,
    as_json: bool = False,
    html: Path | None = None,
    baseline: Path | None = None,
    run_id: str | None = None,
) -> None:
    """Print the diagnosis of the run at `paths`; with `html`, also write it there as a page.

    `baseline` is an earlier run to compare with. `run_id` picks a run other than the newest.
    Raises Unreadable if they or the baseline hold no run, or if the page cannot be written.
    """
    summary, comparison = RunReport(read_run(paths, run_id)), None
    if baseline is not None:
        base = read_run(baseline)
        comparison = compare(summary.table, PhaseTable([x.table for x in base.launches]), base.id)
        summary.run.notes.extend(f"In the baseline: {note}" for note in base.notes)

    # The page comes first, so that it is written even if the output is piped into `head`.
    if html is not None:
        _write(html, page.render(summary, comparison))
    if as_json:
        print(json.dumps(document(summary, comparison), indent=2, allow_nan=False))
    else:
        terminal.show(summary, comparison)
    if html is not None:
        print(f"Wrote {html}", file=sys.stderr)


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise Unreadable(f"Cannot write the page to {path}: {error.strerror}.") from error
