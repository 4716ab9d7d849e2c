"""A real job for each kind of verdict, and the check that all three ways to it agree.

A check that is added to `CHECKS` needs a function of its name here.
"""

import contextlib
import gc
import hashlib
import logging
import math
import os
import re
import time
import uuid
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import otel_train as ot
from otel_train.diagnose.diagnosis import CHECKS
from otel_train.store.reader.run import read_run
from otel_train.views import live
from otel_train.views.document import document
from otel_train.views.summary import RunReport
from tests import jobs
from tests.receiver import eventually
from tests.simulator import SimulatedGpu, cuda

KINDS = [*CHECKS, "healthy", "inconclusive", "hang", "failure"]
STEPS = 16
USUAL_S = 0.04
_THERMAL = 0x40
_ON_GPU = ("gpu_idle", "gpu_throttled", "full_precision", "memory_pressure")


class Model(torch.nn.Linear):
    def forward(self, x, during):
        time.sleep(USUAL_S)
        during()
        return super().forward(x)


def train(rank, *, ranks=1, steps=STEPS, load=None, forward=None, after=None):
    """Each of the three functions is called with the step."""
    model = Model(4, 1)
    model = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def collate(indices):
        if load:
            load(indices[0])
        return torch.ones(1, 4)

    for step, x in enumerate(DataLoader(range(steps), collate_fn=collate)):
        model(x, lambda step=step: forward and forward(step)).sum().backward()
        optimizer.step()
        if after:
            after(step)


def on_ranks(count):
    def mark(scenario):
        scenario.ranks = count
        return scenario

    return mark


@on_ranks(2)
def straggler(rank):
    train(rank, ranks=2, load=lambda step: time.sleep(0.1 * rank))


def stall(rank):
    train(rank, forward=lambda step: time.sleep(1.0 * (step == 9)))


def input_bound(rank):
    train(rank, load=lambda step: time.sleep(0.06))


def gc_pause(rank):
    class Litter:
        def __del__(self):
            time.sleep(0.04)

    def collect(step):
        litter = Litter()
        litter.cycle = litter
        del litter
        gc.collect(0)

    train(rank, forward=collect)


def gpu_throttled(rank):
    from otel_train.runtime import current

    train(rank, after=lambda step: eventually(lambda: current.session.metrics.totals.gpu))


def gpu_idle(rank):
    train(rank, load=lambda step: time.sleep(0.06))


@on_ranks(2)
def workload_imbalance(rank):
    train(rank, ranks=2, forward=lambda step: time.sleep(0.08 * (step % 2 == rank)))


@on_ranks(2)
def stage_imbalance(rank):
    ot.set_layout(pipeline_stage=rank)
    train(rank, ranks=2, forward=lambda step: time.sleep(0.06 * rank))


def pausing(phase):
    def after(step):
        if step % 4 == 3:
            with phase():
                time.sleep(0.4)

    return after


@on_ranks(2)
def checkpoint_stall(rank):
    train(rank, ranks=2, after=None if rank else pausing(ot.checkpoint_save))


def validation_heavy(rank):
    train(rank, after=pausing(ot.validation))


def slowdown(rank):
    train(rank, steps=40, forward=lambda step: time.sleep(0.06 * (step >= 16)))


def periodic_stall(rank):
    train(rank, steps=20, after=lambda step: time.sleep(0.3 * (step % 5 == 2)))


def frequent_stalls(rank):
    # With over a fifth of the steps slow they are no stalls, and a busy machine adds some.
    train(rank, steps=72, load=lambda step: time.sleep(0.3 * (step in (3, 6, 13, 17, 26, 31))))


def outside_phases(rank):
    train(rank, after=lambda step: time.sleep(0.06))


@on_ranks(2)
def communication_bound(rank):
    def exchange(step):
        with ot.span("collective"):
            time.sleep(0.08)

    train(rank, ranks=2, after=exchange)


def rollout_bound(rank):
    def collect(step):
        with ot.rollout():
            time.sleep(0.12)

    train(rank, after=collect)


def recompiles(rank):
    def slow_backend(graph, inputs):
        time.sleep(0.1)
        return graph

    compiled = torch.compile(lambda x, name: x * len(name), backend=slow_backend)
    train(rank, steps=8, forward=lambda step: compiled(torch.ones(1), "n" * step))


def many_small_calls(rank):
    class Looping(torch.nn.Linear):
        def forward(self, x):
            for _ in range(1200):
                x = self.cell(x)
            return super().forward(x)

    model = Looping(4, 1)
    model.cell = torch.nn.Tanh()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x in DataLoader(torch.ones(2 * STEPS, 4)):
        model(x.requires_grad_()).sum().backward()
        optimizer.step()


def slow_hook(rank):
    weight = torch.nn.Parameter(torch.ones(1))
    weight.register_hook(lambda gradient: time.sleep(0.04))
    model, optimizer = Model(4, 1), torch.optim.SGD([weight], lr=0.01)
    for x in DataLoader(torch.ones(STEPS, 4)):
        model(x * weight, lambda: None).sum().backward()
        optimizer.step()


