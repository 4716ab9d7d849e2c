"""Profiles that a script asks for, and what they leave alone."""

import gzip
import json
import os
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch.profiler import profile, schedule
from torch.utils.data import DataLoader

import otel_train as ot
from otel_train.base import settings
from otel_train.sensors.profiler import Profiler
from otel_train.store.journal import mail, traces
from otel_train.testing import capture
from tests import jobs
from tests.diagnose.scenarios import report_of
from tests.models import evaluate, loader, setup, update, weights


def train(steps=12, after=lambda step, model: None):
    model, optimizer = setup()
    for step, batch in enumerate(loader(steps)):
        update(model, optimizer, batch)
        after(step, model)
    return weights(model)


def traced(function=train, **given):
    with capture(dir="otel_runs", **given) as captured:
        result = ot.instrument(function)()
    assert not torch.autograd._profiler_enabled() and sys.getprofile() is None
    return captured, result


def stored(folder="otel_runs"):
    """Return the steps that each stored trace marks."""
    found = {}
    for file in Path(folder).glob("*/profiles/*/*"):
        events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
        names = (each.get("name", "") for each in events)
        steps = {int(name[13:]) for name in names if name.startswith("ProfilerStep#")}
        found[f"{file.parent.name}/{file.name.partition('.')[0]}"] = sorted(steps)
    return found


def marked(captured):
    steps = (each["attributes"] for each in captured.named("iteration"))
    return sorted({each["train.step"] for each in steps if each.get("train.profiled")})


def slow_export(seconds):
    export = profile.export_chrome_trace
    return lambda self, path: (time.sleep(seconds), export(self, path))


def test_nothing_is_profiled_unless_asked():
    captured, _ = traced()
    assert stored() == {} and marked(captured) == []


def test_a_setting_profiles_its_steps_and_changes_no_weight():
    captured, result = traced(profile_at="6:8")
    assert stored() == {"6/rank-0": [6, 7]}
    assert marked(captured) == [6, 7, 8, 9]
    assert result == train()


def test_the_script_asks_for_the_next_steps_once(warned):
    traced(lambda: train(after=lambda step, _: step in (3, 4) and ot.profile(steps=2)))
    assert stored() == {"4/rank-0": [4, 5]}
    assert any("another profile is under way" in each for each in warned())


def test_a_call_before_the_settings_waits_for_one_usual_step_and_needs_no_hooks():
    ot.profile(1)
    ot.init(log_every=5)
    for batch in ot.iterations(torch.ones(6, 2)):
        batch.sum()
    ot.shutdown()
    assert stored() == {"2/rank-0": [2]}


def test_a_resumed_launch_does_not_profile_a_step_that_is_past(warned):
    traced(profile_at=5, first_step=100)
    assert stored() == {} and "otel_train: rank 0 has no profile: the run ended first" in warned()


def test_a_loop_that_ends_keeps_the_steps_so_far():
    traced(lambda: train(6), profile_at="4:9")
    assert stored()["4/rank-0"][:2] == [4, 5]


def test_validation_is_not_recorded_so_the_profile_begins_again():
    def validate(step, model):
        return step == 3 and evaluate(model, loader(2))

    traced(lambda: train(after=validate), profile_at=4)
    assert stored() == {"5/rank-0": [5, 6, 7]}


def test_the_users_exception_passes_and_stops_the_profiler():
    with pytest.raises(ZeroDivisionError), capture(profile_at=3):
        ot.instrument(train)(after=lambda step, _: 1 / (step - 4))
    assert not torch.autograd._profiler_enabled() and sys.getprofile() is None


@pytest.mark.parametrize("method", ["prepare_trace", "start_trace", "stop", "export_chrome_trace"])
def test_a_failing_profiler_costs_nothing_more(method, monkeypatch, warned):
    original = getattr(profile, method)

    def fail(self, *args):
        if method == "start_trace":
            original(self)
        raise RuntimeError("CUPTI is away")

    monkeypatch.setattr(profile, method, fail)
    assert traced(profile_at=3)[1] == train() and stored() == {}
    assert sum("CUPTI is away" in each for each in warned()) == 1


@pytest.mark.parametrize("wait, warmup", [(0, 1), (1, 4), (4, 1), (5, 1)])
def test_the_users_profiler_records_what_it_does_untraced(wait, warmup, warned):
    """At step 3 it is active, warms up, or has yet to begin."""

    def profiled():
        plan = schedule(wait=wait, warmup=warmup, active=4, repeat=1)
        with profile(schedule=plan, with_stack=wait == 5) as own:
            train(after=lambda *_: own.step())
        return sum(each.name == "aten::addmm" for each in own.events())

    assert traced(profiled, profile_at="3:8")[1] == profiled() == 8
    assert stored() == {} and any("a profiler of its own" in each for each in warned())


