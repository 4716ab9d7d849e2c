"""Each kind of hang, over gloo: in the job's log, and in the report while it lasts."""

import ctypes
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import otel_train as ot
from otel_train.sensors import processes
from tests import jobs
from tests.diagnose.cases import Net, batches
from tests.diagnose.scenarios import report_of
from tests.hangs.running import (
    AT,
    TIMEOUT_S,
    culprits,
    for_ever,
    report_when,
    traced,
    train,
    verdict_of,
)
from tests.receiver import eventually

needs_recorder = pytest.mark.skipif(torch.__version__ < "2.16", reason="gloo's flight recorder")


def pairs(rank):
    return [dist.new_group([first, first + 1]) for first in (0, 2)][rank // 2]


@traced
def stuck_behind_a_pair(rank):
    pair = pairs(rank)

    def each_step(step):
        if (rank, step) == (3, AT):
            for_ever()
        dist.all_reduce(torch.ones(1), group=pair)

    train(each_step)


@needs_recorder
def test_the_chain_of_waits_is_followed_through_groups_and_logged_once():
    with jobs.Job(stuck_behind_a_pair, 4) as job:
        text, report = verdict_of(job)
        first_s = report["hangs"][0]["seconds"]
        report_when(lambda later: later["hangs"][0]["seconds"] > first_s + 1)
    assert culprits(report) == [(3, "stuck", "all_reduce")]
    assert report["hangs"][0]["code"][0]["function"] == "for_ever"
    assert (report["state"], report["status"]) == ("running", "hang")
    assert text.startswith(f"Rank 3 got stuck in iteration at step {AT}, while ranks 0-2 wait")
    stacks = [line for line in text.splitlines() if line.startswith("The stack of")]
    assert stacks == [f"The stack of {each}:" for each in ("rank 3", "rank 2", "ranks 0-1")]


@traced
def skips(rank):
    pair = pairs(rank)
    train(lambda step: (rank, step) == (3, AT) or dist.all_reduce(torch.ones(1), group=pair))


@needs_recorder
def test_the_rank_that_left_a_collective_out_is_named_and_not_its_partner():
    with jobs.Job(skips, 4) as job:
        text, report = verdict_of(job)
    assert culprits(report) == [(3, "mismatch", "all_reduce"), (2, "mismatch", "all_reduce")]
    assert [each["diverged_step"] for each in report["hangs"]] == [AT, AT]
    assert text.startswith(f"Rank 3 left out an all_reduce in the group of ranks 2-3 at step {AT}.")


def gathers():
    dist.broadcast(torch.ones(3), 1)


def meets():
    dist.barrier()


@traced
def differ(rank):
    train(lambda step: None, AT)
    meets() if rank else gathers()


@needs_recorder
def test_ranks_in_different_collectives_are_both_named_with_their_lines():
    with jobs.Job(differ, 2) as job:
        text, report = verdict_of(job)
    assert culprits(report) == [(0, "mismatch", "broadcast"), (1, "mismatch", "barrier")]
    assert [each["code"][0]["function"] for each in report["hangs"]] == ["gathers", "meets"]
    assert [each["diverged_step"] for each in report["hangs"]] == [None, None]
    assert text.startswith("The ranks are in different collectives")


@traced
def both_receive(rank):
    train(lambda step: step < AT or dist.recv(torch.ones(1), 1 - rank))


@needs_recorder
def test_two_ranks_that_each_wait_for_the_others_send():
    with jobs.Job(both_receive, 2) as job:
        text, report = verdict_of(job)
    assert culprits(report) == [(0, "mismatch", "recv"), (1, "mismatch", "recv")]
    assert "Rank 0 waits in a recv from rank 1 to rank 0" in text


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


@traced
def keeps_the_gil(rank):
    train(lambda step: (rank, step) == (1, AT) and hold_the_gil())


def test_a_rank_that_holds_the_gil_is_silent_and_its_stack_is_read_from_outside():
    with jobs.Job(keeps_the_gil, 2) as job:
        text, report = verdict_of(job)
        readable = processes.stack_of(job.processes[1].pid)
    [hang] = report["hangs"]
    assert (hang["rank"], hang["kind"], hang["step"]) == (1, "silent", AT)
    assert "its process is there" in text
    assert text.splitlines()[0].count("even them out") == 0
    assert ("hold_the_gil" in hang["stack"]) == ("hold_the_gil" in text) == bool(readable)


@traced
def freezes(rank):
    train(lambda step: (rank, step) == (0, AT) and os.kill(os.getpid(), signal.SIGSTOP), AT + 3)


def test_a_frozen_store_delays_no_alarm_and_the_job_can_go_on():
    with jobs.Job(freezes, 2) as job:
        eventually(lambda: "store at 127.0.0.1 does not answer" in job.output(1), 60)
        report = report_when(lambda report: report["hangs"])
        assert [(each["rank"], each["kind"]) for each in report["hangs"]] == [(0, "silent")]
        os.kill(job.processes[0].pid, signal.SIGCONT)
        assert job.wait() == [0, 0]
    report = report_of("otel_runs")
    assert [(each["rank"], each["ended"]) for each in report["hangs"]] == [(0, True)]
    assert "no progress" not in job.output(0)


def place_patch(index):
    if index == AT:
        for_ever()
    return torch.ones(4)


def decode(index):
    if index == AT:
        hold_the_gil()
    return torch.ones(4)


def loads(rank, item):
    options = {"num_workers": 2, "multiprocessing_context": "fork", "batch_size": None}
    traced(Net().fit)(DataLoader(range(100), collate_fn=item, **options))


@pytest.mark.parametrize("item", [place_patch, decode])
def test_a_stuck_workers_stack_is_shown(item):
    with jobs.Job(loads, 1, item) as job:
        text, report = verdict_of(job)
        readable = item is place_patch or processes.stack_of(job.processes[0].pid)
    [hang] = report["hangs"]
    assert (hang["phase"], hang["kind"]) == ("dataloading", "stuck")
    assert (f"in {item.__name__}" in (hang["worker_stack"] or "")) == bool(readable)
    assert (f"in {item.__name__}" in text) == bool(readable)


@traced
def one_is_busy(rank):
    """Neither skipping batches nor validating alone is a hang, for that rank or for its peer."""

    def each_step(step):
        if (rank, step) == (0, 2):
            with ot.dataloading():
                for _ in batches(50):
                    time.sleep(TIMEOUT_S / 30)
        if (rank, step) == (1, 4):
            with ot.validation():
                for _ in ot.iterations(range(50)):
                    time.sleep(TIMEOUT_S / 30)

    train(each_step, AT)


def test_a_rank_that_is_making_progress_is_no_hang():
    job = jobs.run(one_is_busy, 2)
    assert "no progress" not in job.output(0) + job.output(1)
    assert report_of("otel_runs")["hangs"] == []


def evaluates_afterwards(rank):
    traced(train)(lambda step: None, AT)
    for _ in range(40):
        time.sleep(TIMEOUT_S / 30 * rank)
        dist.barrier()
    Path(f"evaluated-{rank}").touch()
    for_ever() if rank else meets()


@needs_recorder
def test_a_barrier_after_the_decorated_function_is_watched():
    with jobs.Job(evaluates_afterwards, 2) as job:
        text, report = verdict_of(job)
        for process in job.processes:
            process.terminate()
        job.wait()
    stopped = report_of("otel_runs")
    assert (stopped["state"], stopped["hangs"][0]["ended"]) == ("silent", False)
    assert Path("evaluated-0").exists()
    assert culprits(report) == [(1, "stuck", "barrier")]
    assert text.startswith("Rank 1 got stuck outside the training loop, while rank 0 waits in barr")
