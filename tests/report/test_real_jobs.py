"""Real DDP jobs over gloo with one decorator, and what the report makes of their journals."""

import contextlib
import gc
import time
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

import otel_train as ot
from otel_train.store.reader.run import read_run
from otel_train.store.reader.stored import Unreadable
from otel_train.views.document import document
from otel_train.views.summary import RunReport
from tests import jobs

STEPS = 10
USUAL_S = 0.05
"""Every forward sleeps this long, which keeps the scheduler's noise small beside a step."""


class Batches(Dataset):
    def __init__(self, length, pause):
        self.length, self.pause = length, pause

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.pause("dataloading", index)
        return torch.ones(4)


class PausesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, pause):
        ctx.pause = pause
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.pause("backward")
        return gradient, None


class Model(torch.nn.Module):
    def __init__(self, pause, buffers):
        super().__init__()
        self.pause = pause
        self.linear = torch.nn.Linear(4, 4)
        if buffers:
            self.register_buffer("shared", torch.zeros(1))

    def forward(self, x):
        time.sleep(USUAL_S)
        self.pause("forward")
        return PausesInBackward.apply(self.linear(x), self.pause)


class Optimizer(torch.optim.Optimizer):
    def __init__(self, parameters, pause):
        super().__init__(parameters, {})
        self.pause = pause

    def step(self):
        self.pause("optimizer_step")


def loop(pause=lambda phase, index=None: None, batches=STEPS, buffers=False, join=False):
    model = DistributedDataParallel(Model(pause, buffers))
    optimizer = Optimizer(model.parameters(), pause)
    with model.join() if join else contextlib.nullcontext():
        for x in DataLoader(Batches(batches, pause)):
            model(x).sum().backward()
            optimizer.step()
            pause("other")


def traced(function, **settings):
    return ot.instrument(endpoint="none", wandb=False, **settings)(function)


def reported():
    return document(RunReport(read_run(Path("otel_runs"))))


def named(report):
    return [(straggler["rank"], straggler["phase"]) for straggler in report["stragglers"]]


def reported_once(condition):
    """Read the journals of a job that is still running, until the report meets the condition."""
    deadline = time.monotonic() + 90
    while True:
        with contextlib.suppress(Unreadable):
            report = reported()
            if condition(report) or time.monotonic() > deadline:
                return report
        assert time.monotonic() < deadline + 5, "the job wrote no spans"
        time.sleep(0.2)


def delayed(rank, slow_rank, slow_phase, seconds, buffers=False):
    def pause(phase, index=None):
        if (rank, phase) == (slow_rank, slow_phase):
            time.sleep(seconds)

    traced(loop)(pause, buffers=buffers)


@pytest.mark.parametrize(
    ("rank", "phase", "seconds", "buffers"),
    [
        (2, "dataloading", 0.15, False),
        (3, "forward", 0.15, False),
        (1, "backward", 0.2, False),
        (0, "optimizer_step", 0.15, False),
        (1, "other", 0.15, False),
        # With buffers the others wait inside their forward, for rank 0's broadcast.
        (0, "dataloading", 0.15, True),
    ],
)
def test_a_planted_delay_names_that_rank_and_phase_alone(rank, phase, seconds, buffers):
    jobs.run(delayed, 4, rank, phase, seconds, buffers)

    report = reported()

    assert named(report) == [(rank, phase)]
    assert report["stragglers"][0]["excess_seconds_per_step"] == pytest.approx(seconds, rel=0.4)
    assert (report["world_size"], report["iterations"], report["doubts"]) == (4, STEPS, [])


def test_without_a_delay_nobody_is_named():
    jobs.run(delayed, 4, None, None, 0)

    report = reported()

    assert (report["stragglers"], report["hangs"], report["doubts"]) == ([], [], [])


def collecting(rank):
    class Litter:
        def __del__(self):
            time.sleep(0.15)

    def pause(phase, index=None):
        if (rank, phase) == (1, "forward"):
            litter = Litter()
            litter.cycle = litter
            del litter
            gc.collect(0)

    gc.disable()
    traced(loop)(pause)


def test_garbage_collection_is_found_as_the_cause():
    jobs.run(collecting, 2)

    assert [(s["rank"], s["cause"]) for s in reported()["stragglers"]] == [(1, "gc")]


