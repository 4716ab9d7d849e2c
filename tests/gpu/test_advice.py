"""The advice fits what the GPU really does, and a device that we cannot time gets none."""

import sys
import time
from functools import partial
from types import SimpleNamespace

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


def result(seconds):
    """Like a tensor's, its methods are native. They block for as long as the GPU still works."""
    wait = partial(time.sleep, seconds)
    return SimpleNamespace(item=wait, cpu=wait)


def log_on_the_host(value):
    time.sleep(0.06)


@pytest.mark.parametrize("marked", [True, False])
def test_a_sync_is_named_if_the_gpu_idles_after_it(marked):
    def step(gpu):
        loss = result(0.06)
        with ot.forward():
            gpu.work(0.06 if marked else 0.001)
        gpu.work(0.001 if marked else 0.06)
        log_on_the_host(loss.item())

    found = findings(step, 30)["gpu_idle"]
    work, sync = found["code"][:2]
    assert (work["function"], sync["function"]) == ("log_on_the_host", "step")
    assert sync["calls"] == "Tensor.item" and "in Tensor.item" in found["evidence"]
    assert found["advice"].startswith("Read results less often")


def test_a_sync_that_does_not_wait_is_not_named():
    def step(gpu):
        with ot.forward():
            gpu.work(0.001)
        log_on_the_host(result(0).item())

    found = findings(step, 12, nvml=False)["gpu_idle"]
    assert found["code"][0]["function"] == "log_on_the_host"
    assert "Tensor.item" not in [each["calls"] for each in found["code"]]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 knows only the line")
def test_the_hosts_work_on_a_line_with_a_sync_is_named():
    def step(gpu):
        with ot.forward():
            gpu.work(0.001)
        time.sleep(result(0).cpu() or 0.06)

    first = findings(step, 12, nvml=False)["gpu_idle"]["code"][0]
    assert (first["line"], first["calls"]) == (step.__code__.co_firstlineno + 3, None)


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
