"""A fused or capturable optimizer keeps its step count on the GPU."""

from types import SimpleNamespace

import pytest
import torch

import otel_train as ot
from otel_train.hooks.frameworks import Hooks
from otel_train.hooks.patching import Patches
from otel_train.integrations import keras
from otel_train.store.reader.resumes import UNPLACED
from tests.gpu.devices import attached, traced


class Fused(torch.optim.Optimizer):
    """As in torch's own, loading a state moves the count to the device."""

    def __init__(self, gpu, model, steps=None):
        super().__init__(model.parameters(), {})
        self.gpu = gpu
        for weight in model.parameters() if steps else ():
            self.state[weight]["step"] = gpu.scalar(float(steps))

    def __setstate__(self, state):
        super().__setstate__(state)
        for each in self.state.values():
            each["step"] = self.gpu.scalar(each["step"].as_subclass(torch.Tensor).tolist())

    def step(self):
        for each in self.state.values():
            each["step"] += 1


@pytest.fixture
def gpu():
    with attached("simulated") as gpu:
        yield gpu


@pytest.fixture
def model():
    return torch.nn.Linear(1, 1)


def train(model, optimizer, after_step=lambda: None):
    for _ in range(3):
        model(torch.ones(1)).sum().backward()
        optimizer.step()
        after_step()


def numbering(captured):
    spans = captured.named("iteration")
    steps = [span["attributes"]["train.step"] for span in spans]
    return steps, spans[-1]["resource"]["train.first_step_source"]


@pytest.mark.parametrize("saved_on", ["host", "device"])
def test_a_loaded_count_is_read_without_a_sync(gpu, model, saved_on, warned):
    optimizer, syncs = Fused(gpu, model), gpu.cuda.gpu.device.syncs
    count = torch.tensor(40.0) if saved_on == "host" else gpu.scalar(40.0)
    state = optimizer.state_dict() | {"state": {0: {"step": count}}}

    def resume():
        # A count that comes from the host needs nothing from the GPU.
        gpu.work(1.0 if saved_on == "host" else 0)
        optimizer.load_state_dict(state)
        train(model, optimizer)

    captured = traced(resume, "runs")[0]
    assert numbering(captured) == ([40, 41, 42], "optimizer")
    assert [span["attributes"]["train.step"] for span in captured.named("forward")] == [40, 41, 42]
    assert (gpu.cuda.gpu.device.syncs, warned()) == (syncs, [])


def test_a_count_from_before_tracing_is_used_if_it_comes_within_the_first_step(gpu, model):
    optimizer, syncs = Fused(gpu, model, 40), gpu.cuda.gpu.device.syncs

    def resume():
        gpu.work(0.3)
        train(model, optimizer, gpu.cuda.synchronize)

    assert numbering(traced(resume, "runs", run_id="r")[0]) == ([40, 41, 42], "optimizer")
    assert gpu.cuda.gpu.device.syncs == syncs + 3


def test_the_report_is_unsure_of_a_count_that_comes_too_late(gpu, model, warned):
    traced(lambda: train(model, Fused(gpu, model)), "runs", run_id="r")
    optimizer, syncs = Fused(gpu, model, 3), gpu.cuda.gpu.device.syncs

    def resume():
        with ot.training_loop():
            gpu.work(2.0)
            train(model, optimizer)

    captured, report = traced(resume, "runs", run_id="r")
    assert captured.named("iteration")[-1]["attributes"]["train.step"] == 2
    assert UNPLACED in str(report)
    assert gpu.cuda.gpu.device.syncs == syncs
    assert any("ot.set_step" in warning for warning in warned())


def test_a_given_step_wins_over_a_count_that_is_on_its_way(gpu, model, warned):
    optimizer = Fused(gpu, model, 40)

    def resume():
        optimizer.load_state_dict(optimizer.state_dict())
        ot.set_step(7)
        train(model, optimizer)

    assert numbering(traced(resume, "runs")[0]) == ([7, 8, 9], "given")
    assert warned() == []


def test_a_first_step_inside_a_capture_does_not_ruin_it(gpu, model):
    optimizer, graph = Fused(gpu, model, 40), gpu.cuda.CUDAGraph()

    def resume():
        with gpu.cuda.graph(graph):
            model(torch.ones(1)).sum().backward()
            optimizer.step()
        graph.replay()

    assert numbering(traced(resume, "runs", run_id="r")[0]) == ([0], "none")


def test_the_count_of_a_keras_optimizer_is_read_without_a_sync(gpu, model):
    class Optimizer:
        _iterations = SimpleNamespace(value=gpu.scalar(40))
        apply = load_own_variables = lambda self: None

    keras._install_optimizers(Hooks(Patches()), SimpleNamespace(BaseOptimizer=Optimizer))
    optimizer, syncs = Optimizer(), gpu.cuda.gpu.device.syncs

    def resume():
        for _ in range(2):
            model(torch.ones(1)).sum().backward()
            optimizer.apply()

    assert numbering(traced(resume, "runs", run_id="r")[0]) == ([40, 41], "optimizer")
    assert gpu.cuda.gpu.device.syncs == syncs
