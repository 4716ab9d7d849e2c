"""What a stuck rank says of the child that it waits for, and of a fetch that is still at work."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import otel_train as ot
from otel_train.sensors import children, processes
from otel_train.sensors.motion import Motion
from otel_train.sensors.places import frames_of
from tests import jobs
from tests.diagnose.cases import Net
from tests.diagnose.scenarios import report_of
from tests.hangs.running import AT, traced, train, verdict_of
from tests.receiver import eventually

SCRIPT = """
import os, pathlib, time
def grades():
    pathlib.Path("pid").write_text(str(os.getpid()))
    while not os.path.exists("go"):
        time.sleep(0.05)
grades()
"""


def grades():
    exec(SCRIPT, {})


def by_subprocess():
    subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True)


def by_shell():
    Path("child.py").write_text(SCRIPT)
    os.system(f"{sys.executable} child.py; true")


def by_pool():
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        pool.submit(grades).result()


def childs_pid():
    return int(eventually(lambda: Path("pid").exists() and Path("pid").read_text(), 60))


def awaited_by(thread):
    files = [file for file, _, _ in frames_of(sys._current_frames()[thread.ident])]
    return children.awaited(files, thread.native_id, set())


def looks_at_a_thread(rank, start):
    thread = threading.Thread(target=start)
    thread.start()
    pid = childs_pid()
    found, readable = awaited_by(thread), bool(processes.stack_of(pid))
    innocent = awaited_by(threading.current_thread())
    Path("go").touch()
    thread.join()
    return pid, found, readable, innocent


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("start", [by_subprocess, by_shell, by_pool])
def test_the_child_that_a_thread_waits_for_is_found(start):
    if start is by_shell and not Path("/proc/self/wchan").exists():
        pytest.skip("this kernel does not name a thread's wait")
    [(pid, found, readable, innocent)] = jobs.run(looks_at_a_thread, 1, start).results
    assert pid in dict(found.children)
    assert ("in grades" in found.stack) == readable
    assert innocent == children.Awaited()


def waits_for_a_child(rank, may_read):
    if not may_read:
        processes.stack_of = lambda pid: ""
    traced(train)(lambda step: step == AT and by_subprocess())


@pytest.mark.parametrize("may_read", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_verdict_has_the_childs_stack_or_says_how_to_get_it(may_read):
    with jobs.Job(waits_for_a_child, 1, may_read) as job:
        text, report = verdict_of(job)
        pid = childs_pid()
        readable = may_read and bool(processes.stack_of(pid))
        assert psutil.Process(pid).status() != psutil.STATUS_STOPPED
    [hang] = report["hangs"]
    assert ("in grades" in (hang["worker_stack"] or "")) == ("in grades" in text) == readable
    assert (f"py-spy dump --pid {pid}" in text) == (not readable)
    assert hang["code"][0]["function"] == "by_subprocess"


class Filtered(IterableDataset):
    def __iter__(self):
        for index in range(2 * AT):
            while index == AT and not os.path.exists("go"):
                sorted(torch.rand(1000).tolist())
            yield torch.ones(4)


def loads(rank, workers):
    options = {"num_workers": 1, "multiprocessing_context": "fork"} if workers else {}

    ot.instrument(hang_timeout=4)(Net().fit)(DataLoader(Filtered(), batch_size=None, **options))


@pytest.mark.parametrize("workers", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_dataset_that_skips_many_samples_is_not_called_stuck(workers):
    with jobs.Job(loads, 1, workers) as job:
        text, report = verdict_of(job)
        Path("go").touch()
        assert job.wait() == [0]
    assert text.startswith(f"Rank 0 is taking long in dataloading at step {AT}.")
    assert [each["kind"] for each in report["hangs"]] == ["busy"]
    assert "stuck" not in text.splitlines()[0]
    afterwards = report_of("otel_runs")
    assert afterwards["status"] == "finding"
    assert afterwards["verdict"][0].startswith("Rank 0 took long in dataloading")


@pytest.mark.parametrize(
    ("stacks", "cpu_share", "busy"),
    [("aaaaaa", 0.01, False), ("aaaaba", 0.01, False), ("aabcbc", 0.01, True), ("aaaaaa", 1, True)],
)
def test_a_thread_is_busy_if_it_computes_or_its_stack_keeps_changing(stacks, cpu_share, busy):
    motion, since_ns = Motion(), time.perf_counter_ns() - 600 * 10**9
    for number, stack in enumerate(stacks, 1):
        motion.add(stack, cpu_share * 100 * number, since_ns + number * 100 * 10**9)
    assert motion.is_busy(since_ns) == busy
