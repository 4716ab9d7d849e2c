"""What the report says of one rank's end: its kind, its phase, its line and its batch."""

import ctypes
import faulthandler
import os
import resource
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

import otel_train as ot
from otel_train.cli import main
from otel_train.export.otlp import stops
from otel_train.export.otlp.shapes import Shapes
from otel_train.store.journal import last_words
from tests import jobs
from tests.diagnose.scenarios import report_of
from tests.hangs.running import AT, report_when, train
from tests.receiver import eventually


def only_failure():
    report = report_of("otel_runs")
    [failure] = report["failures"]
    assert report["status"] == "failure"
    return failure | {"code": [each["function"] for each in failure["code"]]}, report["verdict"][0]


def journal():
    [folder] = Path().glob("otel_runs/*/*-rank00000")
    return folder


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def abort():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def crashes(rank, how):
    def hook(module, inputs):
        how()

    def each_step(step):
        if step == AT:
            (layer := torch.nn.Identity()).register_forward_pre_hook(hook)
            layer(None)

    ot.instrument(train)(each_step)


@pytest.mark.parametrize(("how", "name"), [(segfault, "SIGSEGV"), (abort, "SIGABRT")])
def test_a_crash_has_its_signal_its_phase_and_its_line(how, name, capsys):
    with jobs.Job(crashes, 1, how) as job:
        assert job.wait() == [-getattr(signal, name)]
    failure, headline = only_failure()
    assert (failure["kind"], failure["signal"], failure["phase"]) == ("crash", name, "forward")
    assert failure["code"] == [how.__name__] and f"crashed with {name}" in headline
    assert main(["report"]) == 0
    assert f"in {how.__name__}\n" in capsys.readouterr().out


def has_its_own_faulthandler(rank, when):
    if when == "before":
        faulthandler.enable(2)
    ot.instrument(train)(lambda step: None, AT)
    if when == "after":
        faulthandler.enable(2)
    segfault()


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_user_keeps_faulthandler_and_a_parent_then_tells_the_signal(when):
    with jobs.Job(has_its_own_faulthandler, 1, when) as job:
        assert job.wait() == [-signal.SIGSEGV]
    assert "Segmentation fault" in job.output() and "in segfault" in job.output()
    assert only_failure()[0]["kind"] == "vanished"
    stops.append_exit(journal(), -signal.SIGSEGV, time.time_ns())
    assert only_failure()[1].endswith(f"crashed with SIGSEGV after step {AT - 1}.")


def has_a_native_handler(rank):
    libc = ctypes.CDLL(None)
    libc.signal(int(signal.SIGFPE), libc.getpid)
    ot.instrument(train)(lambda step: signal.raise_signal(signal.SIGFPE), AT)
    return faulthandler.is_enabled()


def test_a_handler_that_native_code_needs_is_left_alone():
    assert jobs.run(has_a_native_handler).results == [False]
    assert report_of("otel_runs")["state"] == "finished"


def has_children_that_die(rank):
    ot.instrument(train)(lambda step: None, AT)
    for how in (segfault, lambda: ctypes.CDLL(None).exit(3)):
        if (child := os.fork()) == 0:
            how()
        assert os.waitpid(child, 0)[1]


def test_the_end_of_a_forked_child_is_not_its_parents():
    jobs.run(has_children_that_die)
    assert (journal() / last_words.NAME).read_bytes() == b""
    assert report_of("otel_runs")["state"] == "finished"


@pytest.mark.parametrize(
    ("first", "last", "status", "headline"),
    [
        ("", "raise SystemExit(3)", 3, "Rank 0 failed after step 2."),
        ("atexit.register(os.abort)", "", -signal.SIGABRT, "after training had finished."),
        ("", "ot.shutdown(); raise SystemExit(3)", 3, None),
        ("", "raise SystemExit(0)", 0, None),
    ],
)
def test_what_happens_after_our_exit_handler_is_seen(first, last, status, headline):
    done = jobs.script(f"""
        import atexit, os, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        {first}
        import otel_train as ot

        with ot.training_loop():
            list(ot.iterations(range(3)))
        {last}
    """)
    assert (done.returncode, done.stderr) == (status, "")
    report = report_of("otel_runs")
    assert report["state"] == ("failed" if headline else "finished")
    assert headline is None or report["verdict"][0].endswith(headline)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "after", "headline"),
    [
        ("raise SystemExit('diverged')", "| cat", "Rank 0 failed after step 2."),
        ("os.kill(os.getpid(), 9)", "; exit", "was killed by SIGKILL after step 2."),
        ("pass", "&& false", "Too few steps to judge"),
    ],
)
def test_a_shell_neither_hides_an_ending_nor_adds_its_own(ending, after, headline):
    shell = ["-m", "otel_train", "run", "sh", "-c", f"{sys.executable} script.py {after}"]
    text = f"""
        import os, otel_train as ot

        with ot.training_loop():
            list(ot.iterations(range(3)))
        ot.flush(60)
        {ending}
    """
    assert headline in jobs.script(text, launcher=shell).stderr.splitlines()[-1]


def is_killed_as_it_cleans_up(rank):
    with ot.training_loop():
        try:
            with ot.iteration():
                raise KeyError("first")
        finally:
            ot.flush(60)
            os.kill(os.getpid(), signal.SIGKILL)


