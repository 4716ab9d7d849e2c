"""FastGen's callback, driven with the order and arguments of its `Trainer`."""

import sys
from types import ModuleType, SimpleNamespace

import torch
from torch.utils.checkpoint import checkpoint

from otel_train.integrations.fastgen import TelemetryCallback
from otel_train.testing import capture
from tests.frameworks.reading import MICRO, column, inside, updates, values
from tests.frameworks.test_cosmos import Silent
from tests.models import BATCH, Slow, loader, setup, weights
from tests.wandb_files import offline_runs

UPDATE = ("iteration", [*MICRO * 2, "optimizer_step"])
VALIDATION = ("validation_loop", [BATCH, BATCH])
ENCODING_S = 0.01


def train(hooks, start=0, configured=True):
    """Iterations count from 1, up to 4, and have two micro-batches."""
    if configured:
        hooks.config = SimpleNamespace(trainer=SimpleNamespace(logging_iter=2, grad_accum_rounds=2))
    hooks.on_app_begin()
    hooks.on_optimizer_init_start(None)
    model, optimizer = setup()
    hooks.on_optimizer_init_end(model)
    hooks.on_load_checkpoint_start(model)
    hooks.on_load_checkpoint_end(model, iteration=start)
    hooks.on_train_begin(model, iteration=start)
    batches, encode = iter(loader(8)), Slow(ENCODING_S) if configured else torch.clone
    for iteration in range(start + 1, 5):
        hooks.on_training_step_begin(model, iteration=iteration)
        for index in range(2):
            data = {"real": encode(next(batches))}
            where = {"iteration": iteration, "accum_iter": index}
            hooks.on_training_accum_step_begin(model, data, **where)
            output = checkpoint(model[1:], model[0](data["real"]), use_reentrant=True)
            losses = {"total_loss": output.square().mean()}
            hooks.on_backward_begin(model, data, {}, losses, **where)
            losses["total_loss"].backward()
        hooks.on_optimizer_step_begin(model=model, iteration=iteration)
        optimizer.step()
        hooks.on_training_step_end(
            model=model, data_batch=data, output_batch={}, loss_dict=losses, iteration=iteration
        )
    validate(hooks, model)
    hooks.on_save_checkpoint_start(model, iteration=5)
    hooks.on_save_checkpoint_success(model, iteration=5, path="0000005.pth")
    hooks.on_save_checkpoint_end(model, iteration=5)
    hooks.on_train_end(model, iteration=5)
    hooks.on_app_end(model, iteration=5)
    return model


@torch.no_grad()
def validate(hooks, model):
    hooks.on_validation_begin(model, iteration=5, idx=0)
    for step, real in enumerate(loader(2)):
        data, where = {"real": real}, {"step": step, "iteration": 5, "idx": 0}
        hooks.on_validation_step_begin(model, data, **where)
        model(real)
        hooks.on_validation_step_end(model, data, {}, {"total_loss": torch.tensor(step)}, **where)
    hooks.on_validation_end(model, iteration=5, idx=0)


def test_a_whole_run():
    with capture() as captured:
        model = train(TelemetryCallback())
    assert weights(model) == weights(train(Silent()))
    start = ["optimizer_init", "checkpoint_load"]
    assert inside(captured) == [*start, *[UPDATE] * 4, VALIDATION, "checkpoint_save"]
    assert updates(captured) == [0, 1, 2, 3]
    assert updates(captured, "samples") == [16] * 4
    assert all(fetch["duration_s"] >= ENCODING_S for fetch in captured.named("dataloading")[:8])
    assert values(captured.named("checkpoint_save"), "checkpoint.path") == ["0000005.pth"]
    assert [row["iteration"] for row in captured.rows if "profiler/loss" in row] == [2, 4]
    assert column(captured, "val/loss") == [0.5]


def test_a_resume_without_a_config():
    with capture() as captured:
        train(TelemetryCallback(every_n=3), start=2, configured=False)
    assert inside(captured)[2:4] == [UPDATE] * 2
    assert updates(captured) == [2, 3]
    assert [row["iteration"] for row in captured.rows if "profiler/loss" in row] == [3, 4]


def test_without_detail_wandb_gets_the_iteration_time_alone():
    import wandb

    with capture(wandb="auto"), wandb.init():
        train(TelemetryCallback(detailed=False))
    wandb.teardown()
    [run] = offline_runs()
    keys = {key for row in run.rows for key in row if not key.startswith("_")}
    assert keys == {"iteration", "profiler/avg_iteration_time"}


def test_it_is_a_callback_of_fastgens(monkeypatch):
    module = ModuleType("fastgen.callbacks.callback")
    module.Callback = type("Callback", (), {"state_dict": lambda self: {}})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    callback = TelemetryCallback()
    assert isinstance(callback, module.Callback)
    assert callback.state_dict() == {}
