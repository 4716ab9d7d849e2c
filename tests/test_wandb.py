"""The mirror, on real offline runs."""

import random
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist
import wandb
from torch.nn.parallel import DistributedDataParallel

import otel_train as ot
from otel_train.export.wandb.run import MAX_UNCONFIRMED
from tests import jobs
from tests.models import evaluate, loader, setup, update
from tests.wandb_files import offline_runs

TIMES = ["avg_iteration", "data_loading", "avg_forward_pass", "backward_pass", "optimizer_step"]


def loop(steps, each=lambda step: None, dataset=lambda step: "web"):
    model, optimizer = setup()
    for step, batch in enumerate(loader(steps)):
        update(model, optimizer, batch)
        ot.log(tokens=32, dataset=dataset(step))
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
def test_a_guest_costs_the_user_no_row(style, receiver):
    job = jobs.run(guest, 1, style, env={"OTEL_TRAIN_ENDPOINT": receiver.url})
    [run] = offline_runs()
    assert [(row["_step"], row["loss"]) for row in run.having("loss")] == [
        (n, n) for n in range(51)
    ]
    assert windows(run) == [10, 20, 30, 40, 50]
    rows = run.having("iteration")
    assert all(row[f"profiler/{key}_time"] > 0 for row in rows for key in TIMES)
    assert rows[1]["_step"] < 30, "the rows were not live"
    assert all(run.axes(f"profiler/{key}_time") == ["iteration"] for key in TIMES)
    assert [metric for metric in run.metrics if metric.glob_name] == []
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
        120, dataset=lambda step: ("web", "code")[step % 2]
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
    assert (windows(first), windows(second)) == ([4, 8, 10], [6, 10])
    assert len(second.having("profiler/val/loss")) == len(second.having("test")) == 1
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
    assert run.values("profiler/val/loss") == [5] * (ending == "validation")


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
    for row, end, before, last in ((first, 25, 0, 4), (second, 40, 4, 19)):
        wall_s = (iterations[last]["end_ns"] - iterations[before]["end_ns"]) / 1e9
        rate = 100 * (last - before) / wall_s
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


def logs_by_epoch(rank, resume, steps):
    wandb.init(resume=resume)
    for epoch in range(2):
        ot.instrument(log_every=1)(loop)(steps)
        wandb.log({"epoch": epoch}, step=epoch)
    wandb.finish()


@pytest.mark.parametrize("resume, steps", [("allow", 10), (None, 10), (None, 2)])
def test_a_backlog_does_not_take_the_steps_of_a_run_that_may_be_resumed(resume, steps):
    assert "only in metrics.jsonl" in jobs.run(logs_by_epoch, 1, resume, steps).output()
    [run] = offline_runs()
    assert [row["_step"] for row in run.rows] == [0, 1]
    assert windows(run) == [2 * steps]
    assert len(jobs.recorded().rows) == 2 * steps


# The user's keys


def validate():
    with ot.validation():
        ot.log(loss=7, dataset="web")


def charts_by_epoch(rank):
    wandb.init()
    wandb.define_metric("val/loss", step_metric="epoch", summary="min")
    for epoch in range(3):
        ot.instrument(log_every=5)(loop)(10, lambda step: wandb.log({"train/loss": 1}))
        validate()
        ot.flush()
        wandb.log({"val/loss": 100 + epoch, "epoch": epoch})
    wandb.finish()


def test_a_guest_leaves_the_users_validation_chart_alone():
    jobs.run(charts_by_epoch)
    [run] = offline_runs()
    points = [(row["epoch"], row["val/loss"]) for row in run.having("val/loss")]
    assert points == [(0, 100), (1, 101), (2, 102)]
    assert run.axes("val/loss") == ["epoch"]
    assert {key for row in run.rows for key in row if key.startswith("val/")} == {"val/loss"}
    assert run.values("profiler/val/loss") == [7] * 3
    assert run.values("profiler/val/loss_per_dataset/web") == [7] * 3
    assert run.axes("profiler/val/loss") == ["iteration"]
    assert [row["val/loss"] for row in jobs.recorded().rows if "val/loss" in row] == [7] * 3


def validates(rank):
    ot.instrument(wandb=True, log_every=5)(loop)(5)
    validate()
    ot.shutdown()


def test_wandb_true_keeps_the_names_of_our_files():
    jobs.run(validates)
    [run] = offline_runs()
    for stored, mirrored in zip(jobs.recorded().rows, run.rows, strict=True):
        assert stored.items() <= mirrored.items()
    assert (run.values("val/loss"), run.axes("val/loss")) == ([7], ["iteration"])
    assert {m.step_metric for m in run.metrics if m.glob_name == "profiler/*"} == {"iteration"}


