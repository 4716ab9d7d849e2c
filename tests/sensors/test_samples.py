"""Stack samples and the host's readings, in real jobs."""

import ctypes
import sys
import time
from pathlib import Path

import pytest
import torch
import wandb
from torch.utils.data import DataLoader, Dataset

import otel_train as ot
from otel_train.base import schema
from otel_train.runtime import current
from otel_train.sensors import paths
from otel_train.store.journal import reader
from tests import jobs
from tests.diagnose.cases import Net, batches
from tests.gpu.devices import traced
from tests.wandb_files import offline_runs


def sleeps():
    time.sleep(0.05)


def computes():
    end = time.perf_counter() + 0.05
    while time.perf_counter() < end: pass  # fmt: skip # noqa: E701


def holds_the_gil():
    ctypes.PyDLL(None).usleep(50_000)


@pytest.mark.parametrize("planted", [sleeps, computes, holds_the_gil])
def test_a_function_is_named_in_its_own_phase(planted):
    model = Net(0.005)
    model.optimizer.register_step_pre_hook(lambda *_: planted())
    report = traced(lambda: model.fit(batches(15)), "runs")[1]
    first = report["code"]["optimizer_step"][0]
    assert (first["file"], first["function"]) == (__file__, planted.__name__)
    assert first["line"] - planted.__code__.co_firstlineno in (1, 2)
    elsewhere = [
        place for phase in ("forward", "backward") for place in report["code"].get(phase, ())
    ]
    assert planted.__name__ not in [place["function"] for place in elsewhere]


def test_samples_hold_no_values():
    def train(password="hunter" + str(2)):
        for _ in Net().steps(batches(12)):
            time.sleep(len(password) / 1000)

    assert traced(train, "runs")[1]["code"]
    [journal] = reader.journals(Path("runs"))
    stored = b"".join(f.request().SerializeToString() for f in reader.journal_frames(journal, []))
    assert b"cases.py" in stored
    assert b"hunter2" not in stored


def test_the_setting_turns_samples_off():
    samplers = set()

    def train():
        for _ in Net().steps(DataLoader(torch.ones(12, 4), num_workers=1)):
            samplers.add(current.session.sampler)

    assert traced(train, "runs", sample_stacks=False)[1]["code"] == {}
    assert samplers == {None}


class Slow(Dataset):
    def __len__(self):
        # A worker reports once a second, and its first report may count for the warm-up.
        return 60

    def __getitem__(self, index):
        sleeps()
        return torch.ones(4)


def load_in_a_worker(rank, start_method):
    loader = DataLoader(Slow(), num_workers=1, multiprocessing_context=start_method)
    return traced(lambda: Net(0).fit(loader), "runs")[1]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_wait_for_a_worker_goes_to_the_workers_code(start_method):
    [report] = jobs.run(load_in_a_worker, 1, start_method).results
    assert report["code"]["dataloading"][0]["function"] == "sleeps"
    assert report["memory"]["workers_bytes"] > 10**7


def test_pythons_switch_interval_is_never_changed(monkeypatch):
    changes = []
    monkeypatch.setattr(sys, "setswitchinterval", changes.append)
    assert traced(lambda: Net(0.005).fit(batches(30)), "runs")[1]["code"]
    assert changes == []


def test_a_sample_is_dropped_if_the_phase_ends_while_its_stack_is_read(monkeypatch):
    read = paths.read

    def and_training_goes_on(stack):
        place = read(stack)
        ot.optimizer_step().stop()
        ot.forward().start()
        return place

    ot.init(sample_stacks=False)
    samples = current.session.metrics.meter.observations.samples
    with ot.iteration():
        ot.optimizer_step().start()
        current.session._sample(0.025)
        monkeypatch.setattr(paths, "read", and_training_goes_on)
        current.session._sample(0.025)
        ot.forward().stop()
        assert [sample.phase() for sample in samples] == ["optimizer_step"]


def with_wandb(rank, endpoint):
    wandb.init()
    ot.instrument(endpoint=endpoint, log_every=10)(Net().fit)(batches(45))
    ot.shutdown(60)
    wandb.finish()


def test_the_hosts_readings_reach_wandb_and_the_metrics(receiver):
    jobs.run(with_wandb, 1, receiver.url, env={"OTEL_METRICS_EXPORTER": "otlp"})
    row = offline_runs()[0].having("host/memory_max")[-1]
    assert 10**8 < row["host/memory_mean"] <= row["host/memory_max"] < 10**10
    assert row["host/memory_free_min"] > 0
    assert 0 <= row["host/cpu_wait_max"] <= 1 <= row["host/cores_mean"]
    groups = (group for request in receiver.metrics for group in request.resource_metrics)
    sent = {m.name: m.unit for group in groups for s in group.scope_metrics for m in s.metrics}
    assert schema.HOST_READINGS.items() <= sent.items()
