import pytest

from tests.trainers.running import SCRIPTS, Trained, torchrun

SAVED = ["start-0", "out/checkpoint-12", "out/checkpoint-24", "final"]


def check_counts(run):
    own = run.own()
    assert run.steps(0) == run.steps(1) == list(range(own["steps"]))
    assert (run.total("samples"), run.total("tokens")) == (own["samples"], own["tokens"])
    saves = run.spans("checkpoint_save")
    assert [span["attributes"]["train.checkpoint.path"] for span in saves] == SAVED
    in_train = [*run.updates(), *saves[1:3]]
    assert sum(span["duration_s"] for span in in_train) == pytest.approx(own["runtime_s"], rel=0.1)
    assert not run.spans("validation_loop")


def test_grpo():
    run = Trained(*torchrun(), SCRIPTS / "with_trl.py", "grpo")
    check_counts(run)
    rollouts = run.spans("rollout")
    assert [span["attributes"]["train.step"] for span in rollouts] == list(range(0, 24, 2))
    # TRL's timer runs from the rollout, or else the forward, to the end of the backward pass.
    starts_ns = {s["attributes"]["train.step"]: s["start_ns"] for s in run.spans("forward")[::-1]}
    starts_ns |= {s["attributes"]["train.step"]: s["start_ns"] for s in rollouts}
    seconds = (sum(s["end_ns"] for s in run.spans("backward")) - sum(starts_ns.values())) / 1e9
    assert seconds == pytest.approx(run.own()["steps_s"], rel=0.1)
    assert run.stragglers() == [(1, "rollout")]
    assert run.report["stragglers"][0]["code"][0]["function"] in ("reward", "work")


def test_dpo():
    run = Trained(*torchrun(), SCRIPTS / "with_trl.py", "dpo")
    check_counts(run)
    assert not run.spans("rollout")
    assert run.stragglers() == [(1, "forward")]


def test_its_command_trains_in_a_subprocess(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(SCRIPTS)
    import parts

    for each in parts.language_model():
        each.save_pretrained("start")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text('{"text": "a b c d"}\n' * 40)
    options = "--model_name_or_path start --dataset_name data --output_dir out --max_steps 6"
    run = Trained("trl", "sft", *options.split(), *["--use_cpu", "true", "--bf16", "false"])
    assert run.steps() == list(range(6))
    assert len(list((tmp_path / "otel_runs").iterdir())) == 1
    assert "The run is in otel_runs/sft-" in run.output.splitlines()[-1]
