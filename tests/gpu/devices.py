"""Gives a scenario a simulated GPU or a real one, behind one interface."""

import contextlib
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import otel_train as ot
from otel_train.cli.doctor import workload
from otel_train.cli.ranks import Hardware, gpus
from otel_train.sensors import cuda
from otel_train.store.reader.run import read_run
from otel_train.testing import capture
from otel_train.views.document import document
from otel_train.views.summary import RunReport
from tests import jobs, simulator

KINDS = ["simulated", pytest.param("real", marks=pytest.mark.gpu)]
needs_nccl = pytest.mark.usefixtures("nccl")


class Gpu:
    def __init__(self, hardware):
        self.hardware, self.device, self.cuda = hardware, hardware.device, cuda.driver()
        self._held = torch.ones(1, device=self.device)
        self.work(0.001)
        self.cuda.synchronize()

    def work(self, seconds):
        workload.work(self.hardware, seconds)

    def scalar(self, value):
        """A tensor on the device, which has its value once the work queued so far is done."""
        tensor = torch.full((), value, device=self.device)
        return tensor if tensor.is_cuda else tensor.as_subclass(self.cuda.DeviceTensor)

    def tensor(self, values):
        tensor = torch.tensor(values, device=self.device)
        return tensor if tensor.is_cuda else tensor.as_subclass(self.cuda.DeviceTensor)


@contextlib.contextmanager
def attached(kind, rank=0):
    if kind == "real":
        yield Gpu(Hardware.claim(rank, rank + 1))
    else:
        with simulator.SimulatedGpu(index=rank).installed():
            yield Gpu(Hardware("cpu", simulator.BACKEND, gpu=True))


def on_ranks(kind, count, scenario, *args):
    """Return the results of `scenario(gpu, *args)` in that many processes, each with a GPU."""
    _require(kind, count)
    return jobs.run(_rank, count, kind, count, scenario, args, group=False).results


def started(kind, count, scenario, *args):
    """The same as a `Job`, for a scenario that never ends."""
    _require(kind, count)
    return jobs.Job(_rank, count, kind, count, scenario, args, group=False)


def _require(kind, count):
    if kind == "real" and gpus() < count:
        pytest.skip(f"needs {count} CUDA devices")


def _rank(rank, kind, count, scenario, args):
    with attached(kind, rank) as gpu:
        if count > 1:
            dist.init_process_group(gpu.hardware.backend, timeout=timedelta(seconds=60))
        result = scenario(gpu, *args)
        ot.shutdown()
        gpu.cuda.synchronize()
        if count > 1:
            dist.barrier()
        return result


def traced(train, folder, **settings):
    """Return the spans and the report of one call in this process."""
    with capture(dir=folder, **settings) as captured:
        ot.instrument(train)()
    return captured, document(RunReport(read_run(Path(folder))))


def status_of(kind, scenario):
    """Return the exit status of a scenario that leaves its device unusable."""
    with jobs.Job(_rank, 1, kind, 1, scenario, (), group=False) as job:
        return job.wait()[0]
