"""A rank's rows: from real loops, against the same loops' spans, and on their way to the report."""

import contextlib
import random
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import otel_train as ot
from otel_train.diagnose.table import rows
from otel_train.store.journal import frames, reader
from otel_train.store.reader import stored
from otel_train.store.reader.run import run_of
from otel_train.views.document import document
from otel_train.views.summary import RunReport
from tests import jobs
from tests.diagnose.scenarios import report_of


def report_from(requests):
    return document(RunReport(run_of(requests)))


def without_table():
    requests = list(stored.read(Path("otel_runs"), []))
    for request in requests:
        if request.resource_spans[0].scope_spans[0].scope.name == "otel_train.steps":
            del request.resource_spans[0]
    return requests


def anything(rng, depth=0):
    """Phases, waits, pauses and spans of the user's, in each other at random."""
    names = ["forward", "backward", "dataloading", "collective", "compile", "gc", "mine", "other"]
    for _ in range(rng.randrange(3 if depth < 3 else 1)):
        with ot.span(name := rng.choice([*names, "checkpoint_save", "validation_loop"])):
            time.sleep(0.0002)
            if name != "collective":
                anything(rng, depth + 1)


@pytest.mark.parametrize("seed", range(8))
def test_a_ranks_own_table_is_the_one_that_its_spans_give(seed):
    rng = random.Random(seed)
    ot.init(endpoint="none", steps_per_trace=3)
    for _ in range(3):
        anything(rng)
        with ot.training_loop():
            for _ in range(8):
                with contextlib.suppress(KeyError), ot.iteration():
                    anything(rng)
                    for _ in range(rng.choice([0, 12])):
                        with ot.span("collective"):
                            pass
                    {True: 0}[rng.random() < 0.9]
                anything(rng)
    ot.shutdown()

    own, from_spans = report_of("otel_runs"), report_from(without_table())

    assert own["iterations"] == from_spans["iterations"] > 12
    assert own["ranks"][0]["phases"] == pytest.approx(from_spans["ranks"][0]["phases"], rel=1e-4)
    assert own["pauses"] == {name: pytest.approx(p) for name, p in from_spans["pauses"].items()}
    lost = pytest.approx(from_spans["goodput"]["lost_seconds"], abs=1e-3)
    assert own["goodput"]["lost_seconds"] == lost


def in_a_notebook(rank):
    @ot.instrument(endpoint="none", hooks=False)
    def train():
        for _ in ot.iterations(range(10)):
            with ot.forward():
                time.sleep(0.005)

    train()
    time.sleep(1.5)
    train()
    ot.shutdown()


def test_time_between_two_calls_is_no_part_of_a_step():
    jobs.run(in_a_notebook, 2)

    for report in (report_of("otel_runs"), report_from(without_table())):
        assert report["stalls"] == []
        assert report["goodput"]["lost_seconds"]["idle"] >= 1.5
        assert all(19 * row["phases"]["between_iterations"] < 0.5 for row in report["ranks"])


@pytest.mark.parametrize("name", ["failure", "hang", "otel_train.steps"])
@pytest.mark.parametrize("raises", [False, True])
def test_a_span_of_the_users_is_not_taken_for_ours_of_that_name(name, raises):
    ot.init(endpoint="none")
    with ot.training_loop():
        for _ in ot.iterations(range(10)):
            with ot.forward(), contextlib.suppress(ZeroDivisionError), ot.span(name):
                time.sleep(0.002 / (not raises))
        with ot.span(name):
            pass
    ot.shutdown()

    for report in (report_of("otel_runs"), report_from(without_table())):
        assert (report["hangs"], report["failures"], report["iterations"]) == ([], [], 10)
        assert report["status"] not in ("hang", "failure")


@pytest.mark.parametrize("settings", [{"trace_every": 20}, {"detail": "loop"}])
def test_the_table_has_every_step_whatever_the_traces_leave_out(settings):
    exporter = InMemorySpanExporter()
    ot.init(endpoint="none", exporters=exporter, **settings)
    with ot.training_loop():
        for step in ot.iterations(range(300)):
            if step % 100 == 50:
                with ot.validation():
                    pass
    ot.shutdown()

    report = report_of("otel_runs")

    assert (report["iterations"], report["pauses"]["validation_loop"]["count"]) == (300, 3)
    assert report["notes"] == []
    assert "otel_train.steps" not in {span.name for span in exporter.get_finished_spans()}


@pytest.mark.parametrize("lost", [None, *range(7)])
def test_a_lost_frame_costs_at_most_the_steps_that_no_other_has(monkeypatch, lost):
    monkeypatch.setattr("otel_train.export.metrics.journal_rows.BATCH_ROWS", 30)
    monkeypatch.setattr("otel_train.export.metrics.journal_rows.LONGEST_BATCH_NS", 3600 * 10**9)
    monkeypatch.setattr("otel_train.export.metrics.journal_rows.SHORTEST_BATCH_NS", 3600 * 10**9)
    monkeypatch.setattr("otel_train.runtime.worker.PERIOD_S", 3600)
    ot.init(endpoint="none")
    for _ in range(7):
        for _ in ot.iterations(range(10)):
            pass
        assert ot.flush(60)
    [folder] = reader.journals(Path("otel_runs"))
    written = list(reader.journal_frames(folder, []))
    assert [frame.interim for frame in written] == [True, True, False] * 2 + [True]
    Path("copy").mkdir()
    kept = [frames.Packer().pack(frame) for at, frame in enumerate(written) if at != lost]
    Path("copy/0.v2.journal").write_bytes(b"".join(kept))

    assert report_of("copy")["iterations"] == (60 if lost in (2, 5, 6) else 70)


def test_heartbeats_that_repeat_the_same_rows_have_ids_of_their_own(monkeypatch):
    monkeypatch.setattr("otel_train.export.metrics.journal_rows.HEARTBEAT_S", 0)
    ot.init(endpoint="none")
    with ot.training_loop():
        list(ot.iterations(range(3)))
        for _ in range(4):
            assert ot.flush(60)
    ot.shutdown()

    [folder] = reader.journals(Path("otel_runs"))
    groups = [g for f in reader.journal_frames(folder, []) for g in f.request().resource_spans]
    spans = [span for group in groups for scope in group.scope_spans for span in scope.spans]
    assert [span.name for span in spans].count("otel_train.steps") >= 5
    assert len({span.span_id for span in spans}) == len(spans)


def test_rows_that_were_changed_on_the_way_are_left_out_with_a_note():
    ot.init(endpoint="none")
    with ot.training_loop():
        list(ot.iterations(range(10)))
    ot.shutdown()
    requests = list(stored.read(Path("otel_runs"), []))
    for request in requests:
        data = request.resource_spans[0].scope_spans[0].spans[0].attributes[3].value
        data.bytes_value = data.bytes_value[:-1]

    report = report_from(requests)

    assert report["iterations"] == 10
    assert report["notes"][0].endswith("of the table of steps that could not be read.")


@given(st.binary(min_size=24 * 3, max_size=24 * 3))
def test_any_bytes_give_finite_times(data):
    unpacked = rows.unpack("forward,later", data, ["forward", "other"])

    assert np.isfinite(unpacked).all() and (unpacked[2:] >= 0).all()
