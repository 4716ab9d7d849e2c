"""What the simulator cannot show: real kernels, values and sensors. See `make test-gpu`."""

import subprocess

import pytest
import torch
import torch.distributed as dist
from torch import nn

import otel_train as ot
from otel_train.runtime import current
from otel_train.testing import capture
from tests import jobs
from tests.receiver import eventually

pytestmark = pytest.mark.gpu


def train(steps=5, wrap=lambda model: model):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(*[nn.Linear(4096, 4096) for _ in range(4)]).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch, losses = torch.randn(8192, 4096, device="cuda"), []
    for _ in range(steps):
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        if current.session is not None:
            ot.log(loss=loss)
    return losses


def test_times_are_the_devices():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    held = torch.ones(1, device="cuda")
    with capture() as captured, ot.training_loop():
        for _ in range(2):
            with ot.iteration(), ot.forward():
                start.record()
                torch.cuda._sleep(200_000_000)
                end.record()
        torch.cuda.synchronize()
    span = captured.named("forward")[1]
    assert span["duration_s"] == pytest.approx(start.elapsed_time(end) / 1000, rel=0.02)
    assert span["attributes"]["train.host_duration"] < span["duration_s"] / 2
    peak = captured.named("iteration")[1]["attributes"]["gpu.memory.peak"]
    assert peak == torch.cuda.max_memory_allocated() >= held.nbytes


def test_tracing_changes_no_loss_and_never_synchronizes():
    plain = [loss.item() for loss in train()]

    def strict(model):
        torch.cuda.set_sync_debug_mode("error")
        return model

    try:
        with capture(nvtx=True) as captured:
            traced = ot.instrument(train)(wrap=strict)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [loss.item() for loss in traced] == plain
    assert [span["attributes"]["train.loss"] for span in captured.named("iteration")] == plain


def test_the_sensors_are_those_of_the_device():
    with capture() as captured:
        ot.instrument(train)()
        reading = eventually(lambda: current.session.metrics.totals.gpu)
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True)
    assert captured.spans[-1]["resource"]["gpu.uuid"] in listed.stdout
    assert 5 < reading.temperature_c < 110
    assert reading.memory_bytes >= torch.cuda.memory_allocated()


def test_a_phase_inside_graph_capture():
    value, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with capture() as captured, ot.training_loop(), ot.iteration():
        with torch.cuda.graph(graph), ot.forward():
            value += 1
            ot.log(loss=value)
        graph.replay()
    assert value.item() == 1
    assert len(captured.named("forward")) == 1


def on_the_cpu(rank):
    with ot.training_loop(), ot.iteration():
        ot.log(loss=torch.ones(()))
    return torch.cuda.is_initialized()


def test_no_context_is_made_for_a_job_on_the_cpu():
    assert jobs.run(on_the_cpu).results == [False]


@ot.instrument
def over_nccl(rank):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    train(wrap=nn.parallel.DistributedDataParallel)
    torch.cuda.synchronize()
    dist.destroy_process_group()


def test_gradient_sync_over_nccl():
    ranks = min(2, torch.cuda.device_count())
    jobs.run(over_nccl, ranks, group=False)
    waits = jobs.recorded().named("gradient_sync")
    assert len(waits) == 5 * ranks
    assert all("train.host_duration" in span["attributes"] for span in waits)