CONTESTED = [
    "iteration",
    "profiler/avg_iteration_time",
    "data_stats_count_acc/web",
    "table_data_stats/html",
]


def has_our_keys(rank, when):
    def each(step):
        wandb.log({"loss": step} | (theirs if when == "during" and step == 1 else {}))
        ot.flush()

    theirs = dict.fromkeys(CONTESTED, -1)
    wandb.init()
    if when in ("before", "uncommitted"):
        wandb.log(theirs, commit=when == "before")
    ot.instrument(log_every=5)(loop)(20, each)
    wandb.log({"profiler/mine": 1})
    wandb.finish()


@pytest.mark.parametrize("when", ["before", "uncommitted", "during"])
def test_a_key_that_the_user_has_logged_is_neither_written_nor_defined(when):
    jobs.run(has_our_keys, 1, when)
    [run] = offline_runs()
    for key in CONTESTED:
        assert (run.values(key), run.axes(key)) == ([-1], [])
    assert run.axes("profiler/mine") == []
    assert run.values("otel_train/iteration") == [5, 10, 15, 20]
    assert run.values("otel_train/data_stats_count_acc/web") == [5, 10, 15, 20]
    assert run.axes("otel_train/profiler/avg_iteration_time") == ["otel_train/iteration"]
    assert run.axes("profiler/backward_pass_time") == ["otel_train/iteration"]
    assert run.config["otel_train"]["user_keys"] == sorted([*CONTESTED, "profiler/mine"])


def defines_our_keys(rank):
    def each(step):
        if step == 0:
            wandb.define_metric("profiler/batch_size", step_metric="iteration")
            wandb.define_metric("data*", step_metric="epoch")
        wandb.log({"loss": step})

    wandb.init()
    ot.instrument(log_every=5)(loop)(10, each)
    wandb.finish()


def test_a_definition_alone_makes_a_key_the_users():
    jobs.run(defines_our_keys)
    [run] = offline_runs()
    for key in ("iteration", "profiler/batch_size", "data_stats_count_acc/web"):
        assert (len(run.values(key)), len(run.values(f"otel_train/{key}"))) == (0, 2)
    assert run.axes("profiler/batch_size") == ["iteration"]


def takes_a_key_late(rank):
    def each(step):
        wandb.log({"loss": step} | ({"profiler/batch_size": -1} if step >= 30 else {}))
        ot.flush()
        time.sleep(0.01)

    wandb.init()
    ot.instrument(log_every=20)(loop)(45, each)
    wandb.finish()


def test_a_key_that_the_user_takes_later_is_handed_over():
    jobs.run(takes_a_key_late)
    [run] = offline_runs()
    since = [row for row in run.having("profiler/batch_size") if row["_step"] >= 30]
    assert [row["profiler/batch_size"] for row in since] == [-1] * 15
    assert run.axes("profiler/batch_size") == ["iteration", ""]
    assert [row["iteration"] for row in run.having("otel_train/profiler/batch_size")] == [40, 45]


def continues(rank):
    # An offline run resumes nothing, so this gives it the config and summary that a server would.
    earlier = {"run_id": "old", "traces": "", "user_keys": ["profiler/batch_size"]}
    run = wandb.init(config={"otel_train": earlier})
    run.summary.update({"iteration": 9, "profiler/avg_iteration_time": 1, "profiler/batch_size": 1})
    for name in ("first", "second"):
        ot.instrument(log_every=5, run_name=name)(loop)(10, lambda step: run.log({"loss": step}))
        ot.shutdown()
    wandb.finish()


def test_our_keys_from_an_earlier_launch_stay_ours_and_the_users_stay_theirs():
    jobs.run(continues)
    [run] = offline_runs()
    assert sorted(windows(run)) == [5, 5, 10, 10]
    assert run.values("profiler/batch_size") == []
    assert len(run.values("otel_train/profiler/batch_size")) == 4
    assert run.config["otel_train"]["user_keys"] == ["profiler/batch_size"]


# The exit code of a run that we started

ENDINGS = """
    import multiprocessing, signal, sys
    import otel_train as ot

    def loop(ending=lambda: None):
        for _ in ot.iterations(range(4)):
            pass
        ending()

    def crash():
        raise RuntimeError("crash")

    def leave():
        raise SystemExit(3)

    def interrupt():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.raise_signal(signal.SIGINT)

    def then_shut_down(call):
        try:
            call()
        finally:
            ot.shutdown()

    def caught(call):
        try:
            call()
        except RuntimeError:
            pass

    def in_child(call):
        child = multiprocessing.get_context("fork").Process(target=call)
        child.start()
        child.join()

    train = ot.instrument(loop, hooks=False)
"""


