"""`otel-train profile`, on jobs that run."""

import contextlib
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import otel_train as ot
from otel_train.cli import main
from tests import jobs
from tests.diagnose.scenarios import report_of
from tests.models import loader, setup, update, weights
from tests.receiver import eventually
from tests.test_capture import marked, slow_export, stored, traced

pytestmark = pytest.mark.slow


def train(steps=None, hangs=False):
    """Without `steps`, it goes on until the test lets it end."""
    model, optimizer = setup()
    model = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    for step, batch in enumerate(loader(5000, delay_s=0 if steps else 0.03), 1):
        update(model, optimizer, batch)
        if step == 20:
            Path("training").touch()
            time.sleep(1000 if hangs else 0)
        ends = torch.tensor(float(step == steps if steps else Path("end").exists()))
        if dist.is_initialized():
            dist.all_reduce(ends)
        if ends:
            return step, weights(model)
    raise AssertionError("the test never let it end")


def _job(rank, given, hangs=False, own_profiler=False, disks=False):
    torch.profiler.profile.export_chrome_trace = slow_export(1.0 + rank)
    given = given | ({"dir": f"disk{rank}"} if disks else {})
    with torch.profiler.profile() if own_profiler else contextlib.nullcontext():
        steps, result = ot.instrument(**given)(train)(hangs=hangs)
    ot.shutdown()
    return result == train(steps)[1]


@contextlib.contextmanager
def running(world_size, *args):
    with jobs.Job(_job, world_size, *args) as job:
        eventually(lambda: Path("training").exists() and any(Path().glob("*/*/*0/*.journal")))
        yield job


def finish(job):
    Path("end").touch()
    assert set(job.wait()) == {0} and "internal error" not in job.output(), job.output()
    assert all(job.results), "the weights differ from those of an untraced job"


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_running_job_is_profiled_and_goes_on_unharmed(world_size, capsys):
    with running(world_size, {}) as job:
        assert main(["profile"]) == 0
        assert main(["profile", "--ranks", "2"]) == 1
        finish(job)
    out, err = capsys.readouterr()
    first = min(stored().values())[0]
    steps = list(range(first, first + 3))
    assert stored() == {f"{first}/rank-{rank}": steps for rank in range(world_size)}
    assert f"Profiling from step {first:,}" in err and "The job has only" in err
    assert f"Profile from step {first}" in out and "aten::" in out
    report = report_of("otel_runs")
    assert marked(jobs.recorded()) == [*steps, first + 3, first + 4]
    assert not [each for each in report["stalls"] if first <= each["step"] < first + 5]
    assert not report["stragglers"] and not report["hangs"]
    assert report["goodput"]["lost_seconds"]["profiling"] > 0.9 * world_size


def test_ranks_without_a_shared_disk_agree_through_the_store(capsys):
    with running(2, {}, False, False, True) as job:
        eventually(lambda: any(Path("disk1").glob("*/*/*.journal")))
        assert main(["profile", "disk1"]) == 1
        assert main(["profile", "disk0", "--steps", "2"]) == 0
        finish(job)
    assert list(stored("disk0").values()) == list(stored("disk1").values()) != []
    err = capsys.readouterr().err
    assert "Rank 0 takes the request" in err and "rank 1: it goes to another disk" in err


def test_a_job_with_its_own_profiler_says_so(capsys):
    with running(1, {}, False, True) as job:
        assert main(["profile"]) == 1
        finish(job)
    assert "the job runs a profiler of its own" in capsys.readouterr().err


@pytest.mark.parametrize(
    "given, answer", [({"hang_timeout": 1}, "The job hangs"), ({}, "The job makes no steps")]
)
def test_a_hung_job_gets_an_answer(given, answer, capsys):
    with running(1, given, True):
        assert main(["profile"]) == 1
    assert answer in capsys.readouterr().err and not list(Path().glob("**/*.request"))


def test_an_ended_job_gets_an_answer(capsys):
    traced()
    assert main(["profile"]) == main(["profile", "nowhere"]) == 1
    err = capsys.readouterr().err
    assert "its state is finished" in err and "holds no run" in err
