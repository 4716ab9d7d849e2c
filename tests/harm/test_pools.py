"""The workers of a pool leave a run only if they train, or ask for one."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import otel_train as ot
from otel_train.cli import main
from tests import jobs


def helps(number=0):
    with ot.span("tokenize"), ot.dataloading():
        pass
    with ot.checkpoint_save("absent"):
        pass
    with ot.validation(), ot.iteration(), ot.forward():
        ot.log(loss=1)
    ot.flush()


def trains(number=0):
    with ot.checkpoint_load("absent"):
        pass
    for _ in ot.iterations(range(3)):
        pass
    ot.shutdown(60)


def in_workers(kind, function):
    context = multiprocessing.get_context("fork")
    if kind == "executor":
        with ProcessPoolExecutor(2, context) as executor:
            list(executor.map(function, range(2)))
    elif kind == "pool":
        with context.Pool(2) as pool:
            pool.map(function, range(2))
    else:
        for _ in range(2):
            (process := context.Process(target=function, daemon=kind == "daemon")).start()
            process.join()


def uses_workers(rank, kind):
    with ot.training_loop():
        for step in ot.iterations(range(3)):
            if step == 1:
                in_workers(kind, helps)


@pytest.mark.parametrize(("kind", "ranks"), [("executor", 1), ("pool", 2), ("daemon", 1)])
def test_helpers_leave_no_run(kind, ranks):
    jobs.run(uses_workers, ranks, kind)
    assert len(list(Path("otel_runs").glob("*/*-rank*"))) == ranks
    assert {span["name"] for span in jobs.recorded().spans} <= {
        "training_loop",
        "iteration",
        "dataloading",
        "gc",
    }


def sweeps(rank, kind):
    in_workers(kind, trains)


@pytest.mark.parametrize("kind", ["executor", "pool", "daemon"])
def test_each_training_of_a_sweep_is_a_run_with_its_set_up(kind):
    jobs.run(sweeps, 1, kind)
    assert len(list(Path("otel_runs").iterdir())) == 2
    assert len(jobs.recorded().named("iteration")) == 6
    assert len(jobs.recorded().named("checkpoint_load")) == 2


def evaluates(number):
    ot.init(run_id=f"checkpoint-{number}")
    helps()
    ot.shutdown(60)


def evaluates_in_workers(rank):
    in_workers("executor", evaluates)


def test_a_worker_that_calls_init_has_a_run_though_it_never_trains():
    jobs.run(evaluates_in_workers)
    assert {run.name for run in Path("otel_runs").iterdir()} == {"checkpoint-0", "checkpoint-1"}
    assert len(jobs.recorded().named("tokenize")) == 2


def launches(rank):
    in_workers("process", helps)


def test_a_process_that_may_be_a_rank_is_traced_before_it_trains():
    jobs.run(launches)
    assert len(jobs.recorded().named("tokenize")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_import_the_script_again(method, capsys):
    done = jobs.script(f"""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        import otel_train as ot

        ot.init(run_name="real")
        with ot.span("imports"):
            ot.flush()

        def helps():
            with ot.span("tokenize"), ot.forward():
                pass
            ot.flush()

        if __name__ == "__main__":
            list(ot.iterations(range(3)))
            context = multiprocessing.get_context({method!r})
            with ProcessPoolExecutor(1, context) as executor, context.Pool(1) as pool:
                executor.submit(helps).result()
                pool.apply(helps)
    """)
    assert done.returncode == 0, done.stderr
    assert len(list(Path("otel_runs").iterdir())) == 1
    assert main(["report", "otel_runs", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["iterations"] == 3


def trains_in_a_span(number=0):
    with ot.span("trial"):
        for _ in ot.iterations(range(3)):
            pass
    ot.shutdown(60)


def sweeps_in_spans(rank):
    in_workers("pool", trains_in_a_span)


def test_a_span_around_a_workers_training_is_kept():
    job = jobs.run(sweeps_in_spans)
    assert len(jobs.recorded().named("trial")) == 2
    assert "was not open" not in job.output()
