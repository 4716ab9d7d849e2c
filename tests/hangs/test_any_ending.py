"""Whenever and however one rank ends a job, the verdict is not `healthy`, and names that rank.

`ENDINGS=200 pytest tests/hangs/test_any_ending.py` takes more draws. Each start is a real one.
"""

import contextlib
import itertools
import os
import random
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from otel_train.store.journal.segments import Unreadable
from otel_train.store.reader.run import read_run
from otel_train.views import verdict
from otel_train.views.summary import RunReport
from tests import jobs
from tests.receiver import eventually, free_port

pytestmark = pytest.mark.slow

PHASES = ["dataloading", "forward", "backward", "optimizer_step", "other", "checkpoint_save"]
AT_EXIT = ["last line", "exit handler"]
MOMENTS = ["imports", "before the group", "set-up", *PHASES, "between loops", *AT_EXIT]
SIGNALS = ["SIGTERM", "SIGKILL", "SIGSEGV"]
WAYS = ["exception", "sys.exit", "SystemExit", *SIGNALS, "hang"]


def draws(count):
    """Each pair of a moment and a way comes once, before any comes again."""
    chance, pairs = random.Random(22), list(itertools.product(MOMENTS, WAYS))
    # Python ignores what an exit handler raises.
    pairs = [(m, way) for m, way in pairs if m != "exit handler" or way in (*SIGNALS, "hang")]
    chance.shuffle(pairs)
    for moment, way in itertools.islice(itertools.cycle(pairs), count):
        # A forked rank imports nothing, and runs no exit handler.
        forks = moment not in ("imports", "exit handler") and chance.random() < 0.5
        yield (
            moment,
            way,
            chance.randrange(2),
            chance.randrange(24),
            "spawn" if forks else "torchrun",
        )


@contextlib.contextmanager
def started(*arguments):
    launcher = [sys.executable, *jobs.torchrun(2)] if arguments[-1] == "torchrun" else []
    script = Path(__file__).with_name("ending_job.py")
    variables = {"PYTHONPATH": str(jobs.ROOT), "OTEL_TRAIN_WANDB": "false"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    variables |= {"OTEL_TRAIN_HANG_TIMEOUT": "2"} if "hang" in arguments else {}
    command = [sys.executable, "-m", "otel_train", "run", *launcher, script, *map(str, arguments)]
    with open("log", "w") as log:
        job = psutil.Popen(
            command, env=os.environ | variables, stdout=log, stderr=subprocess.STDOUT
        )
    try:
        yield job
    finally:
        with contextlib.suppress(psutil.Error):
            for process in [*job.children(recursive=True), job]:
                process.kill()
        job.wait()
    assert "internal error" not in Path("log").read_text()


def said():
    with contextlib.suppress(Unreadable):
        return verdict.statements(RunReport(read_run(Path("otel_runs"), progress=False)))
    return []


def is_alone(culprit):
    ranks = read_run(Path("otel_runs"), progress=False).launches[-1].progress
    return not psutil.pid_exists(ranks[1 - culprit].pid)


@pytest.mark.parametrize(
    ("moment", "way", "culprit", "step", "launcher"), list(draws(int(os.environ.get("ENDINGS", 3))))
)
def test_the_rank_that_ends_a_job_leads_its_verdict(moment, way, culprit, step, launcher):
    with started(moment, way, culprit, step, launcher) as job:
        if way == "hang":
            eventually(Path("hangs").exists, 120)
            # After its training nobody waits for it, so it stays until the job's time is up.
            at_exit = moment in AT_EXIT
            eventually(lambda: is_alone(culprit) if at_exit else said()[0].status == "hang", 120)
            ranks = job.children(recursive=True) if launcher == "spawn" else [job]
            for process in ranks:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate()
        assert job.wait(180) != 0
    summary = RunReport(read_run(Path("otel_runs"), progress=False))
    first = verdict.statements(summary)[0]
    assert (first.status in ("failure", "hang"), first.ranks) == (True, (culprit,)), first
    assert summary.state in ("failed", "silent")
    assert len(list(Path("otel_runs").iterdir())) == 1
    assert f"otel-train: {first.headline}" in Path("log").read_text()
    if way != "hang":
        failure = summary.failures[0]
        assert (failure.rank, failure.signal) == (culprit, way if way in SIGNALS else None)
        if way in ("exception", "sys.exit", "SIGSEGV"):
            assert [each.function for each in failure.code] == ["end"]
        if way == "exception" and moment in PHASES:
            assert failure.phase == moment


@pytest.mark.parametrize(
    ("way", "launcher"), [("none", "spawn"), ("sys.exit(0)", "torchrun"), ("early stop", "spawn")]
)
def test_a_sound_ending_is_no_failure(way, launcher):
    with started("never", way, 0, 1, launcher) as job:
        assert job.wait(180) == 0
    summary = RunReport(read_run(Path("otel_runs"), progress=False))
    assert (summary.state, summary.failures, summary.hangs) == ("finished", [], [])
    # On a busy machine, what is found about the speed may be true.
    speed = summary.diagnosis.findings or summary.diagnosis.stragglers or summary.diagnosis.doubts
    assert speed or verdict.status(verdict.statements(summary)) == "healthy"
