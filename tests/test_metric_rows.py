"""The metric rows and timers of runs on a fixed clock, against stored ones."""

import contextlib
import json
import math
import sys
import time
from pathlib import Path

import pytest

import otel_train as ot
from tests import jobs
from tests.diagnose.scenarios import report_of

STORED = Path(__file__).parent / "samples" / "metric_rows.json"
UNSTEADY = ("host/", "profiler/goodput", "profiler/slowest_rank")
"""These depend on the machine, and on when the process started."""


class Clock:
    """Replaces the records' clock in a rank's process. It moves only in `spend`."""

    def __init__(self):
        self.ns = time.perf_counter_ns()
        for name, module in list(sys.modules.items()):
            if name.startswith("otel_train") and hasattr(module, "now_ns"):
                module.now_ns = lambda: self.ns

    def spend(self, ms, span=contextlib.nullcontext):
        with span():
            self.ns += round(ms * 1e6)


def step(clock, number, rank, micro_batches=1, **logged):
    with ot.iteration():
        for part in range(micro_batches):
            clock.spend(1 + number % 3, ot.dataloading)
            clock.spend(4 + part + rank, ot.forward)
            with ot.backward():
                clock.spend(8)
                clock.spend(3 - rank, lambda: ot.span("gradient_sync"))
            ot.log(**{"loss": 10 / (1 + number + part + rank), **logged})
        clock.spend(2, ot.optimizer_step)
        clock.spend(0.5)
    clock.spend(1.5)


def validate(clock, rank):
    with ot.validation():
        for number in range(3):
            with ot.iteration():
                clock.spend(2 + number, ot.forward)
                loss = math.nan if number == rank == 1 else number + rank
                ot.log(loss=loss, samples=2, dataset="ab"[number % 2], keys=[number], top1=0.5)


def accumulation(clock, rank):
    for number in range(11):
        step(clock, number, rank, 3, tokens=100 + number, samples=4, lr=0.1 * number)


def datasets(clock, rank):
    for number in range(10):
        names = ["web", "code"] if number % 3 else "math"
        step(clock, number, rank, tokens=[10 + number, 20], dataset=names, assistant_tokens=7)


def pauses(clock, rank):
    clock.spend(40, ot.checkpoint_load)
    ot.set_step(6)
    for number in range(12):
        step(clock, number, rank, tokens=64 * (1 + rank), samples=2)
        if number % 5 == 4:
            validate(clock, rank)
            clock.spend(30 + number, ot.checkpoint_save)


def rollouts(clock, rank):
    for number in range(9):
        if number % 2 == 0:
            clock.spend(20, ot.rollout)
        step(clock, number, rank, **({"tokens": 50} if number % 4 else {"loss": math.inf}))


def failure(clock, rank):
    for number in range(6):
        step(clock, number, rank, tokens=10, samples=1)
    with contextlib.suppress(KeyError), ot.iteration():
        clock.spend(5, ot.optimizer_step)
        ot.log(loss=1.0, tokens=10, samples=3)
        raise KeyError


RUNS = {
    "accumulation": (accumulation, 1),
    "datasets": (datasets, 1),
    "pauses": (pauses, 1),
    "rollouts": (rollouts, 1),
    "failure": (failure, 1),
    "pauses on three ranks": (pauses, 3),
    "datasets on three ranks": (datasets, 3),
}


def train(rank, name, log_every=4):
    clock = Clock()
    ot.init(log_every=log_every, run_id="run", flops_per_token=1e9, peak_tflops=100)
    ot.set_layout(replica=rank // 2)
    with ot.training_loop():
        RUNS[name][0](clock, rank)
    ot.shutdown()


def measured(name):
    jobs.run(train, RUNS[name][1], name)
    rows = [
        {key: value for key, value in row.items() if not key.startswith(UNSTEADY)}
        for row in jobs.recorded().rows
    ]
    ranks = json.loads(Path("otel_runs/run/telemetry_callback_all_ranks.json").read_text())
    timers = {
        f"{rank}/{timer}": statistics
        for rank, summary in ranks.items()
        for timer, statistics in summary["timers"].items()
    }
    return {"rows": rows, "timers": timers}


@pytest.mark.parametrize("name", RUNS)
def test_rows_and_timers_are_the_stored_ones(name):
    found, stored = measured(name), json.loads(STORED.read_text())[name]

    assert found["rows"] == [pytest.approx(row, rel=1e-9) for row in stored["rows"]]
    assert found["timers"].keys() == stored["timers"].keys()
    for timer, statistics in stored["timers"].items():
        assert found["timers"][timer].pop("median") == pytest.approx(statistics.pop("median"), 0.01)
        assert found["timers"][timer] == pytest.approx(statistics, rel=1e-9)


@pytest.mark.parametrize("name", RUNS)
def test_a_window_of_the_whole_run_has_the_reports_throughput(name):
    jobs.run(train, RUNS[name][1], name, 100)

    [row] = [row for row in jobs.recorded().rows if "profiler/mfu" in row]
    reported = report_of("otel_runs")["throughput"]

    assert {key: row.get(f"profiler/{key}") for key in reported} == pytest.approx(reported)
