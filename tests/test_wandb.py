"""The mirror, on real offline runs."""

import random
import time

import pytest
import torch.distributed as dist
import wandb
from torch.nn.parallel import DistributedDataParallel

import otel_train as ot
from tests import jobs
from tests.models import evaluate, loader, setup, update
from tests.wandb_files import offline_runs

TIMES = ["avg_iteration", "data_loading", "avg_forward_pass", "backward_pass", "optimizer_step"]


def loop(steps, each=lambda step: None):
    model, optimizer = setup()
    for step, batch in enumerate(loader(steps)):
        update(model, optimizer, batch)
        ot.log(tokens=32, dataset="web")
        each(step)
    return model


def windows(run):
    return [row["iteration"] for row in run.having("profiler/avg_iteration_time")]


def guest(rank, style):
    def each(step):
        wandb.log({"loss": step}, **({"step": step} if style == "explicit steps" else {}))
        if step == 24:
            ot.flush()

    wandb.init()
    ot.instrument(log_every=10, run_id="a b")(loop)(50, each)
    ot.shutdown()
    wandb.log({"loss": 50}, **({"step": 50} if style == "explicit steps" else {}))
    wandb.finish()


@pytest.mark.parametrize("style", ["explicit steps", "no steps"])
def test_a_guest_costs_the_user_no_row(style):
    job = jobs.run(guest, 1, style)
    [run] = offline_runs()
    assert [(row["_step"], row["loss"]) for row in run.having("loss")] == [
        (n, n) for n in range(51)
    ]
    assert windows(run) == [10, 20, 30, 40, 50]
    rows = run.having("iteration")
    assert all(row[f"profiler/{key}_time"] > 0 for row in rows for key in TIMES)
    assert rows[1]["_step"] < 30, "the rows were not live"
    assert {m.step_metric for m in run.metrics if m.glob_name == "profiler/*"} == {"iteration"}
    assert run.config["otel_train"]["run_id"] == "a b"
    assert "%22train.run.id%22%3A+%22a+b%22" in run.config["otel_train"]["traces"]
    resource = jobs.recorded().named("iteration")[-1]["resource"]
    assert run.folder.name.endswith(resource["wandb.run.id"])
    assert "monotonic" not in job.output()


def test_a_silent_user_is_told_once_and_gets_every_row_at_exit():
    done = jobs.script("""
        import otel_train as ot, wandb

        ot.init(log_every=1)
        wandb.init()
        for _ in ot.iterations(range(15)):
            ot.flush()
    """)
    assert done.returncode == 0
    assert done.stderr.count("wandb=True") == done.stderr.count("otel_train:") == 1, done.stderr
    assert windows(offline_runs()[0]) == list(range(2, 16))


def driver(rank):
    random.seed(0)
    ot.instrument(wandb=True, log_every=50, trace_url="https://traces/{run_id}", run_id="r")(loop)(
        120
    )
    ot.shutdown()
    return random.random() == random.Random(0).random(), wandb.run


def test_wandb_true_starts_drives_and_finishes_a_run():
    assert jobs.run(driver).results == [(True, None)]
    [run] = offline_runs()
    assert [(row["_step"], row["iteration"]) for row in run.rows] == [
        (50, 50),
        (100, 100),
        (120, 120),
    ]
    charts = [
        row["iteration"] for row in run.rows if any("data_counts_bar_000000100" in k for k in row)
    ]
    assert charts == [100]
    assert run.config["otel_train"] == {"run_id": "r", "traces": "https://traces/r"}
    assert run.finished


def two_runs(rank):
    def each(step):
        if step == 2:
            wandb.init()
        elif step == 9:
            wandb.finish()
        elif step == 13:
            ot.flush()
            wandb.init()

    model = ot.instrument(log_every=4)(loop)(20, each)
    with ot.validation():
        ot.log(loss=1)
    ot.shutdown()
    evaluate(model, loader(1))
    wandb.log({"test": 1})
    wandb.finish()


