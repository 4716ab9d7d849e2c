"""Reads profiles into a report: the traces that a user has named, or a run's newest."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from otel_train.diagnose import wording
from otel_train.diagnose.findings import REGRESSION
from otel_train.diagnose.profiles.checks import diagnose_profiles
from otel_train.diagnose.profiles.profile import Profile, summarize
from otel_train.store import profiles as stored
from otel_train.store.journal import reader
from otel_train.store.journal.limits import Unreadable
from otel_train.store.journal.traces import FOLDER
from otel_train.store.reader.run import Run, run_without_steps
from otel_train.views.profiles.change import compare
from otel_train.views.profiles.report import Profiles
from otel_train.views.summary import RunReport


def read_profiles(paths: Sequence[Path]) -> RunReport | None:
    """Return None if the paths hold journals, or no traces. Raises Unreadable if all are bad."""
    if not all(each.exists() and not reader.folders_below(each) for each in paths):
        return None
    if not (files := stored.find_traces(paths)):
        return None
    notes: list[str] = []
    profiles = _read(files, notes, alone=True)
    hosts = {each.rank: each.host for each in profiles.ranks}
    summary = RunReport(run_without_steps(profiles.name, hosts, profiles.world_size))
    summary.profiles, summary.diagnosis = profiles, profiles.diagnosis
    summary.iterations = profiles.shown.steps
    summary.missing_ranks = sorted(set(range(profiles.world_size)) - hosts.keys())
    summary.run.notes[:] = notes
    return summary


def with_profiles(run: Run) -> RunReport:
    """Return the run's report with its newest profile. One that is damaged gets only a note."""
    summary = RunReport(run)
    folders = [each / FOLDER for each in run.folders if (each / FOLDER).is_dir()]
    try:
        if files := stored.find_traces(folders):
            summary.profiles = _read(files, run.notes, alone=False)
    except (Unreadable, OSError) as error:
        run.notes.append(f"Left out the run's profile: {error}")
    return summary


def compare_profiles(summary: RunReport, bases: list[RunReport], tolerance: float) -> None:
    """Add the change against the baselines' middle profile, if both sides have one."""
    own, others = summary.profiles, [each.profiles for each in bases if each.profiles]
    if not (own and others):
        if bases and any(each and each.alone for each in (own, *others)):
            raise Unreadable(
                "A profile can be compared only with a profile, or a run that has one."
            )
        return
    base = sorted(others, key=lambda each: each.shown.step_s)[len(others) // 2]
    before = next((each for each in base.ranks if each.rank == own.shown.rank), base.shown)
    change = compare(own.shown, before, base.name, tolerance)
    diagnosis = replace(
        own.diagnosis,
        found=[*filter(None, [change.regression]), *own.diagnosis.found],
        doubts=[*own.diagnosis.doubts, *filter(None, [change.doubt])],
        checked=[*own.diagnosis.checked, *([] if change.doubt else [REGRESSION])],
    )
    summary.profiles = replace(own, diagnosis=diagnosis, change=change)
    if own.alone:
        summary.diagnosis = diagnosis


def _read(files: list[Path], notes: list[str], *, alone: bool) -> Profiles:
    """Take each rank's first file that can be read."""
    by_rank: dict[int, Profile] = {}
    used, older, problems = [], [], []
    for file in files:
        try:
            profile = (
                None if stored.stated_rank(file) in by_rank else summarize(stored.read_trace(file))
            )
        except Unreadable as error:
            problems.append(str(error))
            continue
        if profile is None or by_rank.setdefault(profile.rank, profile) is not profile:
            older.append(file)
        else:
            used.append(file)
    if not by_rank:
        raise Unreadable(problems[0])
    notes += [f"Left out a trace: {problem}" for problem in problems]
    if older:
        notes.append(
            f"Left out {wording.count(len(older), 'older trace')} of the same ranks, such as "
            f"{older[0].name}. Name a file to read it."
        )
    name, folder = used[0].name, used[0].absolute().parent
    ranks = [by_rank[rank] for rank in sorted(by_rank)]
    if folder.name.isdecimal() and folder.parent.name == FOLDER:
        # The profiler counts its own steps, and the folder has the job's number.
        name = f"from step {int(folder.name)}"
        ranks = [replace(each, first_step=int(folder.name)) for each in ranks]
    elif len(used) > 1:
        name = os.path.basename(os.path.commonpath([each.absolute() for each in used]))
    if any(each.gpu and each.gpu.devices > 1 for each in ranks):
        notes.append(
            "A trace has several GPUs. They count as one, which is busy if any of them is."
        )
    if not all(each.steps for each in ranks):
        notes.append("The profile marks no steps. For times per step, call the profiler's step().")
    name = name.encode(errors="replace").decode()
    diagnosis = diagnose_profiles(ranks)
    if problems:
        diagnosis.doubts.append(f"We cannot read {wording.count(len(problems), 'trace')}.")
    return Profiles(name=name, ranks=ranks, diagnosis=diagnosis, alone=alone)