def fit(model, batches, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    for x in DataLoader(batches, batch_size=None):
        model(x, lambda: None).mean().backward()
        optimizer.step()


def not_learning(rank):
    fit(Model(4, 1), torch.ones(30, 4), torch.optim.SGD(Model(4, 1).parameters()))


@on_ranks(2)
def duplicate_data(rank):
    batches = torch.arange(20 * 32.0).view(20, 8, 4)
    fit(torch.nn.parallel.DistributedDataParallel(Model(4, 1)), batches)


@on_ranks(2)
def unsynchronized_gradients(rank):
    model = torch.nn.parallel.DistributedDataParallel(Model(4, 1))
    fit(model.module, torch.full((20, 4), float(rank)))


def optimizer_heavy(rank):
    optimizer = torch.optim.SGD((model := Model(4, 1)).parameters())
    optimizer.register_step_pre_hook(lambda *_: time.sleep(0.06))
    fit(model, torch.ones(20, 4), optimizer)


def padding(rank):
    class Attention(torch.nn.Embedding):
        def forward(self, ids, during):
            time.sleep(USUAL_S)
            return super().forward(ids)

    fit(Attention(4, 1), torch.tensor([1, 2, 3] + [0] * 29).repeat(24, 2, 1))


def debug_mode(rank):
    class Deep(torch.nn.Linear):
        def forward(self, x, during):
            return sum(super(Deep, self).forward(x) for _ in range(60))

    with torch.autograd.set_detect_anomaly(True):
        fit(Deep(4, 1), torch.ones(40, 4))


def full_precision(rank):
    class BusyLinear(torch.nn.Linear):
        def forward(self, x, during):
            cuda.gpu.work(USUAL_S)
            return super().forward(x)

    fit(BusyLinear(4, 1), torch.ones(32, 4))
    cuda.synchronize()


def memory_pressure(rank):
    train(rank, steps=28, after=lambda step: cuda.empty_cache())


def cpu_oversubscribed(rank):
    """Five threads share one core. Hashing lets go of the GIL."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    data = bytes(1 << 23)

    def crunch(step):
        futures = [pool.submit(hashlib.sha512, data) for _ in range(4)]
        hashlib.sha512(data * 2)
        wait(futures)

    with ThreadPoolExecutor(4) as pool:
        train(rank, steps=24, forward=crunch)


def memory_growth(rank):
    kept = []
    train(rank, steps=48, forward=lambda step: kept.append(time.sleep(0.06) or b"x" * 10**7))


def nonfinite_loss(rank):
    train(rank, after=lambda step: ot.log(loss=math.nan if step >= 5 else 1.0))


def slow_start(rank):
    train(rank, load=lambda step: time.sleep(5.1 * (step == 0)))


def healthy(rank):
    train(rank)


def inconclusive(rank):
    train(rank, steps=3)


def hang(rank):
    from otel_train.runtime import current

    def get_stuck(step):
        if step == 9:
            eventually(lambda: current.session.health()["train.hung"])
            time.sleep(0.5)

    train(rank, forward=get_stuck)


def failure(rank):
    train(rank, forward=lambda step: 1 / (9 - step))


def _rank(rank, kind, settings):
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    gc.disable()
    live.CPU_SHARES = (1, 1)  # Or the machine's load decides which windows are judged.
    gpu = SimulatedGpu(throttle_bits=_THERMAL * (kind == "gpu_throttled")).installed()
    with gpu if kind in _ON_GPU else contextlib.nullcontext():
        with contextlib.suppress(ZeroDivisionError):
            ot.instrument(wandb=False, log_every=4, steps_per_trace=2, **settings)(globals()[kind])(
                rank
            )
        ot.shutdown(60)


def report_of(path, run_id=None):
    return document(RunReport(read_run(Path(path), run_id)))


def assert_one_verdict(kind, trace_every, endpoint, collectors_files):
    """Run that kind's job. `collectors_files()` gives the path of what `endpoint` has written."""
    assert kind in globals(), f"write a job in {__name__} in which the check {kind!r} fires"
    run_id = uuid.uuid4().hex
    settings = {"endpoint": endpoint, "run_id": run_id, "trace_every": trace_every}
    settings |= {"hang_timeout": 1.5} if kind == "hang" else {}
    log = jobs.run(_rank, getattr(globals()[kind], "ranks", 1), kind, settings).output(0)

    report = report_of("otel_runs")
    assert report_of(collectors_files(), run_id) | {"notes": []} == report
    found = {report["status"], *(finding["kind"] for finding in report["findings"])}
    assert kind in found | ({"stall"} if report["stalls"] else set()), report["verdict"]

    logged = re.findall(r"otel_train: verdict: (.*)", log)
    if kind == "hang":
        # Rank 0's checks know of no hang or failure: the watchdog, or Python, logs those.
        assert re.search(r"WARNING .* rank 0 has made no progress .* in forward at step 9", log)
        assert report["verdict"][0].startswith("Rank 0 got stuck in forward at step 9.")
    elif kind == "failure":
        assert report["verdict"][0] == "Rank 0 failed at step 9."
    else:
        assert logged == report["verdict"]
    if kind in CHECKS and kind != "stall":
        [headline] = [f["summary"] for f in report["findings"] if f["kind"] == kind] or ["Rank 1 "]
        assert f"WARNING otel_train: {headline}" in log
    [percent] = re.findall(r"otel_train: goodput: (.*)%", log)
    assert float(percent) == pytest.approx(100 * report["goodput"]["ratio"], abs=0.01)