def test_rows_go_to_the_live_run_only():
    jobs.run(two_runs)
    first, second = offline_runs()
    assert (windows(first), windows(second)) == ([4, 8, 10], [16, 20])
    assert len(second.having("val/loss")) == len(second.having("test")) == 1
    assert [row["iteration"] for row in jobs.recorded().rows] == [4, 8, 12, 16, 20, 20]


@ot.instrument(log_every=5)
def finishes_inside(rank, ending):
    model, optimizer = setup()
    model = DistributedDataParallel(model)
    if rank == 0:
        wandb.init()
    for step, batch in enumerate(loader(20)):
        update(model, optimizer, batch)
        ot.log(samples=1 + rank, loss=rank)
        if step == 11:
            break
    if ending == "validation":
        for _ in loader(2):
            evaluate(model.module, [batch])
            ot.log(loss=10 * rank)
    if rank == 0:
        wandb.finish()
    dist.barrier()


@pytest.mark.parametrize("ending", ["break", "validation"])
def test_finish_inside_the_function_gets_all_ranks_last_window(ending):
    jobs.run(finishes_inside, 2, ending)
    [run] = offline_runs()
    keys = ("iteration", "profiler/ranks_reporting", "profiler/batch_size", "profiler/loss")
    found = [[row[key] for key in keys] for row in run.having("profiler/loss")]
    assert found == [[5, 2, 3, 0.5], [10, 2, 3, 0.5], [12, 2, 3, 0.5]]
    assert [row["val/loss"] for row in run.having("val/loss")] == [5] * (ending == "validation")


def resumed(rank):
    wandb.init().log({"loss": 0}, step=27)
    ot.init(log_every=25)
    with ot.training_loop():
        with ot.checkpoint_load():
            time.sleep(0.3)
        ot.set_step(20)
        for step in ot.iterations(range(20, 40)):
            time.sleep(0.3 if step == 20 else 0.01)
            ot.log(tokens=100)
    wandb.finish()


@pytest.mark.parametrize("mode", ["auto", "true"])
def test_a_resume_drops_no_row_and_spoils_no_rate(mode):
    jobs.run(resumed, env={"OTEL_TRAIN_WANDB": mode})
    first, second = offline_runs()[0].having("profiler/tokens_per_second")
    iterations = jobs.recorded().named("iteration")
    assert [span["attributes"]["train.step"] for span in iterations] == list(range(20, 40))
    assert first["profiler/checkpoint_load_time"] >= 0.3
    for row, end, steady in ((first, 25, iterations[1:5]), (second, 40, iterations[5:])):
        rate = 100 * len(steady) / sum(span["duration_s"] for span in steady)
        assert (row["iteration"], row["profiler/tokens_per_second"]) == (end, pytest.approx(rate))


def broken(rank):
    def fail(*args, **kwargs):
        raise OSError("key=secret")

    wandb.init().log = fail
    ot.instrument(log_every=2)(loop)(6, lambda step: ot.flush())
    wandb.finish()


def test_a_failing_wandb_costs_one_warning():
    output = jobs.run(broken).output()
    assert (output.count("otel_train:"), "secret" in output) == (1, False)
    assert [row["iteration"] for row in jobs.recorded().rows] == [2, 4, 6]


def left_alone(rank):
    wandb.init()
    ot.instrument(wandb=False, log_every=2)(loop)(4)
    wandb.finish()


def test_wandb_false():
    jobs.run(left_alone)
    [run] = offline_runs()
    assert (run.rows, "otel_train" in run.config) == ([], False)


def logs_by_epoch(rank):
    wandb.init(resume="allow")
    for epoch in range(2):
        ot.instrument(log_every=1)(loop)(10)
        wandb.log({"epoch": epoch}, step=epoch)
    wandb.finish()


def test_a_backlog_does_not_take_the_steps_of_a_run_that_may_be_resumed():
    assert "only in metrics.jsonl" in jobs.run(logs_by_epoch).output()
    assert [row["_step"] for row in offline_runs()[0].rows] == [0, 1]
    assert len(jobs.recorded().rows) == 20
