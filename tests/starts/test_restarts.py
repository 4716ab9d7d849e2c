"""A job that torchrun starts again is one run, whatever becomes of its store."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from otel_train.cli import main
from tests import jobs
from tests.diagnose.scenarios import report_of
from tests.frameworks.test_runner import RUN, runs
from tests.hangs.running import traced, train
from tests.receiver import free_port
from tests.starts.running import job, write

THREE_LAUNCHES = """
import os
count, last = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["WORLD_SIZE"]) - 1
fails = os.environ["RANK"] == str(last)
if fails and count == "1":
    import absent
import torch, otel_train as ot
from tests.hangs.running import train
ot.init(**SETTINGS)
if last:
    torch.distributed.init_process_group("gloo")

def each_step(step):
    if fails and (count, step) == ("0", 8):
        raise OSError("the disk is gone")

train(each_step, 10)
if last:
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
"""


def by_torchrun(count):
    """The variables of a launch that has a store of its own."""
    Path("agent").mkdir(exist_ok=True)
    return {
        "TORCHELASTIC_RESTART_COUNT": str(count),
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCHELASTIC_ERROR_FILE": os.path.abspath(f"agent/attempt_{count}/0/error.json"),
    }


def check_three_launches(folder, last_rank):
    assert len(list(Path(folder).iterdir())) == 1
    report = report_of(folder)
    assert (report["state"], report["status"], report["launches"]) == ("finished", "finding", 3)
    assert report["verdict"][0] == "The run finished, after 2 restarts."
    assert report["verdict"][1].startswith(
        f"Rank {last_rank} failed in start-up. That ended launch 2"
    )
    assert report["verdict"][2].startswith(
        f"Rank {last_rank} failed at step 8. That ended launch 1"
    )
    restarts = [(each["launch"], each["ranks"]) for each in report["restarts"]]
    assert restarts == [(2, [last_rank]), (1, [last_rank])]
    assert [each["repeated_steps"] for each in report["restarts"]] == [0, 8]
    return report


@pytest.mark.parametrize("settings", [{}, {"run_name": "mine"}, {"run_id": "id", "dir": "there"}])
def test_a_later_launch_that_dies_in_start_up(settings):
    folder = settings.get("dir", "otel_runs")
    for count in range(3):
        with job(f"SETTINGS = {settings}{THREE_LAUNCHES}", env=by_torchrun(count)) as started:
            started.wait()
        if count == 1:
            report = report_of(folder)
            assert (report["status"], report["state"]) == ("failure", "failed")
            assert report["verdict"][0] == "Rank 0 failed in start-up."
    report = check_three_launches(folder, 0)
    lost, first = report["goodput"]["lost_seconds"], report["restarts"][1]
    assert first["repeated_seconds"] == pytest.approx(lost["repeated_steps"])
    cost_s = sum(each["cost_seconds"] for each in report["restarts"])
    assert lost["repeated_steps"] + lost["downtime"] < cost_s < sum(lost.values())
    assert main(["report", folder, "--fail-on", "failure"]) == 0


def fails_once(rank):
    def each_step(step):
        assert (os.environ["TORCHELASTIC_RESTART_COUNT"], rank, step) != ("0", 1, 3)

    traced(train)(each_step, 5)


def test_without_the_command_and_without_a_lasting_store():
    for count in range(2):
        with jobs.Job(fails_once, 2, env=by_torchrun(count)) as started:
            started.wait()
    report = report_of("otel_runs")
    assert (len(runs()), report["state"], report["restarts"][0]["ranks"]) == (1, "finished", [1])


def agents(count, before, after, *options):
    """Run that many torchruns of one job, whose ranks get a new store in each launch."""
    torchrun = ["-m", "torch.distributed.run", f"--nnodes={count}", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", *options]
    env = os.environ | {"PYTHONPATH": str(jobs.ROOT), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    words = [sys.executable, *before, *torchrun, *after, "train.py"]
    started = [subprocess.Popen(words, env=env) for _ in range(count)]
    try:
        return [each.wait(170) for each in started]
    finally:
        for each in started:
            each.terminate()


@pytest.mark.slow
def test_under_a_real_torchrun():
    write(f"SETTINGS = {{}}{THREE_LAUNCHES}", loop=False)
    assert agents(1, [], RUN, "--nproc-per-node=2", "--max-restarts=2") == [0]
    check_three_launches("otel_runs", 1)


@pytest.mark.slow
def test_the_ranks_of_two_nodes_meet_before_they_have_imported_torch():
    write("import absent", loop=False)
    agents(2, RUN, [])
    report = report_of("otel_runs")
    assert (len(runs()), report["launches"]) == (1, 1)
    assert sorted(each["rank"] for each in report["failures"]) == [0, 1]
