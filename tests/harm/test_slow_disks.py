"""A disk that does not answer holds up neither training nor the spans, and losses are counted."""

import io
import os
import re
import threading
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import save as save_sharded

import otel_train as ot
from otel_train.base import schema
from otel_train.runtime import current
from otel_train.testing import capture
from tests import jobs
from tests.receiver import eventually, free_port

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def stall(names, part):
    """Make those calls wait, for paths with `part` in them, until the result is set."""
    answers = threading.Event()

    def stalling(original):
        def call(path, *args, **kwargs):
            if not isinstance(path, int) and part in os.path.abspath(os.fsdecode(path)):
                answers.wait()
            return original(path, *args, **kwargs)

        return call

    for name in names:
        setattr(os, name, stalling(getattr(os, name)))
        # Python 3.10's pathlib keeps the functions that it found when it was imported.
        if accessor := getattr(Path, "_accessor", None):
            setattr(accessor, name, stalling(getattr(accessor, name)))
    if "open" in names:
        io.open = stalling(io.open)
    return answers


def saves_folders(rank):
    Path("saved").mkdir()
    answers = stall(["scandir"], "/saved")

    @ot.instrument
    def train():
        save_sharded({"w": torch.ones(3)}, checkpoint_id="saved")
        torch.save(torch.ones(3), "saved/more.pt")
        with ot.iteration():
            pass
        with ot.checkpoint_save("saved"):
            pass
        with ot.iteration():
            pass

    train()
    eventually(lambda: len(jobs.recorded().named("iteration")) == 2)
    answers.set()
    gauges = current.session.metrics.totals.gauges
    return eventually(lambda: gauges.get(schema.METRIC_CHECKPOINT_SIZE))


def test_a_folder_that_cannot_be_listed_costs_only_the_size_on_its_span():
    job = jobs.run(saves_folders)
    saves = jobs.recorded().named("checkpoint_save")
    assert {span["attributes"]["train.checkpoint.path"] for span in saves} == {"saved"}
    assert not any("train.checkpoint.bytes" in span["attributes"] for span in saves)
    assert job.results == [sum(path.stat().st_size for path in Path("saved").iterdir())]


def test_a_folder_that_is_renamed_at_once_has_its_size(monkeypatch):
    monkeypatch.setattr("otel_train.sensors.checkpoints.GLANCE_S", 60)
    with capture() as captured:
        with ot.checkpoint_save("partial"):
            Path("partial/inner").mkdir(parents=True)
            Path("partial/inner/weights").write_bytes(bytes(123))
        Path("partial").rename("whole")
    assert captured.spans[0]["attributes"]["train.checkpoint.bytes"] == 123


def short_run(rank, endpoint, ending):
    ot.init(endpoint=endpoint)
    # The repository of the script is on that disk too.
    stall(["stat"], "/.git")
    stall(["mkdir", "open"], "/otel_runs")
    for _ in ot.iterations(range(5)):
        pass
    ot.shutdown(0.1 if ending == "hurried" else None)


def test_the_collector_gets_the_spans_all_the_same(receiver):
    with jobs.Job(short_run, 1, receiver.url, None) as job:
        eventually(lambda: len(receiver.received().named("iteration")) == 5, 20)
        assert job.wait() == [0]
    assert " spans, " not in job.output()


@pytest.mark.parametrize("collector", [False, True])
def test_spans_that_get_nowhere_are_counted(collector):
    endpoint = f"127.0.0.1:{free_port()}" if collector else "none"
    with jobs.Job(short_run, 1, endpoint, "hurried") as job:
        assert job.wait() == [0]
    counts = re.search(r"of (\d+) spans, (\d+) did not reach the journal", job.output())
    assert counts, job.output()
    assert int(counts[1]) == int(counts[2]) >= 10
    assert (f"{counts[1]} did not reach the collector" in job.output()) == collector
    assert "They are on disk" not in job.output()
