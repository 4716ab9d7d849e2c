import copy
import pickle
import subprocess
import sys

import pytest
import torch

import otel_train as ot
from otel_train.integrations.huggingface import TelemetryCallback
from otel_train.testing import capture
from tests import jobs
from tests.frameworks import language, trainers
from tests.frameworks.reading import column, in_updates, updates, values
from tests.models import BATCH, weights


def check_checkpoints(captured, rank=0):
    saves = captured.named("checkpoint_save", rank=rank)
    assert values(saves, "step") == [3, 6]
    assert values(saves, "checkpoint.path") == ["traced/checkpoint-3", "traced/checkpoint-6"]


def test_accumulation_evaluation_checkpoints_and_a_resume():
    plain, call = trainers.huggingface("plain"), torch.nn.Module.__call__
    with capture() as captured:
        traced = trainers.huggingface("traced", [TelemetryCallback()])
    assert torch.nn.Module.__call__ is call
    assert weights(traced) == weights(plain)
    language.check_two_epochs(captured)
    language.check_counts(captured)
    check_checkpoints(captured)
    assert updates(captured, "loss") == pytest.approx(language.mean_losses(plain.losses))

    with capture() as captured:
        resumed = trainers.huggingface("resumed", [TelemetryCallback()], resume="traced")
    assert weights(resumed) == weights(plain)
    language.check_second_epoch(captured)
    # The model, the optimizer, and the random state.
    assert len(captured.named("checkpoint_load")) == 3


def test_a_crash_that_the_script_catches():
    call = torch.nn.Module.__call__
    with capture() as captured:
        with pytest.raises(ValueError, match="out of memory"):
            trainers.huggingface("traced", [TelemetryCallback()], fails_in=7)
        assert torch.nn.Module.__call__ is call
    language.check_crash(captured)


def test_inside_the_decorator_and_resumed_in_mid_epoch():
    options = {"save_strategy": "steps", "save_steps": 2, "num_train_epochs": 1}
    trainers.huggingface("plain", **options)
    trainer = trainers.huggingface_trainer("traced", [TelemetryCallback], **options)
    with capture() as captured:
        ot.instrument(trainer.train)("plain/checkpoint-2")
    assert len(captured.named("training_loop")) == 1
    assert updates(captured) == [2]
    assert in_updates(captured) == [2, 2, 2, 1]


def test_a_dataset_of_unknown_length():
    # The trainer of 5.20 begins an epoch after every update of this data, where 5.27 makes two.
    pytest.importorskip("transformers", minversion="5.27")

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(language.samples(48))

    options = {"max_steps": 4, "eval_strategy": "no", "save_strategy": "no"}
    trainer = trainers.huggingface_trainer("traced", [TelemetryCallback()], **options)
    trainer.train_dataset = Stream()
    with capture() as captured:
        trainer.train()
    assert updates(captured) == [0, 1, 2, 3]
    assert updates(captured, "epoch") == [0, 0, 1, 1]
    assert in_updates(captured) == [12, 12, 12, 4]


def test_evaluation_alone_and_a_trainer_without_the_callback():
    trainer = trainers.huggingface_trainer("traced")
    callback = TelemetryCallback()
    with capture() as captured:
        trainer.evaluate()
        trainer.add_callback(callback)
        loss = trainer.evaluate()["eval_loss"]
    assert captured.tree() == [("validation_loop", [BATCH, BATCH])]
    assert column(captured, "val/loss") == [pytest.approx(loss)]


def test_the_trainers_own_wandb_rows_survive():
    import wandb

    from tests.wandb_files import offline_runs

    for callbacks in ([], [TelemetryCallback(log_every=2)]):
        with capture(wandb="auto"):
            trainers.huggingface("out", callbacks, report_to=["wandb"], logging_steps=1)
            wandb.finish()
    wandb.teardown()
    plain, traced = offline_runs()
    rows = [
        [(r["_step"], r["train/loss"]) for r in run.having("train/loss")] for run in (plain, traced)
    ]
    assert rows[0] == rows[1]
    assert len(rows[0]) == 6
    assert [row["iteration"] for row in traced.having("profiler/avg_iteration_time")] == [2, 4, 6]


def test_it_is_a_trainer_callback_that_can_be_copied():
    from transformers import TrainerCallback

    callback = TelemetryCallback(log_every=7)
    for copied in (pickle.loads(pickle.dumps(callback)), copy.deepcopy(callback)):
        assert isinstance(copied, TrainerCallback)
        assert type(copied) is type(callback)
        assert vars(copied) == vars(callback)
    with pytest.raises(ot.SettingError, match="log_every"):
        TelemetryCallback(log_evry=7)


def test_importing_the_callbacks_imports_no_framework():
    names = ("huggingface", "lightning", "oumi", "cosmos", "fastgen")
    imports = "".join(f"import otel_train.integrations.{name}\n" for name in names)
    code = f"{imports}import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=jobs.ROOT, text=True).split()
    assert "otel_train.integrations.oumi" in loaded
    assert not {"torch", "transformers", "lightning"} & set(loaded)
