"""However a process ends or forks, its status is its own and its spans are kept."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import otel_train as ot
from otel_train.cli import main
from tests import jobs
from tests.models import Slow, loader, setup, update
from tests.receiver import Receiver, eventually, free_port

OPEN = ["training_loop", "iteration", "backward"]


def interrupted(captured):
    return [span["name"] for span in captured.spans if span["attributes"].get("train.interrupted")]


@pytest.mark.parametrize("style", ["with", "start"])
@pytest.mark.parametrize(
    ("ending", "status", "failed"),
    [
        ("raise ValueError('mine')", 1, True),
        ("sys.exit(3)", 3, False),
        ("os.kill(os.getpid(), signal.SIGINT)", -signal.SIGINT, False),
    ],
)
def test_open_spans_are_kept_and_the_status_is_unchanged(style, ending, status, failed, receiver):
    opening = {
        "with": "with ot.training_loop(), ot.iteration(), ot.backward():",
        "start": f"if [ot.span(name).start() for name in {OPEN}]:",
    }[style]
    done = jobs.script(f"""
        import os, signal, sys, time
        import otel_train as ot

        signal.signal(signal.SIGINT, signal.default_int_handler)
        ot.init(endpoint={receiver.url!r})
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        {opening}
            {ending}
            time.sleep(60)
    """)
    assert done.returncode == status, done.stderr
    assert "otel_train:" not in done.stderr
    captured = jobs.recorded()
    assert sorted(span["name"] for span in captured.spans) == sorted(OPEN)
    assert sorted(interrupted(captured)) == ([] if failed else sorted(OPEN))
    assert all(bool(span["events"]) for span in captured.named("backward")) == failed
    assert len(receiver.received().spans) == 3


def slow_backward(rank, handler):
    def leave(number, frame):
        Path("handled").touch()
        sys.exit(42)

    if handler == "before":
        signal.signal(signal.SIGTERM, leave)

    @ot.instrument
    def train():
        if handler == "after":
            signal.signal(signal.SIGTERM, leave)
        model, optimizer = setup()
        model.append(Slow(backward_s=60))
        model[-1].register_full_backward_pre_hook(lambda *args: Path("ready").touch())
        for batch in loader(1):
            update(model, optimizer, batch)

    train()


@pytest.mark.parametrize("handler", ["before", "after"])
def test_a_handler_of_sigterm_that_exits_keeps_the_open_spans(handler):
    with jobs.Job(slow_backward, 1, handler) as job:
        eventually(Path("ready").exists)
        job.processes[0].terminate()
        assert job.wait() == [42]
    assert interrupted(jobs.recorded()) == OPEN
    assert Path("handled").exists()


def keeps_its_handler(rank):
    ot.init()
    received = []
    signal.signal(signal.SIGTERM, lambda *args: received.append(True))
    with ot.training_loop(), ot.iteration():
        signal.raise_signal(signal.SIGTERM)
    ot.shutdown()
    signal.raise_signal(signal.SIGTERM)
    return received


def test_a_handler_that_lets_training_go_on_also_outlives_our_shutdown():
    assert jobs.run(keeps_its_handler).results == [[True, True]]
    assert interrupted(jobs.recorded()) == []


@ot.instrument
def stuck(rank):
    model, optimizer = setup()
    model = DistributedDataParallel(model)
    for batch in loader(1):
        if rank == 1:
            time.sleep(120)
        model.module[0].weight.register_hook(lambda gradient: Path("ready").touch())
        update(model, optimizer, batch)


def test_a_rank_stuck_in_a_collective_still_dies():
    with jobs.Job(stuck, 2) as job:
        eventually(Path("ready").exists)
        time.sleep(1)
        job.processes[0].terminate()
        job.processes[0].join(30)
        assert job.processes[0].exitcode == -signal.SIGTERM


def endless(rank):
    for _ in ot.iterations(iter(int, 1)):
        time.sleep(0.01)


def test_after_sigkill_push_and_report_read_what_was_written(receiver, capsys):
    with jobs.Job(endless) as job:
        eventually(lambda: len(jobs.recorded().named("iteration")) > 50)
    assert job.processes[0].exitcode == -signal.SIGKILL
    steps = [span["attributes"]["train.step"] for span in jobs.recorded().named("iteration")]
    assert steps == list(range(len(steps)))
    assert main(["push", "otel_runs", "--endpoint", receiver.url]) == 0
    assert len(receiver.received().named("iteration")) == len(steps)
    assert main(["report", "otel_runs"]) == 0


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("collector", ["stopped", "mute"])
def test_exit_does_not_wait_for_a_dead_collector(collector, protocol):
    """The requests would take an hour to time out. benchmarks/limits.py measures the wait."""
    with Receiver(protocol) as receiver:
        receiver.answer = lambda body: receiver.closing.wait() and None
        port = receiver.port if collector == "mute" else free_port()
        done = jobs.script(
            f"""
            import otel_train as ot

            ot.init(endpoint="{protocol}://127.0.0.1:{port}")
            with ot.training_loop():
                list(ot.iterations(range(50)))
            """,
            env={"OTEL_EXPORTER_OTLP_TIMEOUT": "3600000"},
        )
    assert done.returncode == 0
    assert re.fullmatch(r"otel_train: .* otel-train push \S+\n", done.stderr)
    assert len(jobs.recorded().named("iteration")) == 50


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        with ot.span("in a worker"):
            return torch.ones(4)


def forking(rank, endpoint, method, epochs):
    @ot.instrument(endpoint=endpoint)
    def train():
        model, optimizer = setup()
        batches = torch.utils.data.DataLoader(
            Samples(), 2, num_workers=2, multiprocessing_context=method
        )
        for _ in range(epochs):
            for batch in batches:
                update(model, optimizer, batch)
            ot.flush(0)

    train()
    ot.shutdown(60)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_loader_workers_fork_while_an_export_is_in_flight(protocol):
    with Receiver(protocol, answer=lambda body: time.sleep(0.1)) as receiver:
        job = jobs.run(forking, 1, receiver.url, "fork", 20)
    received = receiver.received()
    assert len({span["span_id"] for span in received.spans}) == len(received.spans)
    assert len(received.named("iteration")) == len(received.named("dataloading")) == 40
    assert len(list(Path("otel_runs").iterdir())) == 1
    # On a busy machine, starting workers twenty times is a true finding.
    assert not re.search("otel_train: (?!Training stalls|Much of|The job is wait)", job.output())


def forks(rank, endpoint):
    ot.init(endpoint=endpoint)
    with ot.training_loop(), ot.iteration(who="parent"):
        with ot.forward():
            pass
        if (child := os.fork()) == 0:
            with ot.training_loop(), ot.iteration(who="child"), ot.forward():
                pass
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        if (child := os.fork()) == 0:
            time.sleep(60)
        os.kill(child, signal.SIGTERM)
        assert os.waitpid(child, 0)[1] == signal.SIGTERM
        time.sleep(0.3)


def test_a_forked_child_has_a_run_and_signals_of_its_own(receiver):
    jobs.run(forks, 1, receiver.url)
    received = receiver.received()
    assert received.tree() == [("training_loop", [("iteration", ["forward"])])] * 2
    assert [span["attributes"]["who"] for span in received.named("iteration")] == [
        "parent",
        "child",
    ]
    assert len({span["resource"]["train.run.id"] for span in received.spans}) == 2
    assert interrupted(received) == []


def frees_the_port(rank):
    @ot.instrument
    def train():
        dist.init_process_group("gloo")
        list(ot.iterations(range(3)))
        dist.barrier()
        dist.destroy_process_group()

    train()
    time.sleep(rank)
    with ot.validation():
        ot.log(loss=1)


def test_nobody_talks_to_a_store_that_is_gone():
    job = jobs.run(frees_the_port, 2, group=False)
    assert "c10d" not in job.output(0) + job.output(1)
    assert jobs.recorded().rows[0]["profiler/ranks_reporting"] == 2


def two_groups(rank):
    @ot.instrument
    def train(name):
        dist.init_process_group("gloo", f"file://{Path(name).absolute()}", rank=rank, world_size=2)
        list(ot.iterations(range(3)))
        dist.barrier()
        dist.destroy_process_group()

    train("first")
    train("second")
    return ot.flush(60)


def test_with_a_second_process_group_rank_0_waits_for_nobody_and_says_so():
    job = jobs.run(two_groups, 2, group=False)
    assert job.results == [True, True]
    assert job.output(0).count("rank 0's alone") == 1
    assert [row["profiler/ranks_reporting"] for row in jobs.recorded().rows] == [2, 1]
