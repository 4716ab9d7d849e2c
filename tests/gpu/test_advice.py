"""The advice fits what the GPU really does, and a device that we cannot time gets none."""

import time

import pytest
import torch
from torch.utils.data import DataLoader

import otel_train as ot
from tests import jobs
from tests.diagnose.scenarios import report_of
from tests.gpu.devices import traced
from tests.simulator import SimulatedGpu, cuda


def findings(step, steps, nvml=True):
    with SimulatedGpu().installed(nvml=nvml) as gpu:

        def train():
            for _ in ot.iterations(range(steps)):
                step(gpu)
            cuda.synchronize()

        return {each["kind"]: each for each in traced(train, "runs")[1]["findings"]}


def forward(gpu):
    with ot.forward():
        gpu.work(0.03)


@pytest.mark.parametrize(("reads", "nvml"), [(False, False), (True, True)])
def test_the_gpus_work_outside_a_module_is_not_sent_to_a_thread(reads, nvml):
    def step(gpu):
        forward(gpu)
        gpu.work(0.1)
        if reads:
            cuda.synchronize()

    found = findings(step, 30 if reads else 8, nvml)
    assert "gpu_idle" not in found and "GPU's own work" in found["outside_phases"]["evidence"]
    assert "thread" not in found["outside_phases"]["advice"]


def test_the_hosts_work_outside_a_module_still_is():
    def step(gpu):
        forward(gpu)
        time.sleep(0.15)

    assert "background thread" in findings(step, 24)["outside_phases"]["advice"]


def copy_in_forward(gpu):
    weights = gpu.pageable(0.12)
    with ot.forward():
        weights.to()
        gpu.work(0.01)


def copy_of_the_batch(gpu):
    for each in [gpu.pageable(0.06)] * 2:
        each.cuda()
    forward(gpu)


@pytest.mark.parametrize(("step", "nvml"), [(copy_in_forward, True), (copy_of_the_batch, False)])
def test_a_job_that_is_bound_by_copies_is_told_so(step, nvml):
    found = findings(step, 28 if nvml else 10, nvml)
    assert found["gpu_idle"]["summary"].startswith("The GPU waits for copies")
    for kind in found.keys() & {"gpu_idle", "outside_phases"}:
        assert found[kind]["advice"].startswith("Copy less")


def on_another_device(rank, logs):
    """torch's `lazy` device is real, queues its work as XPU and MPS do, and needs no hardware."""
    from torch._lazy import mark_step, ts_backend

    ts_backend.init()
    model = torch.nn.Linear(2, 2).to("lazy")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @ot.instrument
    def train():
        for x in DataLoader(torch.ones(12, 2)):
            loss = model(x.to("lazy")).sum()
            if logs:
                ot.log(loss=loss, lr=0.1)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            mark_step()
            # Stands for the wait for the device, which would pass for work outside the model.
            time.sleep(0.04)

    train()
    ot.shutdown(60)


@pytest.mark.parametrize("logs", [False, True])
def test_a_device_that_is_not_timed_is_named_and_nothing_is_blamed(logs):
    output = jobs.run(on_another_device, 1, logs).output()
    assert output.count("lazy:0 is not timed") == 1 and "must be a number" not in output
    report = report_of("otel_runs")
    assert (report["status"], report["findings"], report["stalls"]) == ("inconclusive", [], [])
    assert report["verdict"][0].startswith("The device was not timed")
    assert report["iterations"] == 12 and "outside_phases" not in report["checked"]
