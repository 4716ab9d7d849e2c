import pytest

from tests.trainers.running import SCRIPTS, Trained, torchrun

SCRIPT = SCRIPTS / "with_keras.py"


def test_two_ranks():
    run = Trained(*torchrun(), SCRIPT)
    assert run.steps(0) == run.steps(1) == list(range(run.own()["steps"])) == list(range(60))
    assert run.total("samples") == 2 * 3 * 160
    assert len(run.spans("optimizer_step")) == 60
    assert len(run.spans("validation_loop")) == len(run.spans("checkpoint_save")) == 3
    assert [span["attributes"]["train.epoch"] for span in run.updates()[::20]] == [0, 1, 2]
    seconds = sum(span["duration_s"] for span in run.updates())
    assert seconds == pytest.approx(run.own()["steps_s"], rel=0.1)
    assert run.stragglers() == [(1, "forward")]


def test_a_resume():
    Trained(SCRIPT, env={"OTEL_TRAIN_RUN_ID": "both"})
    run = Trained(SCRIPT, env={"OTEL_TRAIN_RUN_ID": "both"})
    assert run.steps() == list(range(run.own()["steps"])) == list(range(120))
    assert "repeated_steps" not in run.report["goodput"]["lost_seconds"]
