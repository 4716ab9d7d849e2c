"""`otel-train profile` asks a running job for a profile, waits for it, and prints the report."""

import contextlib
import secrets
import sys
import time
from pathlib import Path

from otel_train.base.profiles import Plan
from otel_train.cli.report import report
from otel_train.diagnose import wording
from otel_train.diagnose.failures import progress
from otel_train.store.journal import mail, reader, traces
from otel_train.store.journal.segments import Unreadable
from otel_train.views.terminal import printable
from otel_train.views.watch.follower import Follower
from otel_train.views.watch.status import CHECKING, HUNG, Status, status_of

PATIENCE_S = 15.0
"""A rank has this long for its first answer, while the job makes steps."""
_PERIOD_S = 0.5


def profile(path: Path, steps: int, ranks: tuple[int, ...] | None) -> int:
    """Raises Unreadable, with the reason, if no rank gives a trace."""
    with contextlib.closing(Follower(path)) as follower:
        follower.refresh(settle=True)
        if follower.summary is None:
            raise Unreadable(f"{path} holds no run.")
        launch = follower.summary.run.launches[-1]
        _check(status_of(follower, path), is_recording=False)
        if 0 not in (folders := _journals(follower, launch.id)):
            raise Unreadable("Rank 0 takes the request, and its journal is not on this disk.")
        if ranks and ranks[-1] >= launch.world_size:
            raise Unreadable(f"The job has only {wording.count(launch.world_size, 'rank')}.")
        name, plan = f"profile-{secrets.token_hex(6)}", Plan(steps=steps, ranks=ranks)
        try:
            mail.write(folders[0] / (name + mail.REQUEST), plan)
        except OSError as error:
            raise Unreadable(f"To ask, we must write to {folders[0]}: {error.strerror}.") from None
        try:
            _say(f"Asked run {follower.summary.run.id} to profile {wording.count(steps, 'step')}.")
            answers = _wait(follower, path, launch.id, folders, name)
        finally:
            for file in [each for folder in folders.values() for each in folder.glob(f"{name}.*")]:
                with contextlib.suppress(OSError):
                    file.unlink()
    return report(*_traces(answers, plan.ranks_of(launch.world_size), folders))


def _journals(follower: Follower, launch_id: str) -> dict[int, Path]:
    owners = {each: reader.owner(each) for each in follower.reader.source.journals}
    return {own[1]: each for each, own in owners.items() if own and own[0] == launch_id}


def _check(status: Status, *, is_recording: bool) -> None:
    """Raise Unreadable if no step is to be expected."""
    if status.state == HUNG:
        raise Unreadable(f"The job hangs ({status.step}). `otel-train report` says where.")
    if status.state not in (progress.RUNNING, CHECKING):
        raise Unreadable(f"The job is not training: its state is {status.state} ({status.step}).")
    if status.overdue and not is_recording:
        raise Unreadable(
            f"The job makes no steps ({status.step}). It hangs, validates or saves: "
            "ask again once `otel-train watch` shows that it goes on."
        )


def _wait(
    follower: Follower, path: Path, launch_id: str, folders: dict[int, Path], name: str
) -> dict[int, mail.Answer]:
    """Return the last answers of the ranks on this disk. Those that start late join `folders`."""
    due_s, first_step, was_overdue = time.monotonic() + PATIENCE_S, None, False
    while True:
        time.sleep(_PERIOD_S)
        # Before the answers, as a job that ends gives its last answer first.
        follower.refresh()
        status = status_of(follower, path)
        folders |= _journals(follower, launch_id)
        answers = {n: a for n, folder in folders.items() if (a := mail.read_answer(folder, name))}
        began = next((a.first_step for a in answers.values() if a.first_step is not None), None)
        if began is not None and began != first_step:
            _say(f"Profiling from step {began:,}. The job pauses while it writes the traces.")
            first_step, due_s = began, time.monotonic() + PATIENCE_S
        if status.overdue and not was_overdue and first_step is not None:
            _say(f"Still waiting ({status.step}). Ctrl-C leaves the job as it is.")
        was_overdue = status.overdue
        is_late = time.monotonic() > due_s
        if 0 in answers:
            here = [answers.get(rank) for rank in answers[0].ranks if rank in folders]
            is_known = answers[0].first_step is not None or answers[0].problem
            if is_known and all(a.is_stored or a.problem if a else is_late for a in here):
                return answers
        if launch_id not in list(follower.reader.launches)[-1:]:
            raise Unreadable("A newer run or launch has begun. Ask again, with the run's folder.")
        _check(status, is_recording=first_step is not None)
        if is_late and 0 not in answers:
            raise Unreadable(f"The job does not answer ({status.step}). Ask once it makes steps.")


def _traces(
    answers: dict[int, mail.Answer], asked: list[int], folders: dict[int, Path]
) -> list[Path]:
    """Return the stored traces, and say why the others are missing."""
    files, lead = [], answers[0]
    problems: dict[str, list[int]] = {}
    for rank in asked:
        answer = answers.get(rank)
        if rank not in lead.ranks:
            problem = lead.problem or "rank 0 cannot reach other ranks without the job's store"
        elif rank not in folders:
            problem = f"it goes to another disk, in the run's {traces.FOLDER}/{lead.first_step}"
        elif answer is None or answer.first_step is None or not answer.is_stored:
            problem = (answer and answer.problem) or "no answer came"
        else:
            files.append(traces.trace_path(folders[rank].parent, answer.first_step, rank))
            continue
        problems.setdefault(problem, []).append(rank)
    lines = [f"No trace of {wording.ranks(ranks)}: {why}." for why, ranks in problems.items()]
    if not files:
        raise Unreadable(printable(" ".join(lines)))
    for line in [*lines, f"The traces are in {files[0].parent}, and open in ui.perfetto.dev."]:
        _say(line)
    return files


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
