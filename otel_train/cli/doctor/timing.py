"""Compares our times with those of `torch.profiler`, and measures what tracing costs."""

import json
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile, record_function

import otel_train as ot
from otel_train.cli.doctor.results import Grade, Result, judged
from otel_train.cli.doctor.workload import USUAL_S, Workload
from otel_train.cli.ranks import Hardware
from otel_train.diagnose import wording
from otel_train.testing import capture

PROFILED_STEPS = 9
TOLERANCE, TOLERANCE_S = 0.05, 0.001
ROUNDS, TIMED_STEPS = 3, 200
MOST_OVERHEAD_S = 0.003


def against_profiler(hardware: Hardware) -> Result:
    job = Workload(hardware)
    job.train(2)
    times = compared(
        lambda: job.train(PROFILED_STEPS, reads_loss=False, label=record_function), gpu=hardware.gpu
    )
    if not times:
        return Result(Grade.REMARK, "not checked: the profiler saw no kernels; is CUPTI allowed?")
    close = all(abs(a - b) <= max(TOLERANCE * b, TOLERANCE_S) for a, b in times.values())
    words = (f"{p} {1e3 * a:.1f} against {1e3 * b:.1f} ms" for p, (a, b) in times.items())
    return judged(close and times.keys() == USUAL_S.keys(), ", ".join(words))


def compared(train: Callable[[], Any], *, gpu: bool) -> dict[str, tuple[float, float]]:
    """Return our median time and the profiler's, for each phase that `train` labels for it."""
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if gpu else [])]
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Its lines would land among ours.
    profiler = profile(activities=activities)
    with capture(clock="auto", detail="phases", trace_every=1) as captured, profiler:
        ot.instrument(train)()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        events = json.loads(path.read_bytes())["traceEvents"]
    return {
        phase: (statistics.median(span["duration_s"] for span in spans), statistics.median(theirs))
        for phase, theirs in labelled_s(events, gpu=gpu).items()
        if phase in USUAL_S and (spans := captured.named(phase))
    }


def labelled_s(events: list[dict[str, Any]], *, gpu: bool) -> dict[str, list[float]]:
    """Return the lengths of a trace's labels. On a GPU, that is from the first to the last kernel
    that any thread launched during the label."""
    by_category = defaultdict(list)
    for event in events:
        by_category[event.get("cat")].append(event)
    launches = by_category["cuda_runtime"] + by_category["cuda_driver"]
    launched = {launch["args"]["correlation"]: launch["ts"] for launch in launches}
    kernels = [(launched.get(k["args"]["correlation"], -1), k) for k in by_category["kernel"]]
    lengths = defaultdict(list)
    for label in by_category["user_annotation"]:
        start, end = label["ts"], label["ts"] + label["dur"]
        if parts := [k for at, k in kernels if start <= at <= end] if gpu else [label]:
            microseconds = max(p["ts"] + p["dur"] for p in parts) - min(p["ts"] for p in parts)
            lengths[label["name"]].append(microseconds / 1e6)
    return lengths


def overhead(hardware: Hardware) -> Result:
    """The CPU of all threads, on steps that do next to nothing else."""
    job = Workload(hardware)
    job.seconds = {}

    def cpu_s() -> float:
        job.train(10)
        ot.flush()
        start_s = time.process_time()
        job.train(TIMED_STEPS, reads_loss=False)
        ot.flush()
        return (time.process_time() - start_s) / TIMED_STEPS

    added = []
    for _ in range(ROUNDS):
        with capture():
            traced_s = ot.instrument(cpu_s)()
        added.append(traced_s - cpu_s())
    added_s = max(0.0, statistics.median(added))
    limit = wording.duration(MOST_OVERHEAD_S)
    detail = f"{wording.duration(added_s)} of CPU a step, in all threads (limit: {limit})"
    return judged(added_s <= MOST_OVERHEAD_S, detail)
