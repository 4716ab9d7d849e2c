"""The share of a core that `otel-train watch` takes at 1,024 ranks, early and late in a run.

The real command runs in a terminal, while a simulated job appends a frame a second to each journal.
Run as `python -m benchmarks.watch`; it fails if the target is missed.
"""

import argparse
import contextlib
import fcntl
import functools
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from pathlib import Path

import numpy as np
import psutil
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.measuring import verdict
from benchmarks.report import slow_job
from otel_train.base import schema, settings
from otel_train.base.identity import Identity
from otel_train.cli.watch import REFRESH_S
from otel_train.diagnose.failures.progress import RUNNING
from otel_train.diagnose.table import rows
from otel_train.diagnose.table.notes import Notes, StepNotes
from otel_train.diagnose.table.timings import NONFINITE
from otel_train.export.resource import Resource
from otel_train.sensors.places import Place
from otel_train.store.journal.frames import VERSION, Frame, Packer
from otel_train.store.otlp import attributes, steps
from tests.diagnose.synthetic import USUAL_S, Job

SHARE_TARGET = 0.2
BATCH_S, READING_S = 20, 5
_READINGS = {schema.HOST_MEMORY: 3e9, schema.HOST_MEMORY_FREE: 2e11, schema.HOST_CPU: 1.0}


class Journals:
    """Makes a simulated job's frames a piece at a time, as its ranks would while they run.

    The job's steps repeat for ever. `benchmarks.runs` is truer, but too slow for a long run.
    """

    def __init__(self, folder: Path, job: Job, *, launch="launch", start_s=None, host=None):
        self.ranks, self._period = job.shape
        self.folders = [folder / "run" / f"{launch}-rank{rank:05d}" for rank in range(self.ranks)]
        self._tables = {name: table for name, table in job.seconds().items() if table.any()}
        self._tables[schema.TOKENS] = np.full(job.shape, 4096.0)
        self._tables[NONFINITE] = np.zeros(job.shape)
        self._ends_ns = np.cumsum([0, *job.step_s() * 1e9]).astype(int).tolist()
        self._start_ns = int((start_s or time.time()) * 1e9)
        self._first_step, self._packer = job.first_step, Packer()
        self._written, self._batched, self._spans = ([0] * self.ranks for _ in range(3))
        resource = Resource(settings.load({"run_name": "simulated"}), first_in_process=False)
        resource.attributes[schema.PROCESS_START] = self._start_ns
        self._resources = []
        for rank in range(self.ranks):
            place = {"rank": rank, "local_rank": rank % 8, "host": host or job.host(rank)}
            resource.identify(
                Identity(run_id="run", launch_id=launch, world_size=self.ranks, **place)
            )
            self._resources.append(resource.current())

    def end_ns(self, count: int) -> int:
        """Return when that many steps have ended."""
        periods, rest = divmod(count, self._period)
        return self._start_ns + periods * self._ends_ns[-1] + self._ends_ns[rest]

    def frame(self, rank, count, *, batch=False, readings=False, state=RUNNING, spans=b"") -> bytes:
        """Return the frame that takes `rank` to `count` steps. `spans` is a serialized request."""
        first = (self._batched if batch else self._written)[rank]
        request = steps.encode(
            self._rows(rank, first, count, batch, readings), self._resources[rank]
        )
        if batch or not self._spans[rank]:
            sign = {schema.STEPS_STATE: state, schema.STEPS_WRITTEN: self.end_ns(count)}
            sign[schema.STEPS_PROCESS] = "elsewhere 1"
            attributes.fill(request.resource_spans[0].scope_spans[0].spans[0].attributes, sign)
        head = request.SerializeToString()
        frame = Frame(head + spans, self._spans[rank], 1, 0, len(head), not batch)
        self._written[rank], self._spans[rank] = count, frame.end
        self._batched[rank] = count if batch else self._batched[rank]
        return self._packer.pack(frame)

    def append(self, rank: int, data: bytes, segment: int = 0) -> None:
        self.folders[rank].mkdir(parents=True, exist_ok=True)
        with (self.folders[rank] / f"{segment:015d}.v{VERSION}.journal").open("ab") as file:
            file.write(data)

    def write(self, count: int, ranks=None, **options) -> None:
        for rank in range(self.ranks) if ranks is None else ranks:
            self.append(rank, self.frame(rank, count, **options))

    def _rows(self, rank, first, count, batch, readings) -> rows.PackedRows:
        at = np.arange(first, count)
        values = {name: table[rank, at % self._period] for name, table in self._tables.items()}
        for name, value in _READINGS.items() if batch or readings else ():
            values[name] = np.where(at % 30 == 7, value, np.nan)
        names = rows.known_columns(*values)
        data = np.zeros(len(at) + 1, [("key", "<f8", (2,)), ("values", "<f4", (len(names),))])
        data["key"][:, 1] = [*self._first_step + at, rows.NO_STEP]
        data["values"][:-1] = np.stack([values[name] for name in names], axis=1)
        data["values"][-1] = [np.nan if name in _READINGS else 0 for name in names]
        notes = _notes(self._first_step + first, len(at)) if batch and len(at) else ""
        times = self.end_ns(first), self.end_ns(count)
        return rows.PackedRows(",".join(names), first, *times, data.tobytes(), notes)


