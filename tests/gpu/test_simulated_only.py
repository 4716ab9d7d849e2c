"""What a real GPU cannot be made to show: faults, exact times, its sensors and our calls."""

import gc
import json
import time
from itertools import pairwise
from pathlib import Path

import pynvml
import pytest
import torch
from torch.utils.data import DataLoader

import otel_train as ot
from otel_train.record.events.waits import MAX_WAITS
from otel_train.runtime import current
from otel_train.sensors import nvml
from otel_train.sensors.nvml import peak_tflops
from otel_train.sensors.streams import Streams
from otel_train.testing import capture
from tests.gpu.devices import traced
from tests.models import loader, setup, update
from tests.receiver import eventually
from tests.simulator import UUIDS, SimulatedGpu, cuda


def step(gpu, forward_s=0.0, backward_s=0.0):
    with ot.iteration():
        with ot.forward():
            gpu.work(forward_s)
        with ot.backward():
            gpu.work(backward_s)


def test_spans_have_the_devices_times_while_the_host_runs_ahead():
    with SimulatedGpu().installed() as gpu, capture() as captured, ot.training_loop():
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


def test_quick_steps_repeat_the_last_peak(monkeypatch):
    monkeypatch.setattr("otel_train.record.clock._READ_MEMORY_EVERY_NS", 10**18)
    with SimulatedGpu().installed() as gpu, capture() as captured, ot.training_loop():
        for peak in range(1, 23):
            gpu.peak_bytes = peak
            step(gpu)
        monkeypatch.setattr("otel_train.record.clock._READ_MEMORY_EVERY_NS", 0)
        step(gpu)
    peaks = [span["attributes"]["gpu.memory.peak"] for span in captured.named("iteration")]
    assert peaks == [*range(1, 21), 20, 20, 22]


def test_an_event_that_is_done_does_not_vouch_for_those_of_another_stream(warned):
    with SimulatedGpu().installed() as gpu, capture() as captured, ot.training_loop():
        with ot.iteration(), cuda.stream(cuda.Stream()), ot.forward():
            gpu.work(0.2)
        step(gpu)
    assert captured.named("forward")[0]["duration_s"] >= 0.19
    assert warned() == []


def test_our_own_events_pass_no_hook(monkeypatch):
    noted = []
    monkeypatch.setattr(Streams, "note_record", lambda _, event, stream: noted.append(event))

    @ot.instrument
    def train():
        with ot.iteration():
            ot.log(loss=torch.ones(()).as_subclass(cuda.DeviceTensor))
            return cuda.current_stream().record_event()

    with SimulatedGpu().installed(), capture():
        assert [train()] == noted
        noted.clear()


def test_events_are_used_again():
    with SimulatedGpu().installed() as gpu, capture(), ot.training_loop():
        for _ in range(100):
            step(gpu)
    assert gpu.calls["cudaEventCreate"] < 10


@pytest.mark.parametrize("batches", [iter, ot.iterations])
def test_spans_that_touch_share_an_event(batches, monkeypatch):
    monkeypatch.setattr("otel_train.record.loops._MOMENT_NS", 10**12)
    (model, optimizer), recorded = setup(), []

    def train():
        for batch in batches(loader(8)):
            update(model, optimizer, batch)
            recorded.append(gpu.calls["cudaEventRecord"])

    with SimulatedGpu().installed() as gpu, capture(inspect_steps=False):
        gc.disable()
        try:
            ot.instrument(train)()
        finally:
            gc.enable()
    # Four phases have two each. The iteration starts, and the last one ends, with the fetch.
    assert {after - before for before, after in pairwise(recorded[2:])} == {8}


def test_no_event_is_touched_during_graph_capture():
    with SimulatedGpu().installed() as gpu, capture() as captured, ot.training_loop():
        graph = cuda.CUDAGraph()
        with ot.iteration(), cuda.graph(graph):
            before = gpu.calls.copy()
            with ot.forward():
                ot.log(loss=torch.ones(()).as_subclass(cuda.DeviceTensor))
            assert gpu.calls == before
    assert captured.tree() == [("training_loop", [("iteration", ["forward"])])]


def test_tracing_never_makes_the_host_wait():
    with SimulatedGpu().installed() as gpu, capture(), ot.training_loop():
        for _ in range(3):
            step(gpu, 0.01)
            ot.log(loss=torch.ones(()).as_subclass(cuda.DeviceTensor))
    assert gpu.device.syncs == 0