@pytest.mark.parametrize(
    "program, status, exit_code",
    [
        ("train()", 0, 0),
        ("then_shut_down(train)", 0, 0),
        ("then_shut_down(lambda: train(sys.exit))", 0, 0),
        ("caught(lambda: train(crash)); train(); ot.shutdown()", 0, 0),
        ("train(crash)", 1, 1),
        ("train(); crash()", 1, 1),
        ("train(); sys.exit(1)", 1, 1),
        ("train(leave)", 3, 3),
        ("train(interrupt)", -2, 255),
        ("then_shut_down(lambda: train(crash))", 1, 1),
        ("then_shut_down(lambda: loop(crash))", 1, 1),
        ("then_shut_down(lambda: loop(interrupt))", -2, 255),
        ("then_shut_down(lambda: loop(lambda: sys.exit(1)))", 1, 1),
        ("caught(lambda: train(crash)); ot.shutdown()", 0, 1),
        ("train(); import atexit; atexit.register(ot.shutdown); sys.exit(1)", 1, 1),
        ("in_child(lambda: train(crash))", 0, 1),
    ],
)
def test_a_run_that_we_started_ends_as_training_did(program, status, exit_code):
    env = {"OTEL_TRAIN_WANDB": "true", "WANDB_RESUME": "auto"}
    done = jobs.script(f"{ENDINGS}\n    {program}", env=env)
    assert done.returncode == status, done.stderr
    assert "wandb fails" not in done.stderr and "internal error" not in done.stderr
    [run] = offline_runs()
    assert run.exit_code == exit_code
    assert windows(run)[0] == 4
    if exit_code:
        assert Path("wandb/wandb-resume.json").exists()


# Finding the run, and a service that does not answer


def creates_new(rank):
    def each(step):
        run.log({"loss": step})
        if step == 7:
            with wandb.init(reinit="create_new") as side:
                ot.flush()
                side.log({"score": 1})

    run = wandb.init(reinit="create_new")
    ot.instrument(log_every=5)(loop)(12, each)
    run.finish()
    ot.shutdown()


@pytest.mark.parametrize("mode", ["auto", "true"])
def test_a_run_made_with_create_new_gets_the_rows(mode):
    jobs.run(creates_new, env={"OTEL_TRAIN_WANDB": mode})
    side, main = offline_runs()
    assert (windows(main), main.values("loss")) == ([5, 10, 12], list(range(12)))
    assert (windows(side), side.values("score")) == ([], [1])


def service():
    [process] = [each for each in psutil.Process().children() if "wandb" in each.name()]
    return process


def stalls(rank, at, steps):
    def each(step):
        if step == at:
            service().suspend()
        ot.log(**{f"a_number_with_a_long_name_{n}": n for n in range(30)})
        ot.flush()

    def step_of(run):
        askers.add(threading.current_thread())
        return original.fget(run)

    run, askers, original = wandb.init(), set(), wandb.Run.step
    wandb.Run.step = property(step_of)
    try:
        ot.instrument(log_every=1, skip_first_steps=0)(loop)(steps, each)
    finally:
        service().resume()
    asked_by_training = threading.current_thread() in askers
    run.finish()
    return asked_by_training


@pytest.mark.parametrize("mode", ["auto", "true"])
@pytest.mark.parametrize("at", [0, 20])
def test_training_goes_on_while_the_service_stands_still(mode, at):
    # So many rows would fill the service's socket, after which `log` blocks.
    steps = 12 * MAX_UNCONFIRMED
    job = jobs.run(stalls, 1, at, steps, env={"OTEL_TRAIN_WANDB": mode})
    assert job.results == [False]
    assert windows(offline_runs()[0]) == list(range(1, steps + 1))


def test_a_dead_service_costs_one_warning():
    done = jobs.script("""
        import os, psutil
        import otel_train as ot

        ot.init(wandb=True, log_every=1)
        for step in ot.iterations(range(60)):
            if step == 5:
                [service] = [p for p in psutil.Process().children() if "wandb" in p.name()]
                service.kill()
            ot.flush()
        ot.shutdown()
        os._exit(0)
    """)
    assert done.returncode == 0
    assert done.stderr.count("wandb fails") == 1, done.stderr
    assert "internal error" not in done.stderr
    assert jobs.recorded().rows[-1]["iteration"] == 60
