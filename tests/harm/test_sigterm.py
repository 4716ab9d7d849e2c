"""SIGTERM does to a traced program what it does to an untraced one."""

import asyncio
import ctypes
import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import otel_train as ot
from otel_train.runtime import current
from tests import jobs
from tests.receiver import eventually

DUMP = "most recent call first"


def interrupted():
    spans = jobs.recorded().spans
    return [span["name"] for span in spans if span["attributes"].get("train.interrupted")]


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
    if when == "after":
        assert "iteration" in interrupted()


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


def has_busy_threads(rank):
    def recurse(depth):
        return depth and sum(recurse(depth - 1) for _ in range(1))

    def churn():
        while True:
            recurse(200)
            time.sleep(0)

    ot.iteration().start()
    for _ in range(2):
        threading.Thread(target=churn, daemon=True).start()
    Path("ready").touch()
    time.sleep(60)


@pytest.mark.parametrize("attempt", range(3))
def test_a_storm_of_them_while_stacks_change_ends_in_no_other_signal(attempt):
    with jobs.Job(has_busy_threads) as job:
        eventually(Path("ready").exists)
        while job.processes[0].is_alive():
            job.processes[0].terminate()
            time.sleep(0.0002)
        assert job.wait() == [-signal.SIGTERM]
    assert job.output() == "" or "otel_train: of " in job.output()


def ends_at_once(rank):
    with ot.span("work"):
        signal.raise_signal(signal.SIGTERM)
    sys.exit(0)


def test_a_program_that_ends_before_we_look_still_dies_of_it():
    with jobs.Job(ends_at_once) as job:
        assert job.wait() == [-signal.SIGTERM]
    assert jobs.recorded().tree() == ["work"]


def ends_its_loop(rank):
    with ot.training_loop(), ot.iteration():
        signal.raise_signal(signal.SIGTERM)
    Path("went on").touch()


def test_no_code_after_the_training_loop_runs():
    with jobs.Job(ends_its_loop) as job:
        assert job.wait() == [-signal.SIGTERM]
    assert not Path("went on").exists()


def loses_its_worker(rank):
    with ot.training_loop(), ot.iteration():
        signal.raise_signal(signal.SIGTERM)
        raise RuntimeError("DataLoader worker is killed by signal")


def test_an_exception_that_follows_it_is_not_blamed():
    with jobs.Job(loses_its_worker) as job:
        assert job.wait() == [-signal.SIGTERM]
    assert interrupted() == ["training_loop", "iteration"]


def cannot_save(rank):
    ot.iteration().start()
    type(current.threads.machine).interrupt = lambda *args: time.sleep(600)
    signal.raise_signal(signal.SIGTERM)
    time.sleep(600)


def test_it_ends_a_process_whose_saving_is_stuck():
    with jobs.Job(cannot_save) as job:
        assert job.wait() == [-signal.SIGTERM]