def partly_traced(rank):
    (traced(loop, run_id="partly") if rank < 3 else loop)()


def test_a_rank_that_is_not_traced_is_named_and_there_is_no_all_clear():
    jobs.run(partly_traced, 4)

    report = reported()

    assert report["missing_ranks"] == [3]
    assert report["status"] != "healthy"
    assert "No steps were recorded for rank 3." in report["verdict"]


def wrapper_thrown_away(rank):
    ot.init(endpoint="none", wandb=False)
    ot.instrument(loop)
    loop(batches=2)
    ot.shutdown()


def test_running_the_unwrapped_loop_is_no_all_clear():
    jobs.run(wrapper_thrown_away, 2)

    with pytest.raises(Unreadable, match="No steps were recorded"):
        reported()


def uneven(rank, join):
    traced(loop, hang_timeout=None if join else 1)(batches=(10, 7)[rank], join=join)
    if not join:
        time.sleep(120)


def test_uneven_batches_under_join_show_each_ranks_steps():
    jobs.run(uneven, 2, True)

    report = reported()

    assert [row["iterations"] for row in report["ranks"]] == [10, 7]
    assert report["stragglers"] == report["hangs"] == []


def test_uneven_batches_without_join_name_the_rank_that_stopped():
    def both_did(report):
        return [row["iterations"] for row in report["ranks"]] == [7, 7]

    with jobs.Job(uneven, 2, False, group_timeout_s=120) as job:
        report = reported_once(
            lambda report: "its 8th" in report["verdict"][0] and both_did(report)
        )
        assert job.wait(0) == [None, None]

    assert [hang["rank"] for hang in report["hangs"] if not hang["ended"]] == [1]
    assert report["verdict"][0] == (
        "Rank 1 stopped after 7 iterations, while rank 0 waits in gradient_sync of its "
        "8th iteration."
    )


def stuck_in_the_loader(rank):
    def pause(phase, index=None):
        if (rank, phase, index) == (2, "dataloading", 6):
            time.sleep(120)

    traced(loop, hang_timeout=1)(pause)


def test_the_stuck_rank_is_told_from_those_that_wait_for_it():
    words = ("got stuck", "at step 6", "while ranks 0-1 wait in")
    with jobs.Job(stuck_in_the_loader, 3, group_timeout_s=120):
        report = reported_once(lambda report: all(w in report["verdict"][0] for w in words))

    [hang] = [hang for hang in report["hangs"] if not hang["ended"]]
    assert (hang["rank"], hang["phase"], hang["step"]) == (2, "dataloading", 6)
    assert "__getitem__" in hang["stack"]


def one_never_joins(rank):
    if rank == 1:
        time.sleep(120)
    traced(lambda: torch.distributed.init_process_group("gloo"), run_id="late", hang_timeout=1)()


def test_the_rank_that_never_joined_is_named():
    with jobs.Job(one_never_joins, 3, group=False):
        report = reported_once(lambda report: "while ranks 0, 2" in report["verdict"][0])

    assert [(hang["rank"], hang["phase"]) for hang in report["hangs"]] == [
        (1, "init_process_group")
    ]


def resumed_at(rank, first_step):
    traced(loop, run_id="resumed", first_step=first_step)(batches=6)


def test_a_resumed_run_loses_its_downtime_and_its_repeated_steps():
    jobs.run(resumed_at, 2, 0)
    time.sleep(1.5)
    jobs.run(resumed_at, 2, 3)

    report = reported()

    lost = report["goodput"]["lost_seconds"]
    assert (report["launches"], report["iterations"]) == (2, 12)
    assert lost["repeated_steps"] >= 3 * USUAL_S
    assert lost["downtime"] >= 1.4


def crashing(rank):
    def pause(phase, index=None):
        if (rank, phase, index) == (1, "dataloading", 3):
            raise ValueError("a bad sample")

    traced(loop)(pause)


def test_the_rank_that_crashed_comes_before_the_rank_that_it_took_down():
    with jobs.Job(crashing, 2) as job:
        assert job.wait() == [1, 1]

    assert reported()["verdict"][:2] == [
        "Rank 1 failed at step 3.",
        "Rank 0 failed in a collective at step 3.",
    ]
