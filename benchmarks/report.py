"""The report's time and memory on large runs, beside the cost of merely reading the spans.

Also the page's size and the live diagnosis's CPU time at 1,024 ranks. Every measurement of a report
is a new process. Run as `python -m benchmarks.report`; it fails if a target is missed.
"""

import argparse
import contextlib
import io
import json
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from otel_train.cli.report import report
from otel_train.diagnose.live import LiveDiagnosis
from otel_train.otlp import stored
from tests.diagnose.synthetic import Job
from tests.report.spans import ranks_of, write_journals

SPANS_PER_STEP = 6
RATIO_TARGET = 5.0
MEMORY_TARGET_MB = 1000
GROWTH_TARGET = 13.0
"""For ten times the spans."""
PAGE_TARGET_MB = 10


def parse(path: Path) -> None:
    """The yardstick: parse the input and read each span's name and times."""
    for request in stored.read(path, []):
        for resource_spans in request.resource_spans:
            for scope_spans in resource_spans.scope_spans:
                for span in scope_spans.spans:
                    _ = span.name, span.start_time_unix_nano, span.end_time_unix_nano


def measure_here(task: str, path: Path) -> None:
    output = io.StringIO()
    started = time.process_time()
    if task == "parse":
        parse(path)
    else:
        with contextlib.redirect_stdout(output):
            report(path, html=path / "report.html" if task == "html" else None)
    seconds = time.process_time() - started
    if task != "parse" and not output.getvalue().startswith("Rank 1 "):
        raise SystemExit(f"The report missed the planted straggler:\n{output.getvalue()}")
    print(json.dumps({"seconds": seconds, "peak_mb": peak_mb()}))


def peak_mb() -> float:
    # On Linux, getrusage would include what the parent had when it forked.
    with contextlib.suppress(OSError):
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def measure(tasks: list[str], path: Path, repeats: int) -> list[dict[str, float]]:
    """Return each task's means, taking turns so that all see the same machine.

    The quickest run would favour the shorter task, which more often falls in a quiet moment.
    """
    runs = {task: [] for task in tasks}
    for task in tasks * repeats:
        command = [sys.executable, "-m", "benchmarks.report", "--measure", task, str(path)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        runs[task].append(json.loads(done.stdout))
    return [
        {key: statistics.mean(run[key] for run in runs[task]) for key in ("seconds", "peak_mb")}
        for task in tasks
    ]


def slow_job(ranks: int, steps: int) -> Job:
    job = Job.healthy(ranks, steps, spikes=0.001)
    job.work["dataloading"][1] += 0.05
    job.tokens[:] = 4096
    return job


def live_ms(job: Job) -> float:
    diagnosis, costs = LiveDiagnosis(job.shape[0]), []
    for windows in job.windows(50):
        started = time.process_time()
        diagnosis.update(windows)
        costs.append(time.process_time() - started)
    return statistics.median(costs[len(costs) // 2 :]) * 1e3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spans", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure_here(options.measure[0], Path(options.measure[1]))
        return 0

    missed, seconds = False, []
    print("    spans  ranks  parse (s)  report (s)  ratio  peak (MB)")
    for spans, ranks in ((options.spans // 10, 8), (options.spans, 8), (options.spans, 1024)):
        steps = -(-spans // (ranks * SPANS_PER_STEP))
        with tempfile.TemporaryDirectory() as folder:
            path = write_journals(Path(folder), ranks_of(slow_job(ranks, steps)))
            parsed, reported = measure(["parse", "report"], path, options.repeats)
            ratio = reported["seconds"] / parsed["seconds"]
            seconds.append(reported["seconds"])
            print(
                f"{steps * ranks * SPANS_PER_STEP:>9,}{ranks:>7,}{parsed['seconds']:>11.2f}"
                f"{reported['seconds']:>12.2f}{ratio:>7.1f}{reported['peak_mb']:>11.0f}"
            )
            if spans == options.spans:
                missed |= ratio > RATIO_TARGET or reported["peak_mb"] > MEMORY_TARGET_MB
            if ranks == 1024:
                [page] = measure(["html"], path, 1)
                page_mb = (path / "report.html").stat().st_size / 1e6

    growth = seconds[1] / seconds[0]
    print(f"targets: a ratio of {RATIO_TARGET:.0f} or less, under {MEMORY_TARGET_MB:,} MB")
    print(f"ten times the spans take {growth:.1f} times as long")
    print(
        f"with --html at 1,024 ranks: {page['seconds']:.2f} s, {page['peak_mb']:.0f} MB, "
        f"a page of {page_mb:.1f} MB (target: under {PAGE_TARGET_MB})"
    )
    print(
        f"live diagnosis at 1,024 ranks: {live_ms(Job.healthy(1024, 1000)):.1f} ms a window when "
        f"healthy, {live_ms(slow_job(1024, 1000)):.1f} ms with a straggler"
    )
    return int(missed or growth > GROWTH_TARGET or page_mb >= PAGE_TARGET_MB)


if __name__ == "__main__":
    sys.exit(main())
