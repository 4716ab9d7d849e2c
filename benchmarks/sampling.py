"""Whether the samples name a planted function, and what they and the host's readings cost."""

import ctypes
import itertools
import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

import otel_train as ot
from benchmarks.measuring import in_new_process, verdict
from otel_train.base import schema
from otel_train.diagnose.table import rows
from otel_train.sensors import sampler
from otel_train.store.journal import reader
from otel_train.store.otlp import steps
from otel_train.store.reader.run import read_run
from otel_train.views.document import document
from otel_train.views.summary import RunReport

RUN_S = 60
GROWN_S = sampler.LONGEST_PERIOD_S * sampler.SAMPLES_PER_AGE
"""By this age the rates have stopped falling."""
MEASURED_S = 100
STEP_S = 0.1
WORKERS = 4
RIVALS = 5


def sleeps(seconds: float) -> None:
    time.sleep(seconds)


def computes(seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end: pass  # fmt: skip # noqa: E701


def holds_the_gil(seconds: float) -> None:
    ctypes.PyDLL(None).usleep(round(seconds * 1e6))


class Model(torch.nn.Module):
    """Its forward has five lines, each of which takes about half as long as the planted one."""

    def __init__(self, planted) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(512, 512) for _ in range(RIVALS))
        self.planted, self.seconds = planted, 0.0

    def forward(self, x):
        x = self.layers[0](x)
        x = self.layers[1](x)
        self.planted(self.seconds)
        x = self.layers[2](x)
        x = self.layers[3](x)
        return self.layers[4](x)


def planted_function(planted, batch_size: int) -> tuple[str, float, float, float]:
    """Return the forward pass's first place; and the planted function's seconds in the report,
    its true seconds, and those of a step."""
    torch.set_num_threads(1)
    model = Model(planted)
    optimizer = torch.optim.Adam(model.parameters())

    def train(seconds: float) -> float:
        start, count = time.monotonic(), 0
        while time.monotonic() - start < seconds:
            model(torch.ones(batch_size, 512)).square().mean().backward()
            optimizer.step()
            count += 1
        return seconds / count

    model.seconds = train(3) / 9
    with tempfile.TemporaryDirectory() as folder:
        ot.instrument(endpoint="none", dir=folder)(train)(RUN_S)
        ot.shutdown()
        report = document(RunReport(read_run(Path(folder))))
    places, step_s = report["code"]["forward"], sum(p["mean"] for p in report["phases"].values())
    found_s = sum(p["seconds_per_step"] for p in places if p["function"] == planted.__name__)
    return places[0]["function"], found_s, model.seconds, step_s


def cpu_s(*names: str) -> float:
    threads = (t for t in threading.enumerate() if t.name.removeprefix("otel_train-") in names)
    return sum(time.clock_gettime(time.pthread_getcpuclockid(t.ident)) for t in threads)


class Busy(Dataset):
    """Each item tells of the CPU that its worker's sampler has used."""

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int):
        time.sleep(STEP_S * WORKERS / 2)
        return torch.tensor([index % WORKERS, cpu_s("sampler")])


def long_run(sample_stacks: bool) -> dict[str, float]:
    """Return the shares of a core and the bytes a second, once the run is old."""
    torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 20, enable_nested_tensor=False)
    optimizer, marks = torch.optim.SGD(model.parameters(), lr=1e-3), []

    def train(folder: Path) -> None:
        start, workers = time.monotonic(), {}
        loader = DataLoader(Busy(), num_workers=WORKERS, multiprocessing_context="fork")
        for step, batch in enumerate(loader):
            workers[int(batch[0, 0])] = float(batch[0, 1])
            model(torch.ones(1, 4, 16)).mean().backward()
            optimizer.step()
            time.sleep(max(0.0, start + (step + 1) * STEP_S - time.monotonic()))
            if time.monotonic() - start >= GROWN_S + MEASURED_S * len(marks):
                used = {"sensors": cpu_s("sensors")}
                used["rest"] = cpu_s("worker", "disk", "exchange")
                used["journal"] = sum(file.stat().st_size for file in folder.rglob("*.journal"))
                marks.append(used | {"workers": sum(workers.values()), "at": time.time_ns()})
                if len(marks) == 2:
                    return

    with tempfile.TemporaryDirectory() as name:
        ot.instrument(endpoint="none", dir=name, sample_stacks=sample_stacks)(train)(Path(name))
        ot.shutdown()
        sent = sent_bytes(Path(name), marks[0]["at"], marks[1]["at"])
    return {key: (marks[1][key] - marks[0][key]) / MEASURED_S for key in marks[0]} | {
        "sent": sent / MEASURED_S
    }


def sent_bytes(folder: Path, start_ns: int, end_ns: int) -> int:
    """The notes and the host's columns, as they are in OTLP without compression."""
    total = 0
    [journal] = reader.journals(folder)
    for frame in reader.journal_frames(journal, []):
        [scope] = frame.request().resource_spans[0].scope_spans
        packed = steps.decode(scope.spans[0]) if scope.scope.name == schema.STEPS_SCOPE else None
        if packed is not None and start_ns <= packed.end_ns < end_ns:
            count = len(packed.data) // rows.row_bytes(packed.columns)
            names = schema.HOST_READINGS.keys() & packed.columns.split(",")
            total += len(packed.notes) + sum(len(name) + 1 + 4 * count for name in names)
    return total


def main() -> None:
    print(f"A function that takes a tenth of a step, in a run of {RUN_S} s")
    for planted, batch_size in itertools.product((sleeps, computes, holds_the_gil), (128, 2048)):
        name, found_s, true_s, step_s = in_new_process(planted_function, planted, batch_size)
        met = verdict(name == planted.__name__, "it is the first place")
        shares = f"{found_s / step_s:.1%} of a step for {true_s / step_s:.1%}"
        print(f"  it {planted.__name__} for {true_s * 1e3:.1f} ms: {shares} {met}")

    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        on, off = pool.map(long_run, (True, False))
    parts = {name: on[name] for name in ("sensors", "workers")}
    parts["their processing"] = max(0.0, on["rest"] - off["rest"])
    share = sum(parts.values())
    print(f"A rank with {WORKERS} workers and {1 / STEP_S:.0f} steps a second, after {GROWN_S} s")
    print("  " + ", ".join(f"{name} {each:.3%}" for name, each in parts.items()))
    print(f"  in all: {share:.2%} of a core {verdict(share < 0.003, '0.3%')}")
    print(f"  over OTLP: {on['sent']:.0f} bytes a second {verdict(on['sent'] < 1000, '1 kB')}")
    print(f"  samples in the journal: {on['journal'] - off['journal']:.0f} bytes a second")


if __name__ == "__main__":
    main()
