"""Measures what one step of one rank costs each part of the stack, for docs/cluster.md."""

import tempfile
import time
from pathlib import Path

import psutil
import torch
from torch.utils.data import DataLoader

import otel_train as ot
from otel_train.store.reader import stored
from tests.simulator import SimulatedGpu
from tests.stack import scenarios
from tests.stack.runs import Run
from tests.stack.spans import search, stored_spans
from tests.stack.stacks import NativeStack, eventually

RANKS = 2
SLOW_STEPS, FAST_STEPS = 60, 20_000


@ot.instrument
def train(steps, pause_s):
    model, optimizer = scenarios.ddp()
    for batch in DataLoader(torch.rand(steps, 4)):
        time.sleep(pause_s)
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ot.log(loss=loss, tokens=4096, samples=1)


def one_step_a_second(folder):
    # On a GPU, spans and resources have more attributes.
    with SimulatedGpu().installed():
        train(SLOW_STEPS, 1.0)


def flat_out(folder):
    with SimulatedGpu().installed():
        train(FAST_STEPS, 0)


def size(folder, pattern="*"):
    return sum(path.stat().st_size for path in folder.rglob(pattern) if path.is_file())


def measure(scenario, steps, folder):
    stack = NativeStack(folder)
    try:
        stack.up()
        run = Run(scenario, folder, endpoint=stack.url("OTLP_HTTP_PORT"), ranks=RANKS)
        run.job.wait(timeout_s=3600)
        run.finish()

        def arrived():
            assert search(stack, run.name, 1, {"train.step": steps - 1})

        eventually(arrived, patience_s=3600)
        cpu_s = {
            name: sum(psutil.Process(server.process.pid).cpu_times()[:2])
            for name, server in stack.servers.items()
        }
    finally:
        stack.down()
    totals = {
        "spans": len(stored_spans(run.runs, with_table=False)),
        "journal, bytes": size(run.runs, "*.journal"),
        "OTLP, bytes": sum(request.ByteSize() for request in stored.read(run.runs, [])),
        "Collector's files, bytes": size(folder / "collector/traces"),
        "Jaeger's disk, bytes": size(folder / "jaeger/keys") + size(folder / "jaeger/values"),
        "Collector's CPU, ms": 1000 * cpu_s["collector"],
        "Jaeger's CPU, ms": 1000 * cpu_s["jaeger"],
    }
    print(f"{scenario.__name__}, for one step of one rank:")
    for name, total in totals.items():
        print(f"  {name:26}{total / (steps * RANKS):10.2f}", flush=True)


if __name__ == "__main__":
    for scenario, steps in ((one_step_a_second, SLOW_STEPS), (flat_out, FAST_STEPS)):
        with tempfile.TemporaryDirectory() as folder:
            measure(scenario, steps, Path(folder))
