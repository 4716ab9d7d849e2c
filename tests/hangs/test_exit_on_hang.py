"""`exit_on_hang` ends a job whose verdict is stored, and no other."""

import time
from pathlib import Path

import psutil
import pytest

import otel_train as ot
from otel_train.base.settings import Settings
from otel_train.export.otlp.destinations import Destinations
from otel_train.runtime import hang_exit
from tests import jobs
from tests.diagnose.scenarios import report_of
from tests.hangs.running import AT, for_ever, train
from tests.hangs.test_real_hangs import hold_the_gil
from tests.hangs.test_standstill import by_subprocess, childs_pid
from tests.receiver import eventually, free_port


def stalls(rank, culprit, stall, settings):
    traced = ot.instrument(**{"hang_timeout": 2, "exit_on_hang": True, "wandb": False} | settings)
    traced(train)(lambda step: (rank, step) == (culprit, AT) and stall(), 2 * AT)


def assert_the_hang_leads(headline, culprit, kind):
    report = report_of("otel_runs")
    assert report["status"] == "hang"
    assert report["verdict"][0].startswith(headline)
    [hang] = report["hangs"]
    assert (hang["rank"], hang["kind"], hang["ended"]) == (culprit, kind, False)
    assert "exit_on_hang" in hang["evidence"]


def test_it_is_off_by_default():
    assert Settings(run_name="x").exit_on_hang is False


def test_all_ranks_exit_once_the_verdict_is_stored_and_sent(receiver):
    with jobs.Job(stalls, 2, 1, for_ever, {"endpoint": receiver.url}) as job:
        statuses = job.wait(60)
    # The waiting rank may first lose its peer, and raise.
    assert statuses in ([hang_exit.STATUS] * 2, [1, hang_exit.STATUS])
    assert "otel_train: hang: Rank 1 got stuck" in job.output(0) + job.output(1)
    assert all(receiver.received().named("hang", rank=rank) for rank in (0, 1))
    assert_the_hang_leads(f"Rank 1 got stuck in iteration at step {AT}", 1, "stuck")


@pytest.mark.slow
def test_the_stuck_child_goes_too_and_a_collector_that_is_down_delays_no_exit():
    with jobs.Job(stalls, 1, 0, by_subprocess, {"endpoint": f"127.0.0.1:{free_port()}"}) as job:
        child = psutil.Process(childs_pid())
        assert job.wait(60) == [hang_exit.STATUS]
    eventually(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert_the_hang_leads("Rank 0 got stuck", 0, "stuck")


@pytest.mark.slow
def test_a_rank_that_holds_the_gil_is_named_before_its_peer_exits():
    with jobs.Job(stalls, 2, 1, hold_the_gil, {}) as job:
        assert eventually(lambda: job.processes[0].exitcode, 60) == hang_exit.STATUS
    assert_the_hang_leads("Rank 1", 1, "silent")


def until_told():
    eventually(Path("go").exists, 120)


def starts_slowly(rank):
    traced = ot.instrument(hang_timeout=0.2, exit_on_hang=True, wandb=False)
    traced(train)(lambda step: step or until_told(), 1)


def cannot_store(rank):
    Destinations.is_stored = lambda self, deadline: False
    stalls(rank, 0, until_told, {"hang_timeout": 1})


@pytest.mark.parametrize("scenario", [starts_slowly, cannot_store])
def test_no_exit_before_the_first_step_or_without_a_stored_verdict(scenario):
    with jobs.Job(scenario) as job:
        eventually(lambda: "otel_train: hang:" in job.output(), 60)
        time.sleep(1)  # The watchdog looks at least eight times.
        Path("go").touch()
        assert job.wait() == [0]


RESTARTS = """
import os, time, torch, torch.distributed as dist
attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
# In torchrun's store, gloo would find the addresses of the first attempt.
dist.init_process_group("gloo", store=dist.FileStore(f"store{attempt}"), rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step, x in enumerate(torch.utils.data.DataLoader(torch.ones(20, 4))):
    if (step, rank, attempt) == (10, 1, "0"):
        time.sleep(600)
    model(x).mean().backward()
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_torchrun_restarts_the_job():
    launcher = ["-m", "otel_train", "run", *jobs.torchrun(2, "--max-restarts=1")]
    env = {"OTEL_TRAIN_EXIT_ON_HANG": "true", "OTEL_TRAIN_HANG_TIMEOUT": "4"}
    env |= {"OTEL_TRAIN_RUN_ID": "run"}
    done = jobs.script(RESTARTS, launcher=launcher, env=env)
    assert done.returncode == 0, done.stderr
    report = report_of("otel_runs")
    assert (report["launches"], report["state"]) == (2, "finished")
    assert [(each["rank"], each["step"]) for each in report["hangs"]] == [(1, 10)]
