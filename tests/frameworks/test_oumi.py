"""Oumi's callback, under the real Hugging Face trainer and in the order of Oumi's own trainer."""

import json
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch

from otel_train.base.background import Deadline
from otel_train.integrations.oumi import TelemetryCallback
from otel_train.runtime import current
from otel_train.testing import capture
from tests.frameworks import language, trainers
from tests.frameworks.reading import MICRO, in_updates, inside, updates, values
from tests.models import BATCH, weights
from tests.simulator import SimulatedGpu

STATISTICS = ("mean", "median", "std_dev", "min", "max", "count")
UPDATE = ("iteration", [*MICRO * 2, "optimizer_step"])


class Trainer:
    """Calls its callbacks as Oumi 0.9's does: four hooks, no state, and a step before its fetch."""

    def __init__(self, callbacks):
        self.callbacks = callbacks
        self.model = language.Language()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.state = SimpleNamespace(global_step=0, epoch=0)
        self.params = SimpleNamespace(output_dir="state")
        self.logged = []

    def train(self, resume_from_checkpoint=None):
        if resume_from_checkpoint:
            self._load_from_checkpoint(resume_from_checkpoint)
        while self.state.epoch < 2:
            self._set_sampler_epoch(self.state.epoch)
            self.epoch()
            self.save_state()
            self.evaluate()
            self.state.epoch += 1
        self.tell("on_train_end")

    def epoch(self):
        batches = iter(language.batches(4))
        while True:
            self.tell("on_step_begin")
            for _ in range(2):
                if (batch := next(batches, None)) is None:
                    return
                self.model(**batch)["loss"].backward()
            self.optimizer.step()
            self.state.global_step += 1
            self.tell("on_step_end")
            self.logged.append(self.tell("on_log", global_step=self.state.global_step))

    @torch.no_grad()
    def evaluate(self):
        self.model.eval()
        for batch in language.batches(2):
            self.model(**batch)
        self.model.train()

    def save_state(self):
        torch.save(self.model.state_dict(), "model.pt")
        torch.save(self.optimizer.state_dict(), "optimizer.pt")

    def _load_from_checkpoint(self, folder):
        self.state = SimpleNamespace(global_step=2, epoch=1)

    def _set_sampler_epoch(self, epoch):
        assert epoch in (0, 1)

    def tell(self, event, **logs):
        for callback in self.callbacks:
            getattr(callback, event)(args=self.params, state=None, control=None, logs=logs)
        return logs


@pytest.fixture
def oumis_trainer(monkeypatch):
    module = ModuleType("oumi.core.trainers.oumi_trainer")
    module.Trainer = type("Trainer", (Trainer,), {})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module.Trainer


def test_oumis_own_trainer(oumis_trainer):
    plain = oumis_trainer([])
    plain.train()
    callback = TelemetryCallback(include_timer_metrics=True, output_dir=Path("telemetry"))
    trainer = oumis_trainer([callback])
    with capture() as captured:
        trainer.train()
    assert weights(trainer.model) == weights(plain.model)
    epoch = [UPDATE, UPDATE, "checkpoint_save", ("validation_loop", [BATCH, BATCH])]
    assert inside(captured) == epoch * 2
    assert updates(captured, "epoch") == [0, 0, 1, 1]
    assert updates(captured, "tokens") == [72] * 4

    first, *_, last = trainer.logged
    assert first == {"global_step": 1}
    timers = ("microsteps", "steps", "epochs")
    keys = {f"telemetry_rank000_{timer}_{name}" for timer in timers for name in STATISTICS}
    assert last.keys() == keys | {"global_step"}
    assert [last[f"telemetry_rank000_{timer}_count"] for timer in timers] == [6, 3, 1]

    files = {path.name: json.loads(path.read_text()) for path in Path("telemetry").glob("*.json")}
    assert files.keys() == {
        f"telemetry_callback_{n}.json" for n in ("rank0000", "metrics_rank0000")
    }
    assert files["telemetry_callback_rank0000.json"]["timers"]["steps"]["count"] == 3
    assert files["telemetry_callback_metrics_rank0000.json"]["global_step"] == 4


def test_a_resume(oumis_trainer):
    with capture() as captured:
        oumis_trainer([TelemetryCallback()]).train("state")
    assert updates(captured) == [2, 3]
    assert values(captured.named("checkpoint_load"), "checkpoint.path") == ["state"]


def test_a_trainer_that_is_known_by_its_hooks_alone():
    callback = TelemetryCallback(2, False, output_dir="telemetry")
    trainer = Trainer([callback])
    with capture() as captured:
        trainer.train()
    assert in_updates(captured) == [8, 8, 8, 4]
    assert trainer.logged[-1] == {"global_step": 4}
    summary = json.loads(Path("telemetry/telemetry_callback_all_ranks.json").read_text())
    assert summary["rank0000"]["timers"]["steps"]["count"] == 2


def test_hugging_faces_trainer():
    with capture() as captured:
        trainers.huggingface("traced", [TelemetryCallback(include_timer_metrics=True)])
    language.check_two_epochs(captured)
    language.check_counts(captured)


def test_the_gpus_temperature_alone():
    trainer = Trainer([TelemetryCallback(track_gpu_temperature=True)])
    with SimulatedGpu(temperature=71).installed(), capture() as captured:
        trainer.callbacks[0].on_step_begin()
        # The sensors are read by a thread of their own.
        assert Deadline(30).wait_for(
            lambda: current.session.metrics.totals.temperature.statistics()
        )
        trainer.train()
    keys = {f"telemetry_rank000_gpu_temperature_{name}" for name in STATISTICS}
    assert trainer.logged[-1].keys() == keys | {"global_step"}
    assert trainer.logged[-1]["telemetry_rank000_gpu_temperature_max"] == 71
    assert updates(captured) == [0, 1, 2, 3]
