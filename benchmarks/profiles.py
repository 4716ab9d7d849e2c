"""The report's time and memory on a large trace of torch.profiler.

The trace is a real one of a CPU with stacks, whose events are the smallest and so the most for
their size. It is repeated, with a kernel for each of its `aten::mm`.
Run as `python -m benchmarks.profiles`; it fails if a target is missed.
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import verdict
from benchmarks.report import peak_mb
from otel_train.cli.report import report

TARGET_S, TARGET_MB = 30, 1000


def real_events(path: Path) -> list[dict]:
    import torch

    layers = [torch.nn.TransformerEncoderLayer(32, 4, 64) for _ in range(4)]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters())
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu, with_stack=True) as profiler:
        model(torch.ones(8, 2, 32)).sum().backward()
        optimizer.step()
    profiler.export_chrome_trace(str(path))
    return [each for each in json.loads(path.read_text())["traceEvents"] if each["ph"] != "M"]


def write(path: Path, size_bytes: int) -> tuple[int, int]:
    """Return the numbers of events and of kernels."""
    step, events, kernels = real_events(path), 0, 0
    length = max(e["ts"] + e.get("dur", 0) for e in step) - min(e["ts"] for e in step)
    with path.open("w") as file:
        file.write('{"schemaVersion": 1, "traceEvents": [\n{"ph": "M"}')
        while file.tell() < size_bytes:
            step = [each | {"ts": round(each["ts"] + length, 3)} for each in step]
            added = []
            for each in (each for each in step if each["name"] == "aten::mm"):
                kernels += 1
                launch = each | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "dur": 0.1}
                launch["args"] = {"correlation": kernels}
                added += [launch, launch | {"cat": "kernel", "name": "gemm", "pid": 0, "dur": 5}]
            file.writelines(f",\n  {json.dumps(each)}" for each in step + added)
            events += len(step) + len(added)
        file.write("]}")
    return events, kernels


def measure_here(path: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        report(path, as_json=True)
    kernels = json.loads(output.getvalue())["profiles"][0]["kernels"][0]["calls"]
    print(json.dumps([kernels, time.process_time(), peak_mb()]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure_here(options.measure)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        events, kernels = write(path := Path(folder, "trace.json"), options.megabytes * 10**6)
        command = [sys.executable, "-m", "benchmarks.profiles", "--measure", str(path)]
        started = time.monotonic()
        counted, cpu_s, peak = json.loads(subprocess.check_output(command))
        wall_s = time.monotonic() - started
    if counted != kernels:
        raise SystemExit(f"The report counted {counted:,} of {kernels:,} kernels.")
    met = wall_s < TARGET_S and peak < TARGET_MB
    print(
        f"A trace of {options.megabytes} MB with {events:,} events: {wall_s:.1f} s ({cpu_s:.1f} s "
        f"of CPU), {peak:.0f} MB {verdict(met, f'under {TARGET_S} s and {TARGET_MB} MB')}"
    )
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