@functools.lru_cache(4)
def _notes(first_step: int, count: int) -> str:
    notes = Notes()
    samples = [
        (phase, Place("project/train.py", 10 + line, phase, None), seconds)
        for line, (phase, seconds) in enumerate(USUAL_S.items())
    ]
    for step in range(first_step, first_step + count):
        notes.add(step, StepNotes(samples, loss=100 / (step + 10)), timed=True)
    return notes.dumps()


def _spans(count: int) -> bytes:
    """They are in each frame, so the command must decompress them, though it needs none."""
    request, rng = ExportTraceServiceRequest(), np.random.default_rng(0)
    scope = request.resource_spans.add().scope_spans.add()
    for step in range(count):
        for name in (*USUAL_S, schema.ITERATION):
            span = scope.spans.add(name=name, trace_id=bytes(16), span_id=rng.bytes(8))
            span.start_time_unix_nano, span.end_time_unix_nano = rng.integers(1 << 32, size=2)
            attributes.fill(span.attributes, {schema.STEP: step, schema.RANK: 0})
    return request.SerializeToString()


class Terminal:
    """`otel-train watch` in a pseudo-terminal. `output` is all that it has printed."""

    def __init__(self, *arguments: str, lines: int = 24, columns: int = 80):
        self.output = b""
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
        unwanted = ("COLUMNS", "LINES", "NO_COLOR")
        env = {name: value for name, value in os.environ.items() if name not in unwanted}
        env |= {"TERM": "xterm", "PYTHONPATH": str(Path(__file__).parents[1])}
        command = [sys.executable, "-m", "otel_train", "watch", *arguments]
        # A shell's background jobs inherit an ignored Ctrl-C, which a terminal's do not.
        interruptible = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        self.process = subprocess.Popen(
            command, stdin=theirs, stdout=theirs, stderr=theirs, env=env, preexec_fn=interruptible
        )
        os.close(theirs)
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.wait()
        os.close(self._ours)

    def wait(self) -> int:
        status = self.process.wait(60)
        self._reader.join()
        return status

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            while data := os.read(self._ours, 1 << 16):
                self.output += data


def measure(folder: Path, ranks: int, earlier_steps: int, seconds: int) -> bool:
    job = slow_job(ranks, 1000)
    step_s = float(job.step_s().mean())
    journals = Journals(folder, job, start_s=time.time() - earlier_steps * step_s)
    batch = round(BATCH_S / step_s)
    for count in [*range(batch, earlier_steps, batch), earlier_steps]:
        journals.write(count, batch=True)
    spans, frames = _spans(round(1 / step_s)), []
    for second in range(1, seconds + 1):
        count = earlier_steps + round(second / step_s)
        kinds = {"batch": second % BATCH_S == 0, "readings": second % READING_S == 0}
        frames.append([journals.frame(rank, count, spans=spans, **kinds) for rank in range(ranks)])

    with Terminal(str(folder)) as terminal:
        process = psutil.Process(terminal.process.pid)
        while b"step " not in terminal.output:
            if terminal.process.poll() is not None:
                raise SystemExit(terminal.output.decode())
            time.sleep(0.05)
        first_s, started_s = sum(process.cpu_times()[:2]), time.monotonic()
        before = len(terminal.output)
        for second, each in enumerate(frames, 1):
            for rank, data in enumerate(each):
                journals.append(rank, data)
            time.sleep(max(0, started_s + second - time.monotonic()))
        took_s = time.monotonic() - started_s
        share = (sum(process.cpu_times()[:2]) - first_s) / took_s
        shown, memory_mb = terminal.output[before:].decode(), process.memory_info().rss / 1e6
    # The straggler's headline ends with the last step that was judged.
    shown = " ".join(re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", shown).split())
    if not (verdicts := len(set(re.findall(r"Rank 1 on node0 is slow .*? to (\d+)\. ", shown)))):
        raise SystemExit(f"The view missed the planted straggler: {shown[-2000:]}")
    refreshes = len(re.findall(r"step [\d,]+, ", shown))
    print(
        f"{earlier_steps:>13,}{first_s:>16.1f}{share:>10.1%}{took_s / refreshes:>13.1f}"
        f"{verdicts:>10}{memory_mb:>13.0f}",
        flush=True,
    )
    return share < SHARE_TARGET and refreshes >= took_s // REFRESH_S - 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--steps", type=int, nargs="+", default=[100, 10_000])
    parser.add_argument("--seconds", type=int, default=60)
    options = parser.parse_args()
    met = []
    print("earlier steps  first view (s)  of a core  refresh (s)  verdicts  memory (MB)")
    for count in options.steps:
        with tempfile.TemporaryDirectory() as folder:
            met.append(measure(Path(folder), options.ranks, count, options.seconds))
    print(
        verdict(
            all(met), f"a refresh every {REFRESH_S:.0f} s on under {SHARE_TARGET:.0%} of a core"
        )
    )
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
