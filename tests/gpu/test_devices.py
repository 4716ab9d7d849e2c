"""We use only the device that the job uses, from any thread, and never during a capture."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import otel_train as ot
from otel_train.sensors import collectives
from otel_train.testing import capture
from tests.gpu.devices import needs_nccl, on_ranks, traced
from tests.simulator import SimulatedGpu, cuda


def train(gpu):
    gpu.work(0.5)
    for _ in ot.iterations(range(4)):
        with ot.forward():
            gpu.work(0.05)
            ot.log(loss=torch.ones(()).as_subclass(cuda.DeviceTensor))


@pytest.mark.parametrize(("current", "contexts"), [(2, {2}), (0, {2}), (2, {0, 2})])
def test_with_a_pluggable_allocator_only_the_memory_is_unknown(current, contexts, warned):
    gpu = SimulatedGpu(index=2)
    gpu.pluggable_allocator, gpu.current, gpu.contexts = True, current, set(contexts)
    with gpu.installed():
        captured, report = traced(lambda: train(gpu), "runs")
    steps = captured.named("iteration")
    assert report["iterations"] == 4
    assert steps[-1]["duration_s"] == pytest.approx(0.05, abs=1e-4)
    assert steps[-1]["resource"]["train.device"] == "cuda:2"
    assert steps[-1]["attributes"]["train.loss"] == 1
    assert "gpu.memory.peak" not in steps[-1]["attributes"]
    assert (gpu.contexts, warned()) == (contexts, [])


def test_with_a_pluggable_allocator_a_job_on_the_cpu_gets_no_context():
    gpu = SimulatedGpu()
    gpu.pluggable_allocator, gpu.contexts = True, set()
    with gpu.installed(), capture() as captured, ot.iteration():
        pass
    assert captured.named("iteration")[0]["resource"]["train.device"] == "cpu"
    assert gpu.contexts == set()


def test_a_job_that_never_selects_its_device_gets_no_context_on_another():
    gpu = SimulatedGpu(index=1)
    gpu.current = 0
    with gpu.installed():
        traced(lambda: train(gpu), "runs")
    assert gpu.contexts == {1}


def test_no_event_is_queried_while_another_thread_captures():
    begun, over = threading.Event(), threading.Event()

    def captures():
        with cuda.graph(cuda.CUDAGraph()):
            begun.set()
            over.wait()

    def train():
        with ThreadPoolExecutor() as pool, ot.iteration():
            capturing = pool.submit(captures)
            begun.wait()
            with ot.forward():
                pass
            over.set()
            capturing.result()

    with SimulatedGpu().installed():
        traced(train, "runs")


def from_another_thread():
    with ThreadPoolExecutor() as pool:
        found = [pool.submit(read) for read in (collectives.position, collectives.longest_wait)]
    return [each.result() is not None for each in found]


def contexts_after_a_dump(gpu, pluggable):
    gpu.cuda.gpu.pluggable_allocator = pluggable
    gpu.work(2.0)
    dist.all_reduce(torch.ones(1))
    return from_another_thread(), gpu.cuda.gpu.contexts


@needs_nccl
@pytest.mark.parametrize("pluggable", [False, True])
def test_reading_the_flight_recorder_makes_no_context(pluggable):
    results = on_ranks("simulated", 2, contexts_after_a_dump, pluggable)
    assert results == [([True, True], {0}), ([True, True], {1})]


def dump_in_a_capture(gpu, hooked):
    def captures():
        # With the hooks, a capture is seen on any stream.
        with gpu.cuda.graph(gpu.cuda.CUDAGraph(), gpu.cuda.Stream() if hooked else None):
            dist.all_reduce(torch.ones(1))
            during = from_another_thread()
        return during, from_another_thread()

    return ot.instrument(captures)() if hooked else captures()


@needs_nccl
@pytest.mark.parametrize("hooked", [True, False])
def test_the_flight_recorder_is_not_read_during_a_capture(hooked):
    assert on_ranks("simulated", 2, dump_in_a_capture, hooked)[0] == ([False] * 2, [True] * 2)
