"""A run's state, and the rank that was the first to go."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch.distributed as dist

import otel_train as ot
from otel_train.cli import main
from otel_train.diagnose.failures import progress
from otel_train.export.otlp import stops
from otel_train.sensors import cgroups, processes
from otel_train.store.reader import liveness
from tests import jobs
from tests.diagnose.scenarios import report_of
from tests.hangs.running import AT, for_ever, report_when, train
from tests.receiver import eventually


def failures(report):
    return [(each["rank"], each["kind"]) for each in report["failures"]]


def dies(rank, how, culprit):
    def each_step(step):
        if (rank, step) == (culprit, AT):
            how()

    ot.instrument(wandb=False)(train)(each_step)


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_rank_comes_before_those_that_lost_it():
    with jobs.Job(dies, 3, killed, 1) as job:
        assert job.wait() == [1, -signal.SIGKILL, 1]
    report = report_of("otel_runs")
    assert (report["state"], report["status"]) == ("silent", "failure")
    assert failures(report)[0] == (1, "vanished")
    assert sorted(failures(report)[1:]) == [(0, "exception"), (2, "exception")]
    assert report["verdict"][0].endswith(f"vanished at about step {AT}.")


def fills_its_memory(rank):
    cgroups.Limits.free_bytes = lambda self: 40_000_000
    ot.instrument(train)(lambda step: step == 50 and (ot.flush(30), killed()))


def test_memory_at_its_limit_is_given_as_the_likely_cause():
    with jobs.Job(fills_its_memory) as job:
        job.wait()
    report = report_of("otel_runs")
    assert report["verdict"][0].endswith("at about step 50, probably for lack of memory.")
    assert "Only 40.0 MB were left" in report["failures"][0]["message"]


def waits_for_the_launcher(rank, raises):
    def each_step(step):
        if step == AT:
            Path(f"ready-{rank}").touch()
            if raises and rank == 1:
                raise ValueError("a bad sample")
            for_ever()

    ot.instrument(train)(each_step)


@pytest.mark.parametrize(
    ("raises", "state", "expected"),
    [(True, "failed", [(1, "exception")]), (False, "silent", [(0, "vanished"), (1, "vanished")])],
)
def test_an_unseen_sigterm_is_a_failure_only_if_nothing_else_came_first(
    raises, state, expected, capsys
):
    with jobs.Job(waits_for_the_launcher, 2, raises) as job:
        eventually(lambda: len(list(Path().glob("ready-*"))) == 2)
        job.processes[1].join(30 * raises)
        for process in job.processes:
            process.terminate()
        job.wait()
    report = report_of("otel_runs")
    assert (report["state"], sorted(failures(report))) == (state, expected)
    assert {each["step"] for each in report["failures"]} <= set(range(AT - 2, AT + 1))
    assert main(["report"]) == 0
    assert ("An ordinary stop by SIGTERM" in capsys.readouterr().out) != raises


def test_an_exception_after_the_loop_is_a_failure():
    jobs.script("""
        import otel_train as ot

        with ot.training_loop():
            list(ot.iterations(range(3)))
        raise KeyError("upload")
    """)
    report = report_of("otel_runs")
    assert (report["state"], report["failures"][0]["message"]) == ("failed", "KeyError: 'upload'")


def returns_and_is_killed(rank):
    ot.instrument(train)(lambda step: None, AT)
    assert ot.flush(60)
    dist.barrier()
    time.sleep(0.5)
    killed()


def test_ranks_that_are_killed_after_their_loop_have_not_finished():
    with jobs.Job(returns_and_is_killed, 2) as job:
        job.wait()
    report = report_of("otel_runs")
    assert (report["state"], report["status"]) == ("silent", "failure")
    assert report["verdict"][0] == f"All 2 ranks vanished after step {AT - 1}."


def on_another_host(rank, ahead_s):
    """Its clock is wrong, and a reader cannot see its process."""
    real_ns, processes.mark = time.time_ns, lambda pid: "elsewhere"
    time.time_ns = lambda: real_ns() + ahead_s * 10**9
    time.time = lambda: time.time_ns() / 1e9
    ot.instrument(train)(lambda step: time.sleep(0.1))


@pytest.mark.parametrize("ahead_s", [-3600, 3600])
def test_a_wrong_clock_neither_kills_a_run_nor_keeps_it_alive(ahead_s, monkeypatch):
    with jobs.Job(on_another_host, 1, ahead_s):
        assert report_when(lambda report: report["iterations"])["state"] == "running"
    monkeypatch.setattr(liveness, "SILENT_S", 1)
    report = report_of("otel_runs")
    assert (report["state"], failures(report)) == ("silent", [(0, "vanished")])


def resumes(rank, first_step, how):
    def each_step(step):
        if how and step == AT:
            ot.flush(30)
            how()

    ot.instrument(run_id="again", first_step=first_step)(train)(each_step, 2 * AT - first_step)


def test_a_run_that_restarted_and_finished_says_so_first():
    with jobs.Job(resumes, 1, 0, killed) as job:
        job.wait()
    jobs.run(resumes, 1, AT, None)
    report = report_of("otel_runs")
    assert (report["state"], failures(report)) == ("finished", [(0, "vanished")])
    assert report["verdict"][0] == "The run finished, after 1 restart."


def on_own_disks(rank, name):
    ot.instrument(dir=f"node{rank}/scratch/otel_runs", run_id=name)(train)(lambda step: None, AT)


def test_copies_from_many_disks_give_the_run_that_started_last(capsys):
    for name in ("older", "newer"):
        jobs.run(on_own_disks, 2, name)
    for name in ("newer", "older"):
        for node in ("node0", "node1"):
            shutil.copytree(f"{node}/scratch/otel_runs/{name}", f"all/{node}/runs/{name}")
    for path in Path("all").glob("*/runs/older/*/*"):
        os.utime(path, (time.time() + 60,) * 2)

    report = report_of("all")
    assert (report["run_id"], report["missing_ranks"], report["notes"]) == ("newer", [], [])
    assert report_of("all", "older")["run_id"] == "older"
    assert main(["report", "node0", "all/node1/runs/older"]) == 0
    text = capsys.readouterr().out
    assert "nothing of rank 1" in text
    assert "all/node1/runs/older holds nothing of the run newer" in text


def is_preempted(rank):
    """No collective tells rank 0, as under NCCL."""
    for step in ot.iterations(range(1000)):
        time.sleep(0.05)
        if (rank, step) == (1, AT):
            ot.flush(30)
            os.kill(os.getpid(), signal.SIGTERM)


def test_a_sigterm_that_came_first_is_the_culprit_and_not_the_rank_that_was_killed_later():
    with jobs.Job(is_preempted, 2) as job:
        job.processes[1].join(60)
        journal = next(Path().glob("otel_runs/*/*-rank00001"))
        stops.append_exit(journal, -signal.SIGTERM, time.time_ns())
        done = len(jobs.recorded().named("iteration", rank=0))
        eventually(lambda: len(jobs.recorded().named("iteration", rank=0)) > done + 30)
    assert failures(report_of("otel_runs")) == [(1, "signal"), (0, "vanished")]


def loses_its_disk(rank, dies):
    def each_step(step):
        if (rank, step) == (1, AT):
            shutil.copytree(next(Path().glob("otel_runs/*/*-rank00001")), "stored")
        if (rank, step, dies) == (1, 3 * AT, True):
            killed()

    ot.instrument(train)(each_step, 4 * AT)


@pytest.mark.parametrize(
    ("dies", "state", "first"), [(True, "silent", [(1, "vanished")]), (False, "finished", [])]
)
def test_input_that_ends_early_is_a_death_only_if_the_peers_lost_it(
    dies, state, first, monkeypatch
):
    monkeypatch.setattr(progress, "SILENT_S", 0)
    with jobs.Job(loses_its_disk, 2, dies) as job:
        job.wait()
    shutil.rmtree(folder := next(Path().glob("otel_runs/*/*-rank00001")))
    shutil.move("stored", folder)
    report = report_of("otel_runs")
    assert (report["state"], failures(report)[:1]) == (state, first)


def test_a_readers_wrong_clock_does_not_kill_a_run(monkeypatch):
    with jobs.Job(on_another_host, 1, 0):
        report_when(lambda report: report["iterations"])
        real = time.time
        monkeypatch.setattr(time, "time", lambda: real() + 300)
        assert report_of("otel_runs")["state"] == "running"


def test_a_store_that_thaws_while_python_exits_does_not_abort_it():
    server = "import time, torch.distributed as d; s = d.TCPStore('127.0.0.1', 0, is_master=True)"
    done = jobs.script(f"""
        import os, signal, subprocess, sys, time

        code = {server!r} + "; print(s.port, flush=True); time.sleep(60)"
        store = subprocess.Popen([sys.executable, "-c", code], stdout=-1, stderr=-3)
        os.environ.update(RANK="0", WORLD_SIZE="2", TORCHELASTIC_USE_AGENT_STORE="True")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=store.stdout.readline().decode())
        import otel_train as ot

        class Thaws:
            def __del__(self, kill=os.kill, sleep=time.sleep, pid=store.pid):
                kill(pid, {signal.SIGCONT:d}), sleep(1), kill(pid, {signal.SIGKILL:d})

        at_the_very_end = Thaws()
        for step in ot.iterations(range(2)):
            ot.flush(0.1)
        os.kill(store.pid, signal.SIGSTOP)
        time.sleep(1)
        # Or our threads would keep this module, and with it that object, alive.
        sys.modules["holder"] = type(sys)("holder")
        sys.modules["holder"].thaws, at_the_very_end = at_the_very_end, None
    """)
    assert done.returncode == 0, done.stderr
