"""Which of several failures leads: times and waits decide, and no message does."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch.distributed as dist

import otel_train as ot
from otel_train.cli import main
from otel_train.diagnose.failures.failure import RankFailure
from otel_train.diagnose.failures.order import Order
from otel_train.diagnose.failures.progress import FAILED, RUNNING, Progress
from tests import jobs
from tests.diagnose.scenarios import report_of
from tests.hangs.running import AT, train


def raised(time_s):
    return RankFailure(0, 5, "", time_s=time_s)


def waited(time_s, **more):
    return replace(raised(time_s), in_collective=True, may_have_waited=True, **more)


def died(time_s, signal, **more):
    kind = {"SIGTERM": "signal", "SIGKILL": "vanished"}.get(signal, "crash")
    return replace(raised(time_s), kind=kind, signal=signal, exit_status=-1, **more)


UNSEEN = RankFailure(0, 5, "", "vanished")
"""It last wrote at the time 99."""


@pytest.mark.parametrize(
    ("failures", "setting", "expected"),
    [
        ([raised(101), raised(100)], "", [(1, False), (0, False)]),
        # A clock that is behind, or a parent that looks late, does not make a victim the cause.
        ([waited(98), raised(100)], "two hosts", [(1, False), (0, True)]),
        ([waited(100), died(100.1, "SIGKILL")], "", [(1, False), (0, True)]),
        ([waited(100), died(100.1, "SIGTERM")], "", [(1, False), (0, True)]),
        ([waited(100), UNSEEN], "", [(1, False), (0, True)]),
        # The rank that raises NCCL's error, whose peers are then stopped or aborted.
        ([waited(100), UNSEEN], "gpu", [(0, False)]),
        ([waited(100), died(100.2, "SIGTERM", by_launcher=True)], "gpu", [(0, False)]),
        ([died(700, "SIGABRT", may_have_waited=True), waited(100)], "gpu", [(1, False), (0, True)]),
        # One that has waited for minutes is no cause.
        ([waited(100, phase_s=600), died(101, "SIGTERM", by_launcher=True)], "", [(0, True)]),
        (
            [died(100, "SIGTERM", by_launcher=True), died(100, "SIGTERM")],
            "",
            [(1, False), (0, False)],
        ),
        ([died(100, "SIGTERM"), died(100, "SIGTERM")], "", [(0, False), (1, False)]),
        ([UNSEEN, died(100, "SIGSEGV")], "", [(1, False)]),
    ],
)
def test_the_order_of_blame(failures, setting, expected):
    failures = [replace(each, rank=rank) for rank, each in enumerate(failures)]
    progress = {
        each.rank: Progress(
            host=f"node{each.rank * (setting == 'two hosts')}",
            last_step=4,
            on_gpu=setting == "gpu",
            state=FAILED if each.time_s else RUNNING,
            written_s=each.time_s or 99,
            silent=not each.time_s,
        )
        for each in failures
    }
    ordered = Order(progress, [], len(failures)).of(failures)
    assert [(each.rank, each.lost_peer) for each in ordered] == expected


def sounds_like_a_victim(rank):
    def each_step(step):
        if (rank, step) == (1, AT):
            raise RuntimeError("NCCL error: Connection reset by peer, in gloo/transport/tcp")

    ot.instrument(train)(each_step)


def test_a_rank_that_raises_a_networks_error_of_its_own_is_the_cause():
    with jobs.Job(sounds_like_a_victim, 2) as job:
        assert job.wait() == [1, 1]
    report = report_of("otel_runs")
    assert report["verdict"][:2] == [
        f"Rank 1 failed at step {AT}.",
        f"Rank 0 failed in a collective at step {AT}.",
    ]
    assert [each["phase"] for each in report["failures"]] == ["other", "gradient_sync"]

    # As if rank 1 had been killed before its first frame.
    shutil.rmtree(next(Path().glob("otel_runs/*/*-rank00001")))
    failures = report_of("otel_runs")["failures"]
    assert [(each["rank"], each["kind"]) for each in failures] == [
        (1, "vanished"),
        (0, "exception"),
    ]


def has_fewer_batches(rank):
    @ot.instrument
    def job():
        train(lambda step: None, AT)
        if rank == 0:
            dist.barrier()

    job()


def test_a_rank_that_left_without_an_error_is_named(capsys):
    with jobs.Job(has_fewer_batches, 2) as job:
        assert job.wait() == [1, 0]
    assert main(["report"]) == 0
    text = capsys.readouterr().out
    assert text.startswith("Rank 0 failed in a collective")
    assert "Rank 1 had already ended, without an error." in text
