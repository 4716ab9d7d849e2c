import json
import os
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import otel_train as ot
from otel_train.cli import main
from otel_train.runtime import watchdog
from tests import jobs
from tests.models import loader, setup, update
from tests.receiver import eventually


def hangs(spans, rank):
    return [
        (span["attributes"]["train.step"], span["attributes"]["train.hang.phase"])
        for span in spans.named("hang", rank=rank)
    ]


def stall_until(name):
    eventually(Path(name).exists, 120)


def saves_then_stalls(rank, endpoint):
    @ot.instrument(hang_timeout=2, endpoint=endpoint)
    def train():
        model, optimizer = setup()
        model, batches, steps = DistributedDataParallel(model), loader(8), iter(range(8))
        collate = batches.collate_fn

        def stalling(samples):
            if (step := next(steps)) in (4, 6) and rank == 1:
                stall_until(f"go-{step}")
            return collate(samples)

        batches.collate_fn = stalling
        for step, batch in enumerate(batches):
            update(model, optimizer, batch)
            if step == 2 and rank == 0:
                with ot.checkpoint_save():
                    time.sleep(5)

    train()


def test_a_long_save_is_no_hang_and_each_stall_is_reported_while_it_lasts(receiver):
    with jobs.Job(saves_then_stalls, 2, receiver.url) as job:
        for step in (4, 6):
            eventually(lambda step=step: len(receiver.received().named("hang", step=step)) == 2, 60)
            Path(f"go-{step}").touch()
        assert job.wait() == [0, 0]
    captured = jobs.recorded()
    assert hangs(captured, 1) == [(4, "dataloading"), (6, "dataloading")]
    assert hangs(captured, 0) == [(4, "gradient_sync"), (6, "gradient_sync")]
    [waiting], [stuck] = (captured.named("hang", rank=rank, step=4) for rank in (0, 1))
    assert "in stalling" in stuck["attributes"]["train.hang.stack"]
    counts = [span["attributes"]["train.hang.collectives"] for span in (stuck, waiting)]
    assert counts[0] < counts[1]
    assert "rank 1 has made no progress" in job.output(1)
    assert "in dataloading at step 4" in job.output(1)
    # The rank that notices first logs the verdict, with the culprit's stack.
    assert "in stalling" in job.output(0) + job.output(1)


@ot.instrument
def one_idles(rank):
    model, optimizer = setup()
    model = DistributedDataParallel(model)
    for batch in loader(10 - 3 * rank):
        update(model, optimizer, batch)
    time.sleep(120)


def test_by_default_the_alarm_comes_before_the_groups_timeout(capsys):
    with jobs.Job(one_idles, 2, group_timeout_s=12) as job:
        eventually(lambda: len(jobs.recorded().named("hang")) == 2)
        assert job.processes[0].is_alive()
    assert hangs(jobs.recorded(), 0) == [(7, "gradient_sync")]
    assert main(["report", "otel_runs", "--json"]) == 0
    assert [(h["rank"], h["step"]) for h in json.loads(capsys.readouterr().out)["hangs"]] == [
        (1, 7)
    ]


@ot.instrument(hang_timeout=1, run_id="run")
def joins_late(rank):
    if rank == 1:
        with ot.checkpoint_load():
            stall_until("go")
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    list(ot.iterations(range(2)))
    dist.barrier()


def test_stuck_in_init_process_group_and_then_going_on():
    with jobs.Job(joins_late, 2, group=False) as job:
        eventually(lambda: hangs(jobs.recorded(), 0))
        Path("go").touch()
        assert job.wait() == [0, 0]
    captured = jobs.recorded()
    assert hangs(captured, 0) == [(0, "init_process_group")]
    assert len({span["trace_id"] for span in captured.named("iteration")}) == 1


def test_the_default_adapts_to_slow_steps_and_ignores_an_idle_process(monkeypatch):
    monkeypatch.setattr(watchdog, "LEAST_S", 1.5)
    monkeypatch.setattr(watchdog, "PERIOD_S", 0.05)
    with ot.training_loop():
        for pause_s in ot.iterations([0, 0.5, 2]):
            time.sleep(pause_s)
    ot.init(hang_timeout=0.1, dir="idle")
    list(ot.iterations(range(3)))
    time.sleep(0.5)
    ot.shutdown()
    assert os.listdir("idle")
    assert jobs.recorded().named("hang") + jobs.recorded("idle").named("hang") == []
