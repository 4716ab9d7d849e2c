import pytest

from tests.receiver import free_port
from tests.trainers.running import BIN, SCRIPTS, Trained

SCRIPT = SCRIPTS / "with_deepspeed.py"


def launcher():
    address = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    return ["deepspeed", "--num_accelerators=2", *address]


def check(run, first_step=0):
    own = run.own()
    assert run.steps(0) == run.steps(1) == list(range(own["steps"]))
    assert run.total("samples") == own["samples"]
    saved = [span["attributes"]["train.checkpoint.path"] for span in run.spans("checkpoint_save")]
    assert saved == [f"saved/global_step{step}" for step in range(10, own["steps"] + 1, 10)]
    timers = {
        "forward": "fwd",
        "backward": "bwd",
        "optimizer_step": "step",
        "checkpoint_save": "save",
    }
    for rank in (0, 1):
        for phase, timer in timers.items():
            start = first_step + (phase == "checkpoint_save")
            spans = [s for s in run.spans(phase, rank) if s["attributes"]["train.step"] >= start]
            seconds = sum(span["duration_s"] for span in spans)
            assert seconds == pytest.approx(run.own(rank)["seconds"][timer], rel=0.1), phase
    assert run.stragglers() == [(1, "forward")]


def test_zero_3():
    check(Trained(*launcher(), SCRIPT, "--stage=3"))


def test_zero_2_and_its_resume_with_the_launcher_in_front():
    env = {"OTEL_TRAIN_RUN_ID": "both"}
    check(Trained(*launcher(), SCRIPT, "--stage=2", env=env))
    run = Trained(
        SCRIPT, "--stage=2", before=(*launcher(), str(BIN / "otel-train"), "run"), env=env
    )
    check(run, first_step=20)
    assert len(run.spans("checkpoint_load")) == 1
    assert "repeated_steps" not in run.report["goodput"]["lost_seconds"]
