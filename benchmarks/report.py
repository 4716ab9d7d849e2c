"""The report's time and memory on large runs, beside the cost of merely reading the spans.

Also the page's size at 1,024 ranks. Every measurement is a new process.
Run as `python -m benchmarks.report`; it fails if a target is missed.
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

from benchmarks.measuring import verdict
from benchmarks.runs import SPANS_PER_STEP, write_run
from otel_train.cli.report import report
from otel_train.store.reader import stored
from tests.diagnose.synthetic import Job
from tests.report.spans import ranks_of, write_journals

RATIO_TARGET = 0.5
MEMORY_TARGET_MB = 300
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
    return job


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spans", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure_here(options.measure[0], Path(options.measure[1]))
        return 0

    met, peaks_mb = [], {}
    print("      spans  ranks  parse (s)  report (s)  ratio  peak (MB)")

    def compare(path: Path, ranks: int, steps: int, note: str = "") -> float:
        parsed, reported = measure(["parse", "report"], path, options.repeats)
        ratio, peaks_mb[ranks, steps] = reported["seconds"] / parsed["seconds"], reported["peak_mb"]
        print(
            f"{steps * ranks * SPANS_PER_STEP:>11,}{ranks:>7,}{parsed['seconds']:>11.2f}"
            f"{reported['seconds']:>12.2f}{ratio:>7.2f}{reported['peak_mb']:>11.0f}  {note}",
            flush=True,
        )
        return ratio

    steps = options.spans // (8 * SPANS_PER_STEP)
    for ranks, count in ((8, steps // 10), (8, steps), (1024, steps // 128)):
        with tempfile.TemporaryDirectory() as folder:
            write_run(path := Path(folder), slow_job(ranks, count))
            ratio = compare(path, ranks, count)
            if count != steps // 10:
                met.append(ratio <= RATIO_TARGET and peaks_mb[ranks, count] < MEMORY_TARGET_MB)
            if ranks == 1024:
                [page] = measure(["html"], path, 1)
                page_mb = (path / "report.html").stat().st_size / 1e6
    with tempfile.TemporaryDirectory() as folder:
        path = write_journals(Path(folder), ranks_of(slow_job(8, steps // 10)))
        compare(path, 8, steps // 10, "spans alone, as in format 1")
    print(verdict(all(met), f"{RATIO_TARGET} of the parse, and under {MEMORY_TARGET_MB} MB"))

    with tempfile.TemporaryDirectory() as folder:
        # The report reads only the table, and the spans would take half an hour to write.
        write_run(path := Path(folder), slow_job(8, steps), repeats=10, with_spans=False)
        [longer] = measure(["report"], path, 1)
    growth = longer["peak_mb"] / peaks_mb[8, steps]
    met += [growth < 2, page_mb < PAGE_TARGET_MB]
    print(
        f"Ten times the steps, as a table alone: {longer['peak_mb']:.0f} MB, {growth:.2f} times "
        f"the memory {verdict(met[-2], 'under 2')}"
    )
    print(
        f"With --html at 1,024 ranks: {page['seconds']:.1f} s, {page['peak_mb']:.0f} MB, a page of "
        f"{page_mb:.1f} MB {verdict(met[-1], f'under {PAGE_TARGET_MB} MB')}"
    )
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
