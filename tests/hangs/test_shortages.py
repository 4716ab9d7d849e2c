"""What is said of a full GPU or host, and whether the advice fits the figures."""

from dataclasses import replace

import numpy as np
import pytest

from otel_train.base import schema
from otel_train.diagnose.checks.memory import LEAK, WORKERS_LEAK
from otel_train.diagnose.failures.memory import gpu, host
from otel_train.diagnose.table import rows
from tests.diagnose.synthetic import Job, diagnose, table_of

GIB, GB = 2**30, 1e9


def timings_with(readings, ranks=1, steps=40):
    timings = Job.healthy(ranks, steps).timings()
    tables = {name: np.broadcast_to(each, (ranks, steps)) * 1.0 for name, each in readings.items()}
    return replace(timings, tables=timings.tables | tables)


def full(asked=2.0, free=1.12, used=76.0, unused=1.0):
    return (
        f"OutOfMemoryError: CUDA out of memory. Tried to allocate {asked:.2f} GiB. GPU 0 has a "
        f"total capacity of 79.11 GiB of which {free:.2f} GiB is free. Of the allocated memory "
        f"{used:.2f} GiB is allocated by PyTorch, and {unused:.2f} GiB is reserved by PyTorch but "
        "unallocated."
    )


def on_gpu(message, phase="forward", sizes=20 * GIB, steps=40, retries=0):
    readings = {"gpu.memory.allocated": sizes, "gpu.memory.retries": retries}
    return gpu.explain(message, phase, table_of(timings_with(readings, steps=steps)), 0)


def test_the_figures_of_a_full_gpu_add_up():
    found = on_gpu(full(used=51.4, unused=25.3), retries=3)
    assert found.cause == "gpu_memory"
    assert found.evidence == (
        "It asked for 2.00 GiB. Of the GPU's 79.11 GiB, tensors held 51.40 GiB, torch had reserved "
        "25.30 GiB more without using them, 1.29 GiB were held outside torch, and 1.12 GiB were "
        "free. The tensors that outlive a step were not growing. The allocator had already emptied "
        "its cache 3 times to find room."
    )


REMEDIES = ["expandable", "nvidia-smi", "shapes", "fraction", "accumulation", "fused", "no_grad"]


@pytest.mark.parametrize(
    ("message", "phase", "remedy"),
    [
        (full(used=51.4, unused=25.3), "forward", "expandable"),
        (full(asked=30, used=70, unused=7), "forward", "accumulation"),
        (full(used=10), "forward", "nvidia-smi"),
        (full(asked=256, used=10, free=60), "forward", "shapes"),
        (full(used=8, free=69), "forward", "fraction"),
        (full(), "backward", "accumulation"),
        (full(), "optimizer_step", "fused"),
        (full(), "validation_loop", "no_grad"),
        ("AcceleratorError: CUDA error: out of memory", "forward", "accumulation"),
    ],
)
def test_the_advice_fits_the_figures_and_the_phase(message, phase, remedy):
    advice = on_gpu(message, phase).advice
    assert [each for each in REMEDIES if each in advice] == [remedy]


@pytest.mark.parametrize(("steps", "per_step"), [(5, 10), (400, 0.125)])
def test_a_leak_is_named_however_quickly_it_fills_the_gpu(steps, per_step):
    found = on_gpu(full(), sizes=np.arange(steps) * per_step * GIB, steps=steps)
    assert found.advice == LEAK
    assert f"grown by {'10.00 GiB' if steps == 5 else '128.00 MiB'} a step" in found.evidence


@pytest.mark.parametrize(
    "sizes", [[1] + [9] * 39, [1] * 20 + [9] * 20, [1, 5, 9, 13] * 10], ids=["state", "jump", "saw"]
)
def test_memory_that_rises_once_or_is_freed_again_is_no_leak(sizes):
    assert "not growing" in on_gpu(full(), sizes=np.array(sizes) * GIB).evidence


def test_two_steps_say_nothing_of_growth_and_other_errors_are_no_shortage():
    assert "outlive" not in on_gpu(full(), steps=2).evidence
    assert on_gpu("ValueError: the replay buffer is out of memory") is None


def test_the_cache_is_room_to_grow_into_and_is_not_free():
    sizes = 20 * GIB + np.arange(40) * 0.25 * GIB
    readings = {"allocated": sizes, "peak": sizes + 10 * GIB, "reserved": 70 * GIB, "free": GIB / 2}
    timings = timings_with({f"gpu.memory.{name}": each for name, each in readings.items()})
    [finding] = diagnose(timings).findings
    assert "room for about 124 more steps" in finding.evidence


def on_host(own, workers, batches, free=0.1, message="", ranks=1, killed=True):
    sizes = {"memory": own, "workers_memory": workers, "batches_memory": batches}
    readings = {f"train.host.{name}": np.array(each) * GB for name, each in sizes.items()}
    readings |= {schema.HOST_MEMORY_FREE: free * GB, schema.HOST_WORKERS: 4 * np.any(workers)}
    timings = timings_with(readings, ranks)
    findings = diagnose(timings).findings
    return host.explain(message, table_of(timings), 0, findings, killed=killed)


def test_a_full_host_names_who_held_the_memory():
    found = on_host(3, 2, 50)
    assert found.cause == "host_memory" and "prefetch_factor" in found.advice
    assert found.evidence == (
        "Only 100 MB were left under its memory limit. The rank held 3.0 GB, its 4 workers 2.0 GB "
        "more, and their queued batches 50.0 GB."
    )
    assert "memmap" in on_host(50, 2, 1).advice
    assert on_host(np.arange(40), 2, 1).advice == LEAK
    assert on_host(3, np.arange(40), 1).advice == WORKERS_LEAK


def test_a_rank_can_be_killed_for_what_its_neighbour_holds():
    assert "rank 1 held 60.0 GB" in on_host([[3], [60]], 0, 0, ranks=2).evidence


def test_an_older_run_does_not_say_who_held_the_memory():
    assert "held" not in on_host(3, 12, np.nan).evidence


@pytest.mark.parametrize(
    ("message", "free", "is_shortage"),
    [
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", 0.1, True),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", 40, False),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Aborted.", 0.1, False),
        ("MemoryError: Unable to allocate 7 TiB", 40, True),
        ("RuntimeError: [enforce fail] DefaultCPUAllocator: can't allocate memory", 40, True),
        ("RuntimeError: It is possible that workers are out of shared memory.", 40, True),
        ("ValueError: bad label", 0.1, False),
    ],
)
def test_an_exception_is_a_shortage_only_with_a_sign_of_one(message, free, is_shortage):
    assert bool(on_host(3, 1, 1, free, message, killed=False)) == is_shortage


def test_a_reading_after_the_last_step_counts_until_a_step_follows():
    table = table_of(timings_with({schema.HOST_MEMORY_FREE: 9}))

    def add(names, *cells):
        table.add(np.zeros(len(cells), int), np.array(cells, float).T, names)
        return table.last_reading(schema.HOST_MEMORY_FREE).tolist()

    assert add(["other", schema.HOST_MEMORY_FREE], (0, rows.NO_STEP, 0, 2)) == [2]
    assert add(["other"], (0, 40, 0.1), (0, rows.NO_STEP, 0)) == [9]
