import copy
import pickle
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import load, save
from torch.distributed.checkpoint import FileSystemWriter, async_save
from torch.distributed.checkpoint import load as load_sharded
from torch.distributed.checkpoint import save as save_sharded

import otel_train as ot
from otel_train.testing import capture
from tests import jobs
from tests.models import setup, update
from tests.receiver import eventually

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def size(path):
    return sum(
        file.stat().st_size for file in [Path(path), *Path(path).rglob("*")] if file.is_file()
    )


def through_open_files(state):
    with open("saved", "wb") as file:
        torch.save(state, file)
    with open("saved", "rb") as file:
        return torch.load(file)


def legacy(state):
    save(state, "saved", _use_new_zipfile_serialization=False)
    return load("saved", weights_only=False)


def sharded(state):
    save_sharded(state, checkpoint_id="saved")
    loaded = {"w": torch.zeros(3)}
    load_sharded(loaded, checkpoint_id="saved")
    return loaded


@pytest.mark.parametrize(
    "round_trip",
    [
        lambda state: save(state, Path("saved")) or load("saved"),
        legacy,
        lambda state: save_file(state, "saved") or load_file("saved"),
        through_open_files,
        sharded,
    ],
    ids=["torch", "legacy", "safetensors", "open files", "distributed"],
)
def test_functions_imported_before_the_hooks(round_trip):
    with capture() as captured:
        assert ot.instrument(round_trip)({"w": torch.ones(3)})["w"].tolist() == [1, 1, 1]
    assert captured.tree() == [("training_loop", ["checkpoint_save", "checkpoint_load"])]
    for name in ("checkpoint_save", "checkpoint_load"):
        assert len(captured.named(name, **{"checkpoint.path": "saved"})) == 1
    assert captured.named("checkpoint_load")[0]["attributes"]["train.checkpoint.bytes"] == size(
        "saved"
    )


def test_an_async_save_outlives_the_span_that_blocked():
    class SlowWriter(FileSystemWriter):
        def finish(self, *args, **kwargs):
            time.sleep(0.5)
            super().finish(*args, **kwargs)

    @ot.instrument
    def train():
        async_save({"w": torch.ones(3)}, storage_writer=SlowWriter("saved")).result()
        time.sleep(0.1)

    with capture() as captured:
        train()
    [blocked], [written] = captured.named("checkpoint_save"), captured.named("checkpoint_write")
    assert captured.parent(written) == blocked
    assert blocked["attributes"]["train.checkpoint.mode"] == "async"
    assert written["end_ns"] > blocked["end_ns"]
    assert written["duration_s"] >= 0.5
    assert written["attributes"]["train.checkpoint.bytes"] == size("saved")


def test_pickling_a_tensor_is_no_checkpoint():
    with capture() as captured:
        ot.instrument(lambda: copy.deepcopy(pickle.loads(pickle.dumps(torch.ones(3)))))()
    assert captured.tree() == ["training_loop"]


def test_a_failed_load_raises_what_it_would_have():
    with capture() as captured, pytest.raises(FileNotFoundError):
        ot.instrument(lambda: torch.load("absent.pt"))()
    assert captured.named("checkpoint_load")[0]["status"] == "ERROR"


def test_a_library_that_is_imported_inside_the_loop():
    done = jobs.script("""
        import otel_train as ot, torch

        @ot.instrument
        def train():
            from safetensors.torch import save_file
            save_file({"w": torch.ones(3)}, "saved")

        train()
    """)
    assert done.returncode == 0, done.stderr
    assert jobs.recorded().tree() == [("training_loop", ["checkpoint_save"])]


def saves_in(function):
    with capture() as captured:
        ot.instrument(function)()
    keys = ("train.checkpoint.path", "train.checkpoint.bytes")
    return [tuple(map(span["attributes"].get, keys)) for span in captured.named("checkpoint_save")]


@pytest.mark.parametrize(
    "first", [save, lambda state, path: save_sharded(state, checkpoint_id=path)]
)
def test_files_that_follow_each_other_are_one_checkpoint(first):
    model, optimizer = setup()

    def train():
        for folder in ("a", "b"):
            update(model, optimizer, torch.ones(1, 4))
            Path(folder, "more").mkdir(parents=True)
            first(model.state_dict(), f"{folder}/model")
            save_file(model.state_dict(), f"{folder}/more/average.safetensors")
            save(optimizer.state_dict(), f"{folder}/optimizer.pt")

    assert saves_in(train) == [("a", size("a")), ("b", size("b"))]


def test_the_same_file_again_or_another_folder_is_another_checkpoint():
    def train():
        for path in ("a/x", "a/x", "b/x"):
            Path(path).parent.mkdir(exist_ok=True)
            save(torch.ones(1), path)

    assert [path for path, _ in saves_in(train)] == ["a/x", "a/x", "b/x"]


def test_the_last_checkpoint_is_written_down_while_the_script_does_other_things():
    @ot.instrument
    def train():
        update(*setup(), torch.ones(1, 4))
        save(torch.ones(1), "last.pt")
        eventually(lambda: Path("otel_runs").exists() and jobs.recorded().named("checkpoint_save"))

    train()


def test_hugging_faces_save_model_is_one_checkpoint_without_the_earlier_ones():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
    trainer = Trainer(model, TrainingArguments("out", use_cpu=True, report_to="none"))
    Path("out/checkpoint-1").mkdir()
    Path("out/checkpoint-1/old").write_text("12345")
    assert saves_in(trainer.save_model) == [("out", size("out") - 5)]
