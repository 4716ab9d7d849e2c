"""The memory of real workers, and of the batches that they have queued."""

import os

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from otel_train.base import schema
from otel_train.sensors import processes, worker_memory
from otel_train.sensors.worker_memory import WorkerMemory
from tests import jobs
from tests.receiver import eventually

MB = 10**6


def read(name):
    return WorkerMemory().read(processes.children()).get(name, -1)


def grown_by_reading(rank, as_array):
    rows = np.ones((30_000, 3000), np.uint8)
    rows = rows if as_array else [bytes(row) for row in rows]
    options = {"batch_size": 1000, "collate_fn": len, "multiprocessing_context": "fork"}
    loader, sizes = DataLoader(rows, num_workers=1, **options), []
    for step, _ in enumerate(loader):
        if step in (0, len(loader) - 1):
            sizes.append(eventually(lambda: max(0, read(schema.HOST_WORKERS_MEMORY))))
    return sizes[1] - sizes[0]


@pytest.mark.parametrize(("as_array", "least", "most"), [(False, 60, 120), (True, -10, 10)])
def test_pages_that_a_worker_copies_count_and_those_that_it_shares_do_not(as_array, least, most):
    [grown] = jobs.run(grown_by_reading, 1, as_array).results
    assert least * MB < grown < most * MB


def queue_batches(rank, strategy):
    torch.multiprocessing.set_sharing_strategy(strategy)
    shared_by_all = torch.zeros(MB).share_memory_()
    options = {"prefetch_factor": 3, "multiprocessing_context": "fork"}
    batches = iter(DataLoader(shared_by_all.expand(20, MB), num_workers=2, **options))
    eventually(lambda: read(schema.HOST_BATCHES_MEMORY) // MB == 2 * 3 * 4)
    assert sum(1 for _ in batches) == 20
    return read(schema.HOST_BATCHES_MEMORY)


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_queued_batches_are_counted_and_a_shared_dataset_is_not(strategy):
    assert jobs.run(queue_batches, 1, strategy).results == [0]


def test_workers_are_measured_in_turn_while_time_allows(monkeypatch):
    measured, spent_s = [], [0.0]

    def slow(pid):
        measured.append(pid)
        spent_s[0] += 0.3
        return MB

    monkeypatch.setattr(worker_memory, "_private_bytes", slow)
    monkeypatch.setattr(worker_memory.time, "thread_time", lambda: spent_s[0])
    memory, workers = WorkerMemory(), [os.getpid() + 2**22, os.getpid() + 2**22 + 1]
    readings = [memory.read(workers).get(schema.HOST_WORKERS_MEMORY) for _ in range(20)]
    assert readings[0] is None and readings[-1] == 2 * MB
    assert measured in (workers * 2, workers[::-1] * 2)
    memory.read(workers, urgent=True)
    assert len(measured) == 5
