"""`otel-train report`."""

import json
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from otel_train.store.journal.segments import Unreadable
from otel_train.views import gate, terminal
from otel_train.views.comparing.baseline import TOLERANCE
from otel_train.views.document import document
from otel_train.views.inputs.dumps import read_dumps
from otel_train.views.inputs.request import read_report
from otel_train.views.page import page

FAILED = 3
"""The exit status when `--fail-on` finds something."""


def report(
    *paths: Path,
    as_json: bool = False,
    html: Path | None = None,
    baseline: Path | Sequence[Path] = (),
    run_id: str | None = None,
    fail_on: Collection[str] = (),
    tolerance: float = TOLERANCE,
) -> int:
    """Print the diagnosis of the run at `paths`; with `html`, also write it there as a page.

    The paths may also hold traces of torch.profiler, or the dumps of torch's flight recorder.
    `baseline` is an earlier run to compare with, or several runs of the same code.
    `run_id` picks a run other than the newest.
    Raises Unreadable if they or the baseline hold no run, or if the page cannot be written.
    """
    baselines = [baseline] if isinstance(baseline, Path) else baseline
    gate.check(fail_on, has_baseline=bool(baselines))
    if (summary := None if run_id else read_dumps(paths)) is None:
        summary, comparison = read_report(paths, run_id, baselines, tolerance)
    elif not baselines:
        comparison = None
    else:
        raise Unreadable("The flight recorder's dumps have no steps to compare with a baseline.")

    # The page comes first, so that it is written even if the output is piped into `head`.
    if html is not None:
        _write(html, page.render(summary, comparison))
    if as_json:
        print(json.dumps(document(summary, comparison), indent=2, allow_nan=False))
    else:
        terminal.show(summary, comparison)
    if html is not None:
        print(f"Wrote {html}", file=sys.stderr)
    if found := gate.failures(fail_on, summary, comparison):
        print(f"otel-train: --fail-on found: {', '.join(found)}", file=sys.stderr)
    return FAILED if found else 0


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise Unreadable(f"Cannot write the page to {path}: {error.strerror}.") from error
