import pytest
import torch

from otel_train.integrations.lightning import TelemetryCallback
from otel_train.testing import capture
from tests.frameworks import language, trainers
from tests.frameworks.reading import MICRO, UNFED, in_updates, inside, updates, values
from tests.models import BATCH, STEP, weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*LeafSpec")
VALIDATION = ("validation_loop", [BATCH, BATCH])


@pytest.fixture
def lit():
    from tests.frameworks import lit

    return lit


def check_checkpoints(captured, rank=0):
    saves = captured.named("checkpoint_save", rank=rank)
    assert values(saves, "step") == [3, 6]
    names = [path.rpartition("/")[2] for path in values(saves, "checkpoint.path")]
    assert names == ["step=3.ckpt", "step=6.ckpt"]


def test_accumulation_evaluation_checkpoints_and_a_resume():
    plain, call = trainers.lightning("plain"), torch.nn.Module.__call__
    with capture() as captured:
        traced = trainers.lightning("traced", [TelemetryCallback()])
    assert torch.nn.Module.__call__ is call
    assert weights(traced) == weights(plain)
    language.check_two_epochs(captured)
    language.check_counts(captured)
    check_checkpoints(captured)
    assert updates(captured, "loss") == pytest.approx(language.mean_losses(plain.losses))
    whole, rest = (("iteration", [*MICRO * count, "optimizer_step"]) for count in (4, 2))
    epoch = [whole, whole, rest, VALIDATION, "checkpoint_save"]
    assert inside(captured) == ["optimizer_init", *epoch, *epoch]

    plain = trainers.lightning("plain resumed", resume="plain")
    with capture() as captured:
        resumed = trainers.lightning("resumed", [TelemetryCallback()], resume="traced")
    assert weights(resumed) == weights(plain)
    language.check_second_epoch(captured)
    assert len(captured.named("checkpoint_load")) == 1


def test_each_model_has_a_run_with_its_own_sanity_check(lit):
    with capture() as captured:
        for count in (3, 5):
            options = {"max_epochs": 1, "enable_checkpointing": False, "num_sanity_val_steps": 1}
            trainer = lit.trainer([TelemetryCallback()], **options)
            trainer.fit(lit.Module(), language.batches(count), language.batches(1))
    steps = {}
    for span in captured.named("iteration"):
        told = span["attributes"]["train.mode"][0], span["attributes"]["train.step"]
        steps.setdefault(span["resource"]["train.run.id"], []).append(told)
    assert list(steps.values()) == [
        [("v", 0), *(("t", step) for step in range(count)), ("v", count)] for count in (3, 5)
    ]


def test_a_crash():
    with capture() as captured, pytest.raises(ValueError, match="out of memory"):
        trainers.lightning("traced", [TelemetryCallback()], fails_in=7)
    language.check_crash(captured)


def test_manual_optimization_follows_the_global_step(lit):
    trainer = lit.trainer([TelemetryCallback()], max_epochs=1, enable_checkpointing=False)
    with capture() as captured:
        trainer.fit(lit.TwoOptimizers(), language.batches(3))
    step = ("iteration", STEP[1] + UNFED[1])
    assert inside(captured) == ["optimizer_init"] * 2 + [step] * 3
    assert updates(captured) == [0, 2, 4]


def test_a_sanity_check_validation_in_mid_update_and_batches_from_a_list(lit):
    options = {"accumulate_grad_batches": 2, "val_check_interval": 3, "num_sanity_val_steps": 2}
    trainer = lit.trainer(
        [TelemetryCallback()], max_epochs=1, enable_checkpointing=False, **options
    )
    with capture() as captured:
        trainer.fit(lit.Module(), iter(list(language.batches(4))), language.batches(2))
    assert in_updates(captured) == [4, 4, 4, 2]
    assert values(captured.named("validation_loop"), "step") == [0, 1]
    assert captured.parent(captured.named("validation_loop")[1])["name"] == "iteration"


def test_validate_alone_and_test_not_at_all(lit):
    module, trainer = lit.Module(), lit.trainer([TelemetryCallback()])
    module.test_step = module.validation_step
    with capture() as captured:
        trainer.validate(module, language.batches(2), verbose=False)
        trainer.test(module, language.batches(2), verbose=False)
    assert captured.tree() == [VALIDATION]


def test_the_loggers_own_wandb_charts_are_as_untraced(lit):
    import wandb
    from lightning.pytorch.loggers import WandbLogger

    from tests.wandb_files import offline_runs

    class Logging(lit.Module):
        def validation_step(self, batch, index):
            self.log("val/loss", 100.0 + self.current_epoch, batch_size=1)
            return super().validation_step(batch, index)

    for callbacks in ([], [TelemetryCallback(log_every=2)]):
        with capture(wandb="auto"):
            options = {"logger": WandbLogger(), "max_epochs": 2, "enable_checkpointing": False}
            fitting = lit.trainer(callbacks, **options)
            fitting.fit(Logging(), trainers.batches(4), trainers.batches(2))
            wandb.finish()
    wandb.teardown()
    plain, traced = offline_runs()
    for run in (plain, traced):
        rows = run.having("val/loss")
        points = [(row["_step"], row["trainer/global_step"], row["val/loss"]) for row in rows]
        assert points == [(0, 3, 100), (1, 7, 101)]
    assert traced.axes("val/loss") == plain.axes("val/loss")
    assert [row["iteration"] for row in traced.having("profiler/val/loss")] == [4, 8]
    assert traced.axes("profiler/val/loss") == ["iteration"]
