"""Reads the run that a user has named, and the ones to compare it with."""

from collections.abc import Sequence
from pathlib import Path

from otel_train.store.journal.locations import locate
from otel_train.store.reader.run import read_run
from otel_train.views.comparing.baseline import TOLERANCE, Comparison, compare
from otel_train.views.inputs.profile_input import compare_profiles, read_profiles, with_profiles
from otel_train.views.summary import RunReport


def read_report(
    names: Sequence[Path],
    run_id: str | None = None,
    baselines: Sequence[Path] = (),
    tolerance: float = TOLERANCE,
) -> tuple[RunReport, Comparison | None]:
    """Each name is a path or a run's id. Raises Unreadable if they or a baseline hold no run.

    A path may also hold traces of torch.profiler, and a run comes with its newest profile.
    """
    paths = [locate(name) for name in names] or [locate(None)]
    summary = _read(paths, run_id)
    bases: dict[tuple[str, ...], RunReport] = {}
    for baseline in baselines:
        found = locate(baseline, beside=paths)
        # A Collector's file holds several runs, and has no folder for each.
        in_input = not found.exists() and str(baseline) in summary.run.others
        base = _read(paths, str(baseline)) if in_input else _read([found], None)
        whose = "the baseline" if len(baselines) == 1 else f"baseline {base.run.id}"
        summary.run.notes.extend(f"In {whose}: {note}" for note in base.run.notes)
        # A run that is given twice would pass for a rerun without noise.
        bases[(*_ids(base), str(base.table.step_s if _is_traced(base) else found))] = base
    compare_profiles(summary, list(bases.values()), tolerance)
    bases = {key: base for key, base in bases.items() if _is_traced(summary) and _is_traced(base)}
    if any(_ids(base) == _ids(summary) for base in bases.values()):
        summary.run.notes.append("The baseline has the same ids as this run, and may be the same.")
    return summary, compare(summary, *bases.values(), tolerance=tolerance) if bases else None


def _read(paths: list[Path], run_id: str | None) -> RunReport:
    return (None if run_id else read_profiles(paths)) or with_profiles(read_run(paths, run_id))


def _is_traced(summary: RunReport) -> bool:
    return not (summary.profiles and summary.profiles.alone)


def _ids(summary: RunReport) -> list[str]:
    return [summary.run.id, *(launch.id for launch in summary.run.launches)]
