"""What `ot.init` was given holds until `ot.shutdown`. A decorator's settings are its own."""

import json
import os
from pathlib import Path

import otel_train as ot
from otel_train.cli import main
from tests import jobs


def train():
    for _ in ot.iterations(range(4)):
        pass


def iterations(folder, *keys):
    spans = jobs.recorded(folder).named("iteration")
    return [tuple((span["resource"] | span["attributes"])[key] for key in keys) for span in spans]


def test_a_decorator_adds_to_them_also_after_a_span(capsys):
    ot.init(run_id="mine", dir="there")
    ot.set_step(100)
    with ot.span("prepare"):
        pass
    ot.instrument(log_every=2)(train)()
    ot.shutdown(60)
    assert [path.name for path in Path().glob("*/*")] == ["mine"]
    assert iterations("there", "train.run.id", "train.step") == [
        ("mine", step) for step in range(100, 104)
    ]
    assert [row["iteration"] for row in jobs.recorded("there").rows] == [102, 104]
    assert len(jobs.recorded("there").named("prepare")) == 1
    assert main(["report", "there", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["run_id"] == "mine"


def test_a_launch_without_steps_is_nothing_to_resume(capsys):
    ot.init(run_id="mine")
    with ot.span("prepare"):
        pass
    ot.instrument(log_every=2)(train)()
    ot.shutdown(60)
    assert main(["report", "otel_runs"]) == 0
    assert "resumed" not in capsys.readouterr().out


def test_two_decorated_functions_share_them_but_not_their_own():
    ot.init(dir="there", run_name="both")
    ot.instrument(run_name="first", first_step=10)(train)()
    ot.instrument(log_every=2)(train)()
    ot.shutdown(60)
    assert iterations("there", "service.name", "train.step")[::4] == [("first", 10), ("both", 0)]
    assert len(list(Path("there").iterdir())) == 2


def test_a_second_init_adds_to_them_and_shutdown_forgets_them():
    ot.init(dir="there")
    train()
    ot.init(run_name="second")
    train()
    ot.shutdown(60)
    ot.instrument(run_name="third")(train)()
    ot.shutdown(60)
    assert iterations("there", "service.name")[4:] == [("second",)] * 4
    assert iterations("otel_runs", "service.name") == [("third",)] * 4


def test_they_hold_if_the_run_already_had_them():
    ot.instrument(dir="there")(train)()
    ot.init(dir="there")
    ot.instrument(log_every=2)(train)()
    ot.shutdown(60)
    assert len(iterations("there")) == 8


def forks_twice(rank):
    def train_in_a_child():
        if (child := os.fork()) == 0:
            ot.instrument(train)()
            ot.shutdown(60)
            os._exit(0)
        os.waitpid(child, 0)

    ot.init(run_id="mine", dir="there")
    train_in_a_child()
    train()
    train_in_a_child()


def test_a_forked_child_keeps_them_but_not_the_id_of_a_parent_that_trains():
    jobs.run(forks_twice)
    ids = [run_id for (run_id,) in iterations("there", "train.run.id")[::4]]
    assert [run_id == "mine" for run_id in ids] == [True, True, False]
