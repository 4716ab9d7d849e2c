"""Checks otel_train on this machine's GPU in under eight minutes, and writes a short report.

It needs torch, numpy and transformers. It uses no network, and installs nothing.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

KIT = Path(__file__).resolve().parent
TOTAL_S = 460
LINES = 30
"""Of a part's output, the report has this many of the last lines. The log has all."""
_ALWAYS = {"otel_train", "protobuf"}
"""OpenTelemetry's generated code needs a recent protobuf, whichever the machine has."""
_MACHINE = (
    "import platform, torch; gpus = torch.cuda.device_count(); print(gpus);"
    "print(f'Python {platform.python_version()}, torch {torch.__version__},',"
    "f'{gpus} x {torch.cuda.get_device_name()}.' if gpus else 'no GPU.')"
)


class Part(NamedTuple):
    name: str
    seconds: int
    """Its share of the time. It also gets what earlier parts have not used."""
    arguments: list[str]
    needs_gpu: bool = False


def parts(device: str, results: Path) -> list[Part]:
    tests = ["pytest", "-m", "gpu", "tests/gpu", "-q", "-rfEs", "--tb=short", "--timeout=60"]
    inspection = ["benchmarks.inspection", "--steps=50", f"--device={device}"]
    return [
        Part("the doctor", 100, ["otel_train", "doctor", "--endpoint=none"]),
        Part("a capture", 60, ["benchmarks.capture", f"--device={device}", f"--keep={results}"]),
        Part("an inspected step against the profiler", 70, inspection),
        Part("the GPU tests", 130, tests),
        Part("the GPU benchmark", 85, ["benchmarks.gpu"], needs_gpu=True),
    ]


def unpack(folder: Path) -> None:
    """Put the checks into `folder`, with the packages that this machine lacks."""
    shutil.copytree(KIT / "checks", folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for wheel in (KIT / "wheels").glob("*.whl"):
        name = wheel.name.partition("-")[0]
        if name in _ALWAYS or not any(metadata.distributions(name=name)):
            with zipfile.ZipFile(wheel) as files:
                files.extractall(folder)


def run(arguments: list[str], folder: Path, seconds: float) -> tuple[int | None, str, str]:
    """Return the exit status, or None if the time ran out, and the two outputs."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    variables |= {"OTEL_TRAIN_ENDPOINT": "none", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            start_new_session=True,
        )
        try:
            status = process.wait(max(seconds - 3, 1))
        except subprocess.TimeoutExpired:
            status = None
            process.send_signal(signal.SIGINT)  # So that pytest says what it has found so far.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        out.seek(0), err.seek(0)
        return status, out.read().decode(errors="replace"), err.read().decode(errors="replace")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=Path("gpu-kit-results"))
    results = parser.parse_args().results.absolute()
    results.mkdir(parents=True, exist_ok=True)
    started_s, failed, details = time.monotonic(), False, []
    with tempfile.TemporaryDirectory() as scratch, open(results / "log.txt", "w") as log:
        unpack(folder := Path(scratch))
        status, out, err = run(["-c", _MACHINE], folder, 60)
        if status != 0:
            (results / "report.txt").write_text(f"torch does not start here.\n{err}")
            raise SystemExit(f"torch does not start here.\n{err}")
        gpus, machine = out.splitlines()[-2:]
        print(machine, flush=True)
        lines, todo = [machine], parts("cuda" if int(gpus) else "cpu", results)
        while todo:
            part, begun_s = todo.pop(0), time.monotonic()
            seconds = TOTAL_S - (begun_s - started_s) - sum(each.seconds for each in todo)
            if part.needs_gpu and not int(gpus):
                outcome = "skipped, as it needs a GPU"
            else:
                status, out, err = run(["-m", *part.arguments], folder, seconds)
                print(f"=== {part.name}\n{out}\n{err}", file=log, flush=True)
                shown = out.splitlines()[-LINES:] + (err.splitlines()[-8:] if status != 0 else [])
                details += ["", f"=== {part.name}", *(line[:200] for line in shown)]
                outcome = {0: "done", None: "OUT OF TIME"}.get(status, f"FAILED ({status})")
                outcome += f" after {time.monotonic() - begun_s:.0f} s"
                outcome += "" if int(gpus) else ", on CPUs: its GPU parts were skipped"
                outcome += ", and it misses a target" if "MISSES" in out else ""
                failed |= status != 0
            lines.append(f"{part.name}: {outcome}")
            print(lines[-1], flush=True)
            (results / "report.txt").write_text("\n".join([*lines, *details, ""]))
    print(f"The figures are in {results / 'report.txt'}. Please send us that folder.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
