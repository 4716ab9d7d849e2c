"""SIGTERM does to a traced program what it does to an untraced one."""

import asyncio
import ctypes
import faulthandler
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import otel_train as ot
from tests import jobs
from tests.diagnose.scenarios import report_of

DUMP = "most recent call first"


def terminate_self():
    signal.raise_signal(signal.SIGTERM)
    time.sleep(60)


def uses_faulthandler(rank, when, chain, ended):
    def register():
        faulthandler.register(signal.SIGTERM, 2, all_threads=False, chain=chain)

    if when == "before":
        register()
    ot.iteration().start()
    if when == "after":
        register()
    if ended:
        ot.shutdown()
    signal.raise_signal(signal.SIGTERM)
    time.sleep(60 if chain else 0.3)
    ot.shutdown()
    faulthandler.unregister(signal.SIGTERM)
    Path("survived").touch()
    terminate_self()


@pytest.mark.parametrize("ended", [False, True], ids=["in the run", "after the run"])
@pytest.mark.parametrize("chain", [False, True], ids=["alone", "chained"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_the_users_faulthandler_stays(when, chain, ended):
    with jobs.Job(uses_faulthandler, 1, when, chain, ended) as job:
        assert job.wait() == [-signal.SIGTERM]
    assert job.output().count(DUMP) == 1
    assert Path("survived").exists() != chain


def has_children(rank, chained):
    def blocked():
        return signal.pthread_sigmask(signal.SIG_BLOCK, ())

    ot.iteration().start()
    if chained:
        faulthandler.register(signal.SIGTERM, 2, all_threads=False, chain=True)
    if (forked := os.fork()) == 0:
        time.sleep(60)
        os._exit(0)
    os.kill(forked, signal.SIGTERM)
    with subprocess.Popen(["sleep", "60"]) as executed:
        executed.terminate()
    return os.waitstatus_to_exitcode(os.waitpid(forked, 0)[1]), executed.returncode, blocked()


@pytest.mark.parametrize("chained", [False, True])
def test_children_die_of_it_and_their_parent_does_not(chained):
    assert jobs.run(has_children, 1, chained).results == [(-signal.SIGTERM, -signal.SIGTERM, set())]


def uses_asyncio(rank):
    async def wait():
        told = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told.set)
        os.kill(os.getpid(), signal.SIGTERM)
        await told.wait()
        await asyncio.sleep(0.3)

    with ot.iteration():
        untouched = signal.getsignal(signal.SIGTERM), signal.set_wakeup_fd(-1)
        asyncio.run(wait())
    return untouched


def test_asyncio_gets_it():
    assert jobs.run(uses_asyncio).results == [(signal.SIG_DFL, -1)]


def ignores_it_in_c(rank):
    ctypes.CDLL(None).signal(int(signal.SIGTERM), ctypes.c_void_p(int(signal.SIG_IGN)))
    with ot.iteration():
        signal.raise_signal(signal.SIGTERM)
    ot.shutdown()
    signal.raise_signal(signal.SIGTERM)


def test_what_native_code_has_set_stays():
    jobs.run(ignores_it_in_c)


def waits_for_it(rank):
    ot.iteration().start()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    signal.raise_signal(signal.SIGTERM)
    time.sleep(0.3)
    return signal.sigwait({signal.SIGTERM})


def test_a_program_may_block_it_and_wait():
    assert jobs.run(waits_for_it).results == [signal.SIGTERM]


def dies_at_once(rank, how):
    with ot.training_loop(), ot.iteration():
        assert not handled_signals() >> (signal.SIGTERM - 1) & 1
        if how == "holding the GIL":
            ctypes.PyDLL(None).system(b"kill $PPID; exec sleep 0.5")
        else:
            signal.raise_signal(signal.SIGTERM)
        Path("went on").touch()


def handled_signals():
    return int(re.search(r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text())[1], 16)


@pytest.mark.parametrize("how", ["in Python", "holding the GIL"])
def test_no_further_line_runs(how):
    with jobs.Job(dies_at_once, 1, how) as job:
        assert job.wait() == [-signal.SIGTERM]
    assert not Path("went on").exists()


JOB = """
    import os, signal, sys, time
    import torch
    import otel_train as ot

    def train(rank):
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(8, 4))):
            model(batch).mean().backward()
            optimizer.step()
        ot.flush(2)
        open(f"ready-{rank}", "w").close()
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        while not all(os.path.exists(f"ready-{each}") for each in range(ranks)):
            time.sleep(0.05)
        if rank == ranks - 1:
            signal.raise_signal(getattr(signal, sys.argv[1]))
        time.sleep(100)

    def spawned(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        store = f"file://{os.getcwd()}/store"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        train(rank)

    if __name__ == "__main__" and "spawn" in sys.argv:
        torch.multiprocessing.start_processes(spawned, nprocs=2, start_method="fork")
    elif __name__ == "__main__":
        train(int(os.environ.get("RANK", 0)))
"""
RUN = ["-m", "otel_train", "run"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parent", "number", "expected"),
    [
        ("command", "SIGTERM", [(0, "signal")]),
        ("torchrun", "SIGTERM", [(1, "signal"), (0, "signal")]),
        ("torchrun", "SIGKILL", [(1, "vanished")]),
        ("spawn", "SIGKILL", [(1, "vanished")]),
    ],
)
def test_the_ranks_parent_tells_an_ordinary_stop_from_a_kill(parent, number, expected):
    launcher = {"command": [sys.executable, "-u"], "torchrun": jobs.torchrun(2), "spawn": []}
    done = jobs.script(JOB, number, parent, launcher=[*RUN, *launcher[parent]])
    assert "internal error" not in done.stderr
    report = report_of("otel_runs")
    assert [(each["rank"], each["kind"]) for each in report["failures"]] == expected
    assert ("stopped by SIGTERM at about step" in report["verdict"][0]) == (number == "SIGTERM")
    assert report["notes"] == []