def test_an_exception_stays_the_cause_if_a_kill_follows_it():
    with jobs.Job(is_killed_as_it_cleans_up) as job:
        job.wait()
    assert only_failure()[0]["message"] == "KeyError: 'first'"
    stops.append_exit(journal(), -signal.SIGKILL, time.time_ns())
    assert only_failure()[0]["message"] == "KeyError: 'first'"


def rests_between_loops(rank):
    ot.instrument(train)(lambda step: None, AT)
    eventually(Path("go on").exists, 120)
    os._exit(0)


def test_between_two_loops_a_run_is_running_and_only_a_parent_can_vouch_for_os_exit():
    with jobs.Job(rests_between_loops) as job:
        assert report_when(lambda report: report["iterations"] == AT)["state"] == "running"
        eventually(lambda: jobs.recorded().named("training_loop"))
        Path("go on").touch()
        assert job.wait() == [0]
    assert only_failure()[1].endswith(f"vanished after step {AT - 1}.")
    stops.append_exit(journal(), 0, time.time_ns())
    report = report_of("otel_runs")
    assert (report["state"], report["failures"]) == ("finished", [])


@pytest.mark.parametrize("torn", ["the last frame", "a frame after the end"])
def test_a_journal_with_a_torn_end_has_not_finished(torn):
    jobs.run(finishes)
    if torn == "a frame after the end":
        stops.append_exit(journal(), -signal.SIGKILL, time.time_ns())
    segment = max(journal().glob("*.journal"))
    segment.write_bytes(segment.read_bytes()[:-20])
    report = report_of("otel_runs")
    assert (report["state"], report["status"]) == ("silent", "failure")


def fails_after_its_loop(rank):
    with ot.training_loop():
        list(ot.iterations(range(AT)))
        raise KeyError("upload")


def test_a_failure_stays_one_wherever_its_journal_is_cut():
    with jobs.Job(fails_after_its_loop) as job:
        job.wait()
    data = (segment := max(journal().glob("*.journal"))).read_bytes()
    ends = [at for at in range(1, len(data)) if data.startswith(b"\x89OTJ", at)] + [len(data)]
    for size in [*ends, *(end - 20 for end in ends[1:])]:
        segment.write_bytes(data[:size])
        assert report_of("otel_runs")["status"] == "failure"


def test_sys_exit_0_in_the_loop_is_a_sound_end():
    with pytest.raises(SystemExit):
        ot.instrument(train)(lambda step: step == AT and sys.exit(0))
    ot.shutdown()
    report = report_of("otel_runs")
    assert (report["state"], report["failures"]) == ("finished", [])


def finishes(rank):
    ot.instrument(train)(lambda step: None, AT)


class Rigid(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.view(8, 4))


class Broken(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.ones(4) * (1 / (index < 40))


def fit(data, workers=0):
    model = Rigid(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in torch.utils.data.DataLoader(data, batch_size=8, num_workers=workers):
        model(batch).mean().backward()
        optimizer.step()


@pytest.mark.parametrize("detail", ["phases", "iterations"])
def test_an_exception_has_its_phase_its_line_and_its_odd_batch(detail, capsys):
    with pytest.raises(RuntimeError):
        ot.instrument(detail=detail)(fit)(torch.ones(43, 4))
    ot.shutdown()
    failure, _ = only_failure()
    assert (failure["step"], failure["phase"], failure["code"]) == (5, "forward", ["forward"])
    assert main(["report"]) == 0
    assert "had the shape [3, 4], and those before it [8, 4]." in capsys.readouterr().out


def has_a_broken_worker(rank):
    ot.instrument(fit)(Broken(), workers=1)


def test_an_error_in_a_loaders_worker_points_at_the_workers_line():
    with jobs.Job(has_a_broken_worker) as job:
        assert job.wait() == [1]
    failure, _ = only_failure()
    assert (failure["phase"], failure["code"]) == ("dataloading", ["__getitem__"])


def test_neither_a_caught_exception_nor_a_later_one_hides_the_one_that_ended_training():
    with pytest.raises(OSError), ot.training_loop():
        for step in range(6):
            try:
                with ot.iteration(), ot.forward():
                    1 / (step - 1)
            except ZeroDivisionError:
                continue
        try:
            with ot.iteration(), ot.backward():
                raise KeyError("fatal")
        except KeyError:
            raise OSError("while cleaning up") from None
    ot.shutdown()
    failure, _ = only_failure()
    assert (failure["message"], failure["phase"]) == ("KeyError: 'fatal'", "backward")


@pytest.mark.parametrize(
    ("before", "shape", "usual"),
    [
        ([(8, 16)] * 9 + [(3, 16)], (8, 16), None),
        ([(8, 16)] * 9 + [(3, 16)], (3, 16), "[8, 16]"),
        ([(8, 10), (8, 30), (8, 20)], (8, 31), None),
        ([(8, 10), (8, 30), (8, 20)], (8, 90), "at most [8, 30]"),
        ([(8, 10), (8, 30), (8, 20)], (1, 20), "at least 8 rows"),
        ([(8, 16)], (3, 16), None),
    ],
)
def test_a_batch_is_odd_only_if_it_stands_out(before, shape, usual):
    shapes = Shapes()
    for each in before:
        shapes.add(each)
    assert shapes.oddity(shape).get("train.failure.usual_shape") == usual