def test_a_clock_that_runs_fast_does_not_hide_an_idle_gpu():
    """A real one gains some microseconds a second, so it takes this long in an hour."""
    with SimulatedGpu(clock_rate=1.2).installed(nvml=False) as gpu:

        def train():
            for _ in DataLoader(range(25), collate_fn=lambda _: time.sleep(0.05)):
                with ot.iteration(), ot.forward():
                    gpu.work(0.02)

        report = traced(train, "runs")[1]
    [idle] = [finding for finding in report["findings"] if finding["kind"] == "gpu_idle"]
    assert idle["seconds_per_step"] >= 0.02


def test_without_readings_an_idle_gpu_is_neither_claimed_nor_ruled_out():
    def sleeping_in(phase):
        for _ in ot.iterations(range(8)):
            with phase():
                time.sleep(0.05)

    with SimulatedGpu().installed(nvml=False):
        forward = traced(lambda: sleeping_in(ot.forward), "a")[1]
        other = traced(lambda: sleeping_in(lambda: ot.span("logging")), "b")[1]
    assert forward["status"] == "inconclusive" and "utilisation" in forward["doubts"][0]
    assert other["findings"][0]["evidence"].startswith("It waits for up to ")


def test_the_waits_that_are_timed_in_a_phase_have_a_limit():
    with SimulatedGpu().installed() as gpu, capture() as captured, ot.iteration(), ot.forward():
        machine, before = current.attach(), gpu.calls["cudaEventRecord"]
        for _ in range(3 * MAX_WAITS):
            if (wait := machine.waits.begin("wait_event")) is not None:
                machine.end(wait)
        assert gpu.calls["cudaEventRecord"] - before == 2 * MAX_WAITS
    assert captured.named("iteration", hidden_waits="backward,forward")


@pytest.mark.parametrize(
    ("bits", "reasons", "fault"),
    [(0x04, "power", False), (0x84, "power,power_brake", True), (0x20, "thermal", True)],
)
def test_the_software_power_cap_is_healthy_and_a_power_brake_is_not(bits, reasons, fault):
    with SimulatedGpu(throttle_bits=bits).installed() as gpu:

        def train():
            for _ in range(8):
                step(gpu, 0.1)
                eventually(lambda: current.session.metrics.totals.gpu)

        captured, report = traced(train, "runs")
    assert captured.named("iteration")[-1]["attributes"]["gpu.throttled"] == reasons
    assert [finding["kind"] for finding in report["findings"]] == ["gpu_throttled"] * fault
    assert (report["status"] == "healthy") != fault


def test_a_driver_that_has_only_the_older_functions_is_read(monkeypatch):
    def missing(*arguments):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

    with SimulatedGpu().installed(), monkeypatch.context() as patch:
        for name in ("TemperatureV", "CurrentClocksEventReasons"):
            patch.setattr(pynvml, f"nvmlDeviceGet{name}", missing)
        patch.setattr(pynvml, "nvmlDeviceGetTemperature", lambda handle, sensor: 70)
        patch.setattr(pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons", lambda handle: 0x80)
        reading = nvml.read(0)
    assert (reading.temperature_c, reading.throttled) == (70, ("power_brake",))


def test_spans_survive_a_cuda_error(warned):
    with SimulatedGpu().installed() as gpu, capture() as captured, ot.training_loop():
        step(gpu)
        gpu.device.error = "an illegal memory access was encountered"
        with ot.iteration(), ot.backward():
            pass
    assert len(captured.named("backward")) == 2
    assert len(warned()) == 1


def test_the_host_clock_sets_no_events():
    with SimulatedGpu().installed() as gpu, capture(clock="host") as captured:
        step(gpu, 1)
    assert not gpu.calls
    assert captured.spans[0]["resource"]["gpu.name"] == gpu.name


def test_nvtx_ranges_on_request():
    with SimulatedGpu().installed() as gpu:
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
    gpu = SimulatedGpu(index=index, throttle_bits=0x20)
    gpu.current = 0
    settings = {"dir": "runs", "run_id": "r", "flops_per_token": 1e9}
    monkeypatch.setattr(gpu.device, "busy_share", lambda window_ns: 0.9)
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
    with SimulatedGpu().installed(nvml=False) as gpu, capture() as captured:
        step(gpu)
    [span] = captured.named("iteration")
    assert span["resource"]["train.device"] == device
    assert ("gpu.uuid" in span["resource"]) == bool(visible)
    assert "gpu.temperature" not in span["attributes"]
    assert warned() == []


def test_peaks_go_by_whole_words():
    names = ["NVIDIA A100-SXM4-80GB", "NVIDIA H100 PCIe", "NVIDIA L4", "NVIDIA L40", "RTX A1000"]
    assert [peak_tflops(name) for name in names] == [312, 756, 121, None, None]
