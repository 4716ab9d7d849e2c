"""Real jobs that run out of memory. The limit, the GPU's error and the kernel's kill are played."""

import contextlib
import signal
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import otel_train as ot
from otel_train.runtime import current
from otel_train.sensors import cgroups
from otel_train.store.journal.segments import Unreadable
from otel_train.store.reader.run import read_run
from otel_train.views.summary import RunReport
from otel_train.views.verdict import statements
from tests import jobs
from tests.diagnose.cases import Net, batches
from tests.diagnose.scenarios import report_of
from tests.gpu.devices import traced
from tests.hangs.running import report_when
from tests.hangs.test_shortages import full
from tests.receiver import eventually
from tests.simulator import SimulatedGpu
from tests.starts.running import job


@pytest.mark.parametrize(
    ("training", "remedy"), [(True, "gradient accumulation"), (False, "torch.no_grad()")]
)
def test_a_full_gpu_has_its_cause_phase_and_line(training, remedy):
    def overflows(net, *_):
        if net.training == training and steps[0] > 3:
            raise torch.OutOfMemoryError(full().partition(": ")[2])

    def train():
        net = Net(0)
        net.register_forward_hook(overflows)
        for steps[0], x in enumerate(batches(6)):
            net.update(net(x).mean())
        with ot.validation():
            net.eval()(x)

    steps = [0]
    with pytest.raises(torch.OutOfMemoryError):
        traced(train, "runs")
    [failure] = report_of("runs")["failures"]
    assert failure["cause"] == "gpu_memory"
    assert failure["phase"] == ("forward" if training else "validation_loop")
    assert failure["code"][0]["function"] == "overflows"
    said = statement_of("runs")
    assert said.evidence.startswith("torch.OutOfMemoryError: CUDA out of memory. It asked for 2.00")
    assert remedy in said.advice


def statement_of(folder):
    return statements(RunReport(read_run(Path(folder))))[0]


def test_free_memory_counts_the_cache_and_the_context():
    def train():
        for step in ot.iterations(range(3)):
            gpu.cached_bytes, gpu.retries = 60 << 30, step
            eventually(
                lambda: (seen := current.session.metrics.totals.gpu) and seen.free_bytes < 19 << 30
            )

    with SimulatedGpu().installed() as gpu:
        report = traced(train, "runs")[1]
    table = table_of("runs")
    names = ("reserved", "free", "retries")
    assert [table.last_reading(f"gpu.memory.{name}")[0] for name in names] == [
        61 << 30,
        18 << 30,
        2,
    ]
    assert report["memory"]["gpu_bytes"] == 1 << 30


def table_of(folder):
    return read_run(Path(folder)).launches[0].table


@ot.instrument(wandb=False)
def fills_up_between_two_steps(rank):
    free = [10**10]
    cgroups.Limits.free_bytes = lambda self: free[0]
    net = Net(0.02)
    options = {"num_workers": 2, "multiprocessing_context": "fork"}
    for step, x in enumerate(DataLoader(torch.ones(10**4, 4), **options)):
        net.update(net(x).mean())
        if step == 30:
            free[0] = 10**8
            signal.pause()


def test_a_host_that_fills_up_after_the_last_step_is_seen():
    def is_short():
        with contextlib.suppress(Unreadable):
            return table_of("otel_runs").last_reading("train.host.memory_free")[0] == 10**8

    with jobs.Job(fills_up_between_two_steps):
        eventually(is_short)
    [failure] = report_when(lambda report: report["failures"])["failures"]
    assert failure["cause"] == "host_memory" and "its 2 workers" in failure["message"]
    assert "prefetch_factor" in statement_of("otel_runs").advice


def test_a_start_up_that_is_killed_as_it_loads_says_so():
    text = """
        import time
        from otel_train.runtime import current
        from otel_train.sensors import cgroups

        cgroups.Limits.free_bytes = lambda self: 10**8
        while not (current.starting._written and current.starting._written.last_memory):
            time.sleep(0.05)
        os.kill(os.getpid(), 9)
    """
    with job(text) as started:
        assert started.wait() == [-signal.SIGKILL]
    [failure] = report_of("otel_runs")["failures"]
    assert (failure["cause"], failure["phase"]) == ("host_memory", "startup")
