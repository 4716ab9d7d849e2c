"""Cosmos's callback, driven with the order and arguments of `ImaginaireTrainer`."""

import sys
import threading
from types import ModuleType, SimpleNamespace

import pytest
import torch

from otel_train.integrations.cosmos import TelemetryCallback
from otel_train.testing import capture
from tests.frameworks.reading import MICRO, column, inside, updates, values
from tests.models import BATCH, loader, setup, weights

UPDATE = ("iteration", [*MICRO * 2, "optimizer_step"])
VALIDATION = ("validation_loop", [BATCH, BATCH])
TOKENS = {
    "avg_num_real_tokens": 10.0,
    "min_num_real_tokens": 4,
    "max_num_real_tokens": torch.tensor(30),
    "avg_num_assistant_tokens": torch.tensor(2.5),
}


def batches(count):
    for index, video in enumerate(loader(count)):
        keys = [f"{index}-{sample % 4}" for sample in range(8)]
        yield {"video": video, "__url__": ["s3://data/clips/0.tar"] * 8, "__key__": keys}


def synchronous(hooks, model, iteration):
    hooks.on_save_checkpoint_start(model, iteration)
    hooks.on_save_checkpoint(model, state_dict={})
    torch.save(model.state_dict(), "model.pt")
    hooks.on_save_checkpoint_success(iteration=iteration, elapsed_time=0.25)
    hooks.on_save_checkpoint_end(model=None, iteration=iteration)


def never_ends(hooks, model, iteration):
    hooks.on_save_checkpoint_start(model, iteration)


def reports_later(hooks, model, iteration):
    if iteration > 2:
        hooks.on_save_checkpoint_success(iteration=iteration - 2, elapsed_time=0.25)
    hooks.on_save_checkpoint_start(model, iteration)
    hooks.on_save_checkpoint_end(model=None, iteration=iteration)


def in_a_thread(hooks, model, iteration):
    hooks.on_save_checkpoint_start(model, iteration)
    hooks.on_save_checkpoint_end(model=None, iteration=iteration)
    writer = threading.Thread(target=hooks.on_save_checkpoint_success, args=(iteration,))
    writer.start()
    writer.join()


def train(hooks, save=synchronous, iteration=0, **checkpoint):
    """Up to iteration 4, of two micro-batches each. A pass over the data has three."""
    checkpoint = {"type": {}, "dcp_async_mode_enabled": False, "save_iter": 2} | checkpoint
    hooks.config = SimpleNamespace(
        trainer=SimpleNamespace(logging_iter=2), checkpoint=SimpleNamespace(**checkpoint)
    )
    hooks.on_optimizer_init_start()
    model, optimizer = setup()
    hooks.on_optimizer_init_end()
    hooks.on_load_checkpoint_start(model)
    path = f"iter_{iteration:09}" if iteration else None
    hooks.on_load_checkpoint_end(model, iteration=iteration, checkpoint_path=path)
    hooks.on_train_start(model, iteration=iteration)
    data, accumulated = batches(3), 0
    while True:
        hooks.on_before_dataloading(iteration)
        batch = next(data, None)
        hooks.on_after_dataloading(iteration)
        if batch is None:
            data = batches(3)
            continue
        if iteration == 4:
            break
        hooks.on_training_step_start(model, batch, iteration=iteration)
        hooks.on_training_step_batch_start(model, batch, iteration=iteration)
        hooks.on_before_forward(iteration=iteration)
        loss = model(batch["video"]).square().mean()
        hooks.on_after_forward(iteration=iteration)
        hooks.on_before_backward(model, loss, iteration=iteration)
        loss.backward()
        hooks.on_after_backward(model, iteration=iteration)
        if (accumulated := (accumulated + 1) % 2) == 0:
            hooks.on_before_optimizer_step(model, optimizer, None, None, iteration=iteration)
            optimizer.step()
            hooks.on_before_zero_grad(model, optimizer, None, iteration=iteration)
        hooks.on_training_step_batch_end(model, batch, TOKENS, loss, iteration=iteration)
        if accumulated == 0:
            iteration += 1
            if iteration % 2 == 0:
                save(hooks, model, iteration)
            hooks.on_training_step_end(model, batch, TOKENS, loss, iteration=iteration)
            if iteration == 3:
                validate(hooks, model, iteration)
    hooks.on_train_end(model, iteration=iteration)
    if save is reports_later:
        hooks.on_save_checkpoint_success(iteration=iteration, elapsed_time=0.25)
    hooks.on_app_end()
    return model


