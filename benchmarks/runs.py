"""Measures how long `otel-train runs` takes to list 300 runs, for the first time and again.

`write_run` makes a simulated job's journals with the accounting, encoder and writer of a real one.
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

from benchmarks.measuring import spread, verdict
from otel_train.base import schema, settings
from otel_train.base.background import Deadline
from otel_train.base.identity import Identity
from otel_train.diagnose.failures.progress import FINISHED, RUNNING
from otel_train.diagnose.table.accounting import Accounting
from otel_train.diagnose.table.notes import Notes
from otel_train.diagnose.table.rows import RowBlock
from otel_train.export.metrics.journal_rows import JournalRows
from otel_train.export.otlp.destinations import Destinations
from otel_train.export.otlp.encoder import Encoder
from otel_train.export.resource import Resource
from otel_train.record.records import Iteration, Loop, Record, TraceWindow
from otel_train.store.otlp import steps
from tests.diagnose.synthetic import Job

RUNS, RANKS, STEPS, ROUNDS, TARGET_S = 300, 2, 100, 5, 1.0
SPANS_PER_STEP = 6
_PHASES = ("dataloading", "forward", "backward", "gradient_sync", "optimizer_step", "other")


def write_run(
    folder: Path, job: Job, *, repeats: int = 1, with_spans: bool = True, run_id: str = "run"
) -> None:
    """Each rank does the job's steps `repeats` times over, and writes a frame each second."""
    seconds = job.seconds()
    loaded = settings.load({"dir": folder, "endpoint": "none", "max_journal_mb": 10_000})
    for rank in range(job.shape[0]):
        identity = Identity(
            run_id=run_id,
            launch_id="launch",
            rank=rank,
            local_rank=rank % 8,
            world_size=job.shape[0],
            host=job.host(rank),
        )
        columns = [(seconds[phase][rank] * 1e9).astype(int).tolist() for phase in _PHASES]
        rows = itertools.chain.from_iterable([list(zip(*columns, strict=True))] * repeats)
        _write_rank(loaded, identity, rows, with_spans)


def _write_rank(loaded, identity, rows, with_spans):
    resource, destinations = Resource(loaded, first_in_process=False), Destinations(loaded)
    resource.identify(identity)
    destinations.open(identity)
    now = written = resource.attributes[schema.PROCESS_START]
    encoder = Encoder(identity, loaded, 0, deque())
    accounting = Accounting(now)
    table, unwritten = JournalRows(accounting, now), []
    ids, loop = itertools.count(1 + (identity.rank << 40)), Loop(0, counted=True)

    def record(kind, name, parent, start_ns, end_ns):
        made = kind()
        made.name, made.id, made.parent = name, next(ids), parent
        made.start_ns, made.end_ns = start_ns, end_ns
        return made

    def write(state):
        if unwritten:
            table.add(RowBlock(unwritten), Notes(), [])
            unwritten.clear()
        destinations.put(encoder, resource.current(), 0, (table, steps.Heartbeat(state, now)))

    for step, (loading, forward, backward, sync, update, other) in enumerate(rows):
        if step % 20 == 0:
            window = record(TraceWindow, schema.TRAINING_LOOP, None, now, now)
            window.loop, window.ordinal = loop, step // 20
        if step % 1000 == 999:
            destinations.flush(Deadline(60))
        t = list(itertools.accumulate((now, loading, forward, backward, sync, update, other)))
        iteration = record(Iteration, schema.ITERATION, window, now, now := t[6])
        iteration.step, iteration.attributes = step, {schema.LOSS: 1 / t[6], schema.TOKENS: 4096}
        both = record(Record, schema.BACKWARD, iteration, t[2], t[4])
        for phase in (
            record(Record, schema.DATALOADING, iteration, t[0], t[1]),
            record(Record, schema.FORWARD, iteration, t[1], t[2]),
            record(Record, schema.GRADIENT_SYNC, both, t[3], t[4]),
            both,
            record(Record, schema.OPTIMIZER_STEP, iteration, t[4], t[5]),
        ):
            accounting.add(phase)
            if with_spans:
                encoder.add(phase)
        unwritten.append(accounting.close(iteration)[1])
        if with_spans:
            encoder.add(iteration)
        if now - written >= (10**9 if with_spans else 10**11):
            written = now
            write(RUNNING)
    window.last, window.end_ns = True, now
    encoder.add(window)
    write(FINISHED)
    destinations.close(Deadline(60))


def _listing_s(folder: Path, cache: Path, runs: int) -> float:
    """Time the whole command, with the start of Python. An installed package has its bytecode."""
    env = os.environ | {"XDG_CACHE_HOME": str(cache), "PYTHONDONTWRITEBYTECODE": ""}
    env["PYTHONPYCACHEPREFIX"] = str(cache.with_name("bytecode"))
    command = [sys.executable, "-m", "otel_train", "runs", str(folder)]
    started_s = time.perf_counter()
    shown = subprocess.check_output(command, env=env)
    seconds = time.perf_counter() - started_s
    assert shown.count(b" finished ") == runs
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder, caches = Path(temporary, "runs"), Path(temporary, "caches")
        for number in range(RUNS):
            write_run(folder, Job.healthy(RANKS, STEPS, seed=number), run_id=f"run{number}")
        _listing_s(folder / "run0", caches / "warm-up", 1)
        first_s = [_listing_s(folder, caches / str(each), RUNS) for each in range(ROUNDS)]
        again_s = []
        for added in range(1, 1 + ROUNDS):
            write_run(folder, Job.healthy(RANKS, STEPS), run_id=f"new{added}")
            again_s.append(_listing_s(folder, caches / "0", RUNS + added))
    cores = len(os.sched_getaffinity(0))
    print(f"otel-train runs, for {RUNS} runs of {RANKS} ranks and {STEPS} steps, on {cores} cores")
    for label, times_s in (("the first listing", first_s), ("after one more run", again_s)):
        met = verdict(statistics.median(times_s) < TARGET_S, f"under {TARGET_S:g} s")
        print(f"  {label}: {spread(times_s, ' s', 2)} {met}")


if __name__ == "__main__":
    main()
