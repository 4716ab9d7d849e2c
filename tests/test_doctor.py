import re
import subprocess
import sys
from pathlib import Path

import pytest

from otel_train.base import settings
from otel_train.cli.doctor import command, planted, results, surroundings, timing
from otel_train.cli.doctor.results import Grade, Result
from otel_train.cli.ranks import Hardware
from tests import jobs
from tests.gpu import devices
from tests.receiver import free_port

PLANTED = [f"{layout}, {fault}" for layout in ("DDP", "FSDP2") for fault in planted.FAULTS]


def grades(output):
    return dict(re.findall(r"^\| (.+?) +\| (ok|remark|FAILED) +\|", output, re.MULTILINE))


@pytest.mark.slow
def test_under_torchrun_it_prints_one_table_and_fails_for_a_bad_folder():
    Path("taken").write_text("a file")
    arguments = ["doctor", "--dir", "taken/runs", "--endpoint", f"127.0.0.1:{free_port()}"]
    launch = [sys.executable, *jobs.torchrun(2), "-m", "otel_train", *arguments]
    done = subprocess.run(launch, capture_output=True, text=True, timeout=170)
    found = grades(done.stdout)
    # Speed is not judged in a test.
    assert found.pop("overhead") and found.pop("times against torch.profiler")
    assert found.pop("GPU sensors") != "FAILED" and found.pop("idle GPU", "ok") == "ok"
    assert found == dict.fromkeys(PLANTED, "ok") | {
        "hooks": "ok",
        "folder": "FAILED",
        "collector": "remark",
    }
    assert done.stdout.count("| check ") == 1 and "2 ranks on 1 host" in done.stdout
    assert "taken/runs: Not a directory" in done.stdout
    assert done.returncode == 1
    assert sorted(path.name for path in Path().iterdir()) == ["taken"]


@pytest.mark.parametrize(("grade", "status"), [(Grade.OK, 0), (Grade.REMARK, 0), (Grade.FAILED, 1)])
def test_only_a_failed_check_gives_status_1(grade, status, monkeypatch, capsys):
    monkeypatch.setattr(command, "_alone", lambda _: ("here", {"a": Result(grade, "x | y\nz")}))
    assert command.doctor(None, None) == status
    assert capsys.readouterr().out.splitlines()[-3].endswith("| x \\| y z |")


@pytest.mark.parametrize("kind", devices.KINDS)
def test_the_checks_of_one_gpu(kind):
    with devices.attached(kind) as gpu:
        idle, sensors = planted.idle_gpu(gpu.hardware), surroundings.sensors(gpu.hardware)
    assert idle.grade is Grade.OK and idle.detail.endswith("mostly in dataloading.")
    assert re.match(r"temperature \d+ C, power \d+ W, utilisation \d+%", sensors.detail)


def test_rocm_needs_no_nvml(monkeypatch):
    monkeypatch.setattr("torch.version.hip", "6.4")
    with devices.simulator.SimulatedGpu().installed(nvml=False):
        assert surroundings.sensors(Hardware(gpu=True)).grade is Grade.REMARK


def test_a_gpu_without_nvml_fails():
    with devices.simulator.SimulatedGpu().installed(nvml=False):
        assert surroundings.sensors(Hardware(gpu=True)).grade is Grade.FAILED


def test_a_collector_that_takes_spans_passes_and_one_that_refuses_fails(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=hunter2")
    loaded = settings.load({"endpoint": receiver.url.replace("//", "//me:hunter2@")})
    assert surroundings.collector(loaded) == (Grade.OK, f"{receiver.url}/v1/traces takes spans")
    receiver.answer = lambda body: (401, {}, b"")
    assert surroundings.collector(loaded) == (Grade.FAILED, f"{receiver.url}/v1/traces (HTTP 401)")


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_an_absent_collector_is_a_remark(scheme):
    loaded = settings.load({"endpoint": f"{scheme}://127.0.0.1:{free_port()}"})
    assert surroundings.collector(loaded).grade is Grade.REMARK


def test_each_check_shows_its_worst_rank_and_an_error_is_a_result():
    fine, broken = Result(Grade.OK, "fine"), results.attempt(lambda: 1 / 0)
    merged = results.worst([{"a": fine, "b": fine}, *[{"a": fine, "b": broken}] * 2])
    assert merged == {
        "a": fine,
        "b": (Grade.FAILED, "ranks 1-2: ZeroDivisionError: division by zero"),
    }


def test_a_label_lasts_from_the_first_to_the_last_kernel_that_it_launched():
    def event(category, ts, dur, correlation=None, name=""):
        return {
            "cat": category,
            "name": name,
            "ts": ts,
            "dur": dur,
            "args": {"correlation": correlation},
        }

    events = [
        {"ph": "M", "name": "process_name"},
        event("user_annotation", 0, 10, name="forward"),
        event("user_annotation", 11, 10, name="backward"),
        event("cuda_runtime", 1, 1, 1),
        event("cuda_driver", 5, 1, 2),
        event("cuda_runtime", 12, 1, 3),
        event("kernel", 1000, 100, 1),
        event("kernel", 1200, 300, 2),
        event("kernel", 1500, 700, 3),
    ]
    assert timing.labelled_s(events, gpu=True) == {"forward": [0.0005], "backward": [0.0007]}
    assert timing.labelled_s(events, gpu=False) == {"forward": [1e-5], "backward": [1e-5]}