@torch.no_grad()
def validate(hooks, model, iteration):
    hooks.on_validation_start(model, None, iteration=iteration)
    for batch, loss in zip(batches(2), (1.0, 2.0), strict=True):
        hooks.on_validation_step_start(model, batch, iteration=iteration)
        model(batch["video"])
        hooks.on_validation_step_end(model, batch, {}, torch.tensor(loss), iteration=iteration)
    hooks.on_validation_end(model, iteration=iteration)


class Silent:
    def __getattr__(self, name):
        return lambda *args, **kwargs: None


def test_a_whole_run():
    with capture() as captured:
        model = train(TelemetryCallback())
    assert weights(model) == weights(train(Silent()))
    save = "checkpoint_save"
    start = ["optimizer_init", "checkpoint_load"]
    assert inside(captured) == [*start, UPDATE, UPDATE, save, UPDATE, VALIDATION, UPDATE, save]
    assert updates(captured) == [0, 1, 2, 3]
    assert updates(captured, "tokens") == [160] * 4
    for key, expected in (("step", [2, 4]), ("checkpoint.mode", ["sync"] * 2)):
        assert values(captured.named(save), key) == expected
    assert values(captured.named(save), "checkpoint.interval") == [2, 2]
    expected = {
        "profiler/batch_size": [16, 16],
        "data_stats_tokens/avg_num_real_tokens": [10, 10],
        "data_stats_tokens/min_num_real_tokens": [4, 4],
        "data_stats_tokens/max_num_real_tokens": [30, 30],
        "data_stats_tokens/avg_num_assistant_tokens": [2.5, 2.5],
        "data_stats_count_acc/s3://data/clips": [4, 8],
        "val/loss": [1.5],
        "val/total_url_key": [16],
        "val/num_unique_url_key": [8],
    }
    assert {key: column(captured, key) for key in expected} == expected


def test_a_resume():
    with capture() as captured:
        train(TelemetryCallback(), iteration=2)
    assert updates(captured) == [2, 3]
    assert values(captured.named("checkpoint_load"), "checkpoint.path") == ["iter_000000002"]


def test_a_write_lasts_as_long_as_the_checkpointer_says():
    with capture() as captured:
        train(TelemetryCallback(), reports_later, dcp_async_mode_enabled=True)
    saves, writes = captured.named("checkpoint_save"), captured.named("checkpoint_write")
    assert values(saves, "checkpoint.mode") == ["async"] * 2
    assert [captured.parent(write) for write in writes] == saves
    assert [write["duration_s"] for write in writes] == [0.25, 0.25]


def test_a_write_that_is_reported_from_its_thread():
    with capture() as captured:
        train(TelemetryCallback(), in_a_thread, type=None)
    saves, writes = captured.named("checkpoint_save"), captured.named("checkpoint_write")
    assert [w["end_ns"] > s["end_ns"] for s, w in zip(saves, writes, strict=True)] == [True] * 2


def test_a_checkpointer_that_never_says_it_is_done(warned):
    with capture() as captured:
        train(TelemetryCallback(), never_ends)
    assert inside(captured)[2:6] == [UPDATE, UPDATE, "checkpoint_save", UPDATE]
    assert warned() == []


@pytest.mark.parametrize("package", ["cosmos_framework", "cosmos_predict2._src.imaginaire"])
def test_it_is_a_callback_of_the_cosmos_in_use(package, monkeypatch):
    module = ModuleType(f"{package}.utils.callback")
    module.Callback, module.CallBackGroup = type("Callback", (), {}), object
    monkeypatch.setitem(sys.modules, module.__name__, module)
    assert isinstance(TelemetryCallback(), module.Callback)
