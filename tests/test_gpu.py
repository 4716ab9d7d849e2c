"""The GPU logic on the fake device. tests/test_real_gpu.py has the same on a real one."""

import json
import time
from pathlib import Path

import pytest
import torch

import otel_train as ot
from otel_train.runtime import current
from otel_train.sensors.nvml import peak_tflops
from otel_train.testing import capture
from tests.fake_gpu import UUIDS, FakeGpu
from tests.receiver import eventually


def step(gpu, forward_s=0.0, backward_s=0.0):
    with ot.iteration():
        with ot.forward():
            gpu.work(forward_s)
        with ot.backward():
            gpu.work(backward_s)


def test_spans_have_the_devices_times_while_the_host_runs_ahead():
    with FakeGpu().installed() as gpu, capture() as captured, ot.training_loop():
        for peak in (1, 2, 3):
            gpu.peak_bytes = peak
            step(gpu, 0.1, 0.15)
    forwards, backwards = captured.named("forward"), captured.named("backward")
    # Once the device has a queue, the host's timing no longer matters.
    assert [span["duration_s"] for span in forwards[1:]] == pytest.approx([0.1] * 2, abs=1e-4)
    assert [span["duration_s"] for span in backwards[1:]] == pytest.approx([0.15] * 2, abs=1e-4)
    assert backwards[-1]["attributes"]["train.host_duration"] < 0.15
    assert forwards[2]["start_ns"] >= backwards[1]["end_ns"]
    iterations = captured.named("iteration")
    assert [span["attributes"]["gpu.memory.peak"] for span in iterations] == [1, 2, 3]
    assert captured.named("training_loop")[0]["end_ns"] >= iterations[-1]["end_ns"]
    assert captured.rows[0]["profiler/avg_iteration_time"] == pytest.approx(0.25, abs=1e-3)
    assert captured.rows[0]["gpu/memory_peak_max"] == 3


def test_events_are_used_again():
    with FakeGpu().installed() as gpu, capture(), ot.training_loop():
        for _ in range(100):
            step(gpu)
    assert gpu.events < 10


def test_a_device_that_never_finishes_leaves_the_hosts_times():
    with FakeGpu().installed() as gpu, capture() as captured, ot.training_loop():
        step(gpu, 3600)
    assert captured.named("forward")[0]["duration_s"] < 60
    assert "train.host_duration" not in captured.named("forward")[0]["attributes"]


def test_no_event_is_touched_during_graph_capture():
    with FakeGpu().installed() as gpu, capture() as captured, ot.training_loop(), ot.iteration():
        gpu.capturing = True
        with ot.forward():
            pass
        gpu.capturing = False
    assert captured.tree() == [("training_loop", [("iteration", ["forward"])])]


def test_spans_survive_a_cuda_error(warned):
    with FakeGpu().installed() as gpu, capture() as captured, ot.training_loop():
        step(gpu)
        gpu.broken = True
        step(gpu)
    assert len(captured.named("backward")) == 2
    assert len(warned()) == 1


def test_the_host_clock_sets_no_events():
    with FakeGpu().installed() as gpu, capture(clock="host") as captured:
        step(gpu, 1)
    assert gpu.events == 0
    assert captured.spans[0]["resource"]["gpu.name"] == gpu.name


def test_a_device_tensor_is_read_once_the_device_has_got_there():
    class OnDevice(torch.Tensor):
        is_cpu, is_cuda = False, True

        def get_device(self):
            return 0

        def to(self, device, non_blocking):
            assert non_blocking
            return Arriving()

    class Arriving:
        def tolist(self):
            return 2.5 if time.monotonic() >= done else "read too early"

    with FakeGpu().installed() as gpu, capture() as captured, ot.training_loop(), ot.iteration():
        done = time.monotonic() + 0.3
        gpu.work(0.3)
        ot.log(loss=torch.zeros(()).as_subclass(OnDevice))
    assert captured.named("iteration")[0]["attributes"]["train.loss"] == 2.5


def test_nvtx_ranges_on_request():
    with FakeGpu().installed() as gpu:
        with capture():
            step(gpu)
        assert gpu.ranges == []
        with capture(nvtx=True, steps_per_trace=1), ot.training_loop():
            step(gpu)
            step(gpu)
    names = ["training_loop", *["iteration", "forward", "backward"] * 2]
    assert gpu.ranges == [[name, "closed"] for name in names]


@pytest.mark.parametrize(
    ("visible", "index", "physical"),
    [("2", 0, 2), ("3,1", 0, 3), ("3,1", 1, 1), (f"GPU-{UUIDS[1]}", 0, 1)],
)
def test_attributes_and_sensors_are_those_of_the_device_in_use(
    visible, index, physical, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    gpu = FakeGpu(device=index, throttle_bits=0x20)
    gpu.current = 0
    settings = {"dir": "runs", "run_id": "r", "flops_per_token": 1e9}
    with gpu.installed(), capture(**settings) as captured, ot.training_loop():
        step(gpu)
        eventually(lambda: current.session.metrics.totals.gpu)
        with ot.iteration():
            ot.log(tokens=100)
    span, row = captured.named("iteration")[1], captured.rows[0]
    assert {key: value for key, value in span["resource"].items() if key.startswith("gpu.")} == {
        "gpu.index": index,
        "gpu.uuid": f"GPU-{UUIDS[physical]}",
        "gpu.name": gpu.name,
        "gpu.memory.total": 80 << 30,
    }
    assert span["resource"]["train.device"] == f"cuda:{index}"
    assert span["attributes"]["gpu.throttled"] == "thermal"
    assert row["gpu/temperature_max"] == span["attributes"]["gpu.temperature"] == 60 + physical
    assert (row["gpu/utilization_mean"], row["gpu/power_mean"]) == (90, 350)
    assert row["profiler/tflops"] == pytest.approx(row["profiler/tokens_per_second"] / 1000)
    assert row["profiler/mfu"] == pytest.approx(row["profiler/tflops"] / 989)
    summary = json.loads(Path("runs/r/telemetry_callback_gpu_temperature_summary.json").read_text())
    assert summary["gpu_temperature"]["max"]["mean"] == 60 + physical


@pytest.mark.parametrize(("visible", "device"), [("", "cpu"), ("0", "cuda:0")])
def test_without_a_gpu_or_without_nvml_training_runs(visible, device, monkeypatch, warned):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with FakeGpu().installed(nvml=False) as gpu, capture() as captured:
        step(gpu)
    [span] = captured.named("iteration")
    assert span["resource"]["train.device"] == device
    assert ("gpu.uuid" in span["resource"]) == bool(visible)
    assert "gpu.temperature" not in span["attributes"]
    assert warned() == []


def test_peaks_go_by_whole_words():
    names = ["NVIDIA A100-SXM4-80GB", "NVIDIA H100 PCIe", "NVIDIA L4", "NVIDIA L40", "RTX A1000"]
    assert [peak_tflops(name) for name in names] == [312, 756, 121, None, None]