def test_a_profiler_in_another_thread_waits_for_ours_to_go():
    found = []

    def other():
        with profile() as own:
            torch.ones(2).cos()
        found.extend(each.name for each in own.events())

    def after(step, _):
        if step == 3:
            thread.start()
            time.sleep(0.3)

    thread = threading.Thread(target=other)
    traced(lambda: train(after=after), profile_at="3:9")
    thread.join()
    assert "aten::cos" in found


def _is_recording(_):
    return sys.getprofile() is not None


def _with_new_workers(rank):
    def loop():
        model, optimizer = setup()
        recording = []
        for _ in range(4):
            options = {"num_workers": 1, "multiprocessing_context": "fork"}
            for answer in DataLoader([0], collate_fn=_is_recording, **options):
                update(model, optimizer, torch.ones(2, 4))
                recording.append((_is_recording(None), answer))
        return recording

    return traced(loop, profile_at="2:4")[1]


@pytest.mark.skipif(torch.__version__ < "2.12", reason="there we record no calls of Python")
def test_a_worker_that_is_forked_meanwhile_does_not_record():
    assert jobs.run(_with_new_workers).results[0][-1] == (True, False)


def _two_ranks(rank, by_script):
    profile.export_chrome_trace = slow_export(2.0)
    model, optimizer = setup()
    model = torch.nn.parallel.DistributedDataParallel(model)
    asked = {} if by_script else {"profile_at": 20, "profile_ranks": 1}

    @ot.instrument(hang_timeout=1.5, log_every=10, **asked)
    def loop():
        for step, batch in enumerate(loader(40)):
            update(model, optimizer, batch)
            if by_script and (rank, step) == (1, 19):
                ot.profile()

    loop()
    ot.shutdown()


@pytest.mark.parametrize("by_script", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_ranks_slow_export_is_profiling_and_nothing_else(by_script):
    jobs.run(_two_ranks, 2, by_script)
    report = report_of("otel_runs")
    assert stored() == {"20/rank-1": [20, 21, 22]}
    assert not [each for each in report["stalls"] if 20 <= each["step"] < 25]
    assert not report["hangs"] and not report["stragglers"]
    assert report["goodput"]["lost_seconds"]["profiling"] > 1.9
    if not by_script:
        rows = [each for each in jobs.recorded().rows if each["iteration"] == 30]
        assert rows[0]["profiler/avg_iteration_time"] < 0.09


def test_a_trace_over_the_limit_is_not_stored(warned):
    traced(profile_at=3, max_profile_mb=0.001)
    assert stored() == {} and not list(Path().glob("**/*.partial"))
    assert any("over max_profile_mb" in each for each in warned())


def test_the_oldest_profiles_make_room():
    for age, step in enumerate([10, 30, 20]):
        (file := traces.trace_path(Path(), step, 0)).parent.mkdir(parents=True)
        file.write_bytes(bytes(100))
        os.utime(file.parent, (1000 - age, 1000 - age))
    traces.remove_oldest(Path("profiles/10"), 250)
    assert sorted(os.listdir("profiles")) == ["10", "30"]


@pytest.mark.parametrize(
    "version, given, seen", [("12.4", None, None), ("13.0", None, "1"), ("13.0", "0", "0")]
)
def test_cupti_is_torn_down_where_that_is_safe(version, given, seen, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", version)
    monkeypatch.setattr(os, "environ", {"TEARDOWN_CUPTI": given} if given else {})
    profiler = Profiler()
    profiler._gpu = 0
    with profiler._teardown():
        assert os.environ.get("TEARDOWN_CUPTI") == seen
    assert os.environ.get("TEARDOWN_CUPTI") == given


@pytest.mark.parametrize("text", ["", "[]", '{"steps": 9999}', '{"steps": 1, "ranks": "x"}'])
def test_a_damaged_request_is_removed(text):
    Path("a.request").write_text(text)
    assert mail.take_requests(Path()) == {} and not Path("a.request").exists()


def test_steps_and_ranks_are_checked():
    loaded = settings.load({"profile_at": " 7 ", "profile_ranks": "4-6, 0"})
    assert (loaded.profile_at, loaded.profile_ranks) == (range(7, 10), (0, 4, 5, 6))
    for wrong in ({"profile_at": "5:5"}, {"profile_at": True}, {"profile_ranks": "3-1"}):
        with pytest.raises(ot.SettingError, match="must be"):
            settings.load(wrong)
    with pytest.raises(ValueError, match="steps must be a whole number from 1 to 20"):
        ot.profile(0)
