"""The three trainers on two ranks over gloo. They share one job, as their imports are slow."""

import os

import pytest

import otel_train as ot
from otel_train.integrations import huggingface, lightning
from tests import jobs
from tests.frameworks import language, test_accelerate, test_huggingface, test_lightning, trainers
from tests.frameworks.reading import in_updates, updates, values
from tests.models import weights


def manual_optimization():
    from tests.frameworks import lit

    callbacks = [lightning.TelemetryCallback()]
    trainer = lit.trainer(callbacks, 2, max_epochs=1, enable_checkpointing=False)
    trainer.fit(lit.TwoOptimizers(), language.batches(4))


def all_trainers(rank):
    traced = {
        trainers.huggingface: lambda: {"callbacks": [huggingface.TelemetryCallback()]},
        trainers.accelerate: lambda: {"traced": True},
        trainers.lightning: lambda: {"callbacks": [lightning.TelemetryCallback()]},
    }
    ot.init(dir="dispatched")
    trainers.accelerate("state", traced=True, dispatch_batches=True)
    ot.shutdown()
    home, same = os.getcwd(), []
    for train, tracing in traced.items():
        os.makedirs(f"{home}/{train.__name__}", exist_ok=True)
        os.chdir(f"{home}/{train.__name__}")
        for name, resume in (("traced", None), ("resumed", "traced")):
            plain = train(f"plain {name}", resume=resume)
            ot.init(dir=f"{name} run")
            same.append(weights(train(name, resume=resume, **tracing())) == weights(plain))
            ot.shutdown()
    os.chdir(home)
    ot.init(dir="manual")
    manual_optimization()
    return same


@pytest.mark.slow
def test_each_trainer_on_two_ranks():
    variables = {"LOCAL_WORLD_SIZE": "2", "ACCELERATE_USE_CPU": "true"}
    assert jobs.run(all_trainers, 2, env=variables).results == [[True] * 6] * 2

    for name, module in (("huggingface", test_huggingface), ("lightning", test_lightning)):
        captured = jobs.recorded(f"{name}/traced run")
        language.check_two_epochs(captured, ranks=2)
        language.check_counts(captured, ranks=2)
        for rank in (0, 1):
            module.check_checkpoints(captured, rank)
        language.check_second_epoch(jobs.recorded(f"{name}/resumed run"), ranks=2)

    for folder in ("accelerate/traced run", "dispatched"):
        captured = jobs.recorded(folder)
        language.check_two_epochs(captured, ranks=2)
        for rank in (0, 1):
            assert values(captured.named("checkpoint_save", rank=rank), "step") == [3, 6]
    test_accelerate.check_resumed(jobs.recorded("accelerate/resumed run"), ranks=2)

    manual = jobs.recorded("manual")
    for rank in (0, 1):
        assert in_updates(manual, rank=rank) == [2, 4, 4, 4]
        assert updates(manual, rank=rank) == [0, 2]
