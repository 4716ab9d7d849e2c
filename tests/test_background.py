"""Our background threads."""

import cProfile
import os
import pstats
import signal
import threading
from pathlib import Path

import fsspec
import pytest

import otel_train as ot
from otel_train.base import background
from otel_train.base.background import Background, Deadline, JobThread, is_ours, start_thread
from tests import jobs
from tests.receiver import Receiver, eventually


def test_work_may_come_due_before_the_thread_that_asked_for_it_goes_on(monkeypatch):
    worked, start = threading.Event(), background.start_thread

    def start_and_lag(name, target):
        thread = start(name, target)
        worked.wait(10)
        return thread

    monkeypatch.setattr(background, "start_thread", start_and_lag)
    background.Background("early", worked.set, period_s=0.001).stop(10)
    assert worked.is_set()


def test_jobs_share_a_thread_that_ends_with_the_last():
    thread, callers = JobThread("shared"), []
    first, second = (
        Background(thread, lambda: callers.append(threading.current_thread())) for _ in range(2)
    )
    assert first.run(Deadline(10))
    first.stop()
    assert second.run(Deadline(10))
    second.stop(10)
    assert len(set(callers)) == 1
    assert not thread.alive


def test_a_wait_needs_a_call_that_begins_after_it():
    begun, may_end, calls = threading.Event(), threading.Event(), []
    job = Background("slow", lambda: (begun.set(), may_end.wait(10), calls.append(1)))
    job.wake()
    begun.wait(10)
    assert not job.run(Deadline(0.01))
    assert not job.run(Deadline(60), unless=lambda: True)
    may_end.set()
    assert job.run(Deadline(10))
    assert len(calls) >= 2
    job.stop(10)


def test_a_job_goes_on_after_ctrl_c_in_the_thread_that_waits_for_it():
    signals, may_end = [signal.SIGINT], threading.Event()

    def work():
        if signals:
            os.kill(os.getpid(), signals.pop())
            may_end.wait(10)

    job = Background("interrupting", work)
    with pytest.raises(KeyboardInterrupt):
        job.run(Deadline(60))
    may_end.set()
    assert job.run(Deadline(10))
    job.stop(10)


def thread_names(rank, endpoint):
    ot.init(endpoint=endpoint, log_every=2)
    with ot.training_loop():
        list(ot.iterations(range(5)))
    names = sorted(thread.name for thread in threading.enumerate() if is_ours(thread))
    ot.shutdown()
    eventually(lambda: not any(map(is_ours, threading.enumerate())))
    return [name.removeprefix("otel_train-") for name in names]


def test_a_rank_has_nine_threads_which_end_with_the_run(receiver):
    names = ["collector", "disk", "exchange", "metrics", "rows", "sensors", "summaries"]
    names += ["watchdog", "worker"]
    assert jobs.run(thread_names, 2, receiver.url).results == [names, names]


def test_a_stalled_bucket_holds_up_neither_the_journal_nor_the_rows(monkeypatch):
    asked, answers, bucket = threading.Event(), threading.Event(), fsspec.filesystem("memory")
    monkeypatch.setattr(type(bucket), "pipe_file", lambda *_: (asked.set(), answers.wait(60)))
    ot.init(summary_dir="memory://summaries", run_id="run", log_every=2)
    with ot.validation():
        ot.log(loss=1)
    assert asked.wait(60)
    list(ot.iterations(range(2)))
    eventually(lambda: len(jobs.recorded().named("iteration")) == 2)
    eventually(lambda: Path("otel_runs/run/metrics.jsonl").read_text().count("\n") == 2)
    answers.set()


def test_a_mute_server_for_metrics_does_not_hold_up_the_spans(receiver, monkeypatch):
    asked, answers = threading.Event(), threading.Event()

    def answer(body):
        asked.set()
        answers.wait(60)

    with Receiver() as mute:
        mute.answer_metrics = answer
        for name, server in (("TRACES", receiver), ("METRICS", mute)):
            monkeypatch.delenv(f"OTEL_{name}_EXPORTER")
            url = f"{server.url}/v1/{name.lower()}"
            monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}_ENDPOINT", url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
        list(ot.iterations(range(2)))
        ot.flush(30)
        assert asked.wait(30)
        list(ot.iterations(range(2)))
        eventually(lambda: len(receiver.received().named("iteration")) == 4)
        answers.set()
        ot.shutdown()


def test_a_summary_that_is_slow_to_create_does_not_hold_up_the_journal(monkeypatch):
    asked, answers, disk = threading.Event(), threading.Event(), fsspec.filesystem("file")
    monkeypatch.setattr(type(disk), "pipe_file", lambda *_: (asked.set(), answers.wait(120)))
    try:
        with ot.validation():
            ot.log(loss=1)
        assert asked.wait(60)
        list(ot.iterations(range(2)))
        eventually(lambda: len(jobs.recorded().named("iteration")) == 2)
    finally:
        answers.set()


def test_a_collector_that_is_mute_for_metrics_still_gets_the_spans(receiver, monkeypatch):
    asked, answers = threading.Event(), threading.Event()
    receiver.answer_metrics = lambda body: (asked.set(), answers.wait(120), None)[-1]
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600000")
    ot.init(endpoint=receiver.url)
    try:
        list(ot.iterations(range(2)))
        ot.flush(1)
        assert asked.wait(30)
        list(ot.iterations(range(2)))
        eventually(lambda: len(receiver.received().named("iteration")) == 4)
    finally:
        answers.set()
        ot.shutdown()


def test_a_profiler_sees_nothing_of_our_threads():
    """Python 3.12 and later would show it every thread."""
    done = []

    def work():
        done.append(threading.current_thread().name)

    with cProfile.Profile() as profiler:
        start_thread("work", work).join()
    seen = {name for _, _, name in pstats.Stats(profiler).stats}
    assert done == ["otel_train-work"]
    assert "start_thread" in seen and not seen & {"work", "run", "_bootstrap"}
