"""`otel-train runs`: its figures, the hosts that it blames, and what it keeps between listings."""

import contextlib
import getpass
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from benchmarks.watch import Journals
from otel_train.cli import main
from otel_train.diagnose.failures.blame import BUSY, MISMATCH
from otel_train.diagnose.failures.progress import SILENT_S
from otel_train.store.journal import reader, segments
from otel_train.store.journal.frames import Frame
from otel_train.store.reader.run import read_run
from otel_train.views.fleet import cache, listing
from otel_train.views.fleet.hosts import blames_by_host
from otel_train.views.summary import RunReport
from tests.diagnose.synthetic import Job
from tests.jobs import ROOT
from tests.report import samples
from tests.report.spans import ranks_of, write_journals
from tests.test_watch import Clock

RUNS = Path("otel_runs")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def years_later():
    with samples.years_later():
        yield


@pytest.fixture
def command(capsys):
    def call(*words):
        assert main(list(map(str, words))) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in words else out

    return call


@pytest.fixture
def diagnosed(monkeypatch):
    """The ids of the runs that listings have had to read."""
    ids = []
    monkeypatch.setattr(listing, "RunReport", lambda run: ids.append(run.id) or RunReport(run))
    return ids


def store(run_id, job=None, *, failing=(), **resource):
    ranks = list(ranks_of(job or Job.healthy(2, 30), **{"train.run.id": run_id}, **resource))
    for number in failing:
        ranks[number].span("iteration", 5, 5.1, attributes={"train.step": 30})
        status = ranks[number].spans[-1].status
        status.code, status.message = status.STATUS_CODE_ERROR, "ValueError: bad"
    return write_journals(RUNS / run_id, ranks)


def with_a_host_for_each_rank(name):
    """Copy a sample. Its rank 1 is then on the host `h1`."""
    for folder in reader.journals(samples.SAMPLES / "runs" / name):
        journal = segments.Journal(RUNS / name / folder.name, 1 << 30)
        for frame in reader.journal_frames(folder, []):
            request = frame.request()
            for each in (a for group in request.resource_spans for a in group.resource.attributes):
                if each.key == "host.name":
                    each.value.string_value = f"h{reader.owner(folder)[1]}"
            journal.append(Frame.of(request, first=frame.first))
        journal.close()
    return RUNS / name


@pytest.mark.parametrize("folder", [samples.SAMPLES, samples.SAMPLES / "runs"], ids=["old", "new"])
def test_runs_of_every_format_are_listed_as_the_report_has_them(
    folder, command, diagnosed, years_later
):
    listed = command("runs", folder, "--json")
    assert len(listed) == len(diagnosed) >= 3
    for run in listed:
        report = json.loads(samples.verdict_file(Path(run["path"])).read_text())
        assert (run["headline"], run["status"]) == (report["verdict"][0], report["status"])
        step_s = sum(phase["mean"] for phase in report["phases"].values())
        assert run["step_seconds"] == pytest.approx(step_s, rel=1e-3)
        lost = report["goodput"]["lost_seconds"]
        lost_h = (sum(lost.values()) - lost.get("downtime", 0)) * report["world_size"] / 3600
        if run["run_id"] != "hang":
            assert run["lost_device_hours"] == pytest.approx(lost_h, rel=1e-3)

    assert command("runs", folder, "--json") == listed
    assert len(diagnosed) == len(listed)


def test_a_hang_costs_all_devices_for_as_long_as_it_lasts(command, years_later):
    [run] = command("runs", samples.SAMPLES / "runs/hang", "--json")
    assert 2 * 10.3 < run["lost_device_hours"] * 3600 < 2 * run["seconds"]


def test_the_wait_between_launches_costs_no_device(command):
    store("resumed", Job.healthy(4, 30), start=900)
    later = replace(Job.healthy(2, 30), first_step=30)
    store("resumed", later, launch="second", born=86_400, start=86_400 + 1800)
    [run] = command("runs", "--json")
    assert run["lost_device_hours"] == pytest.approx(4 * 0.25 + 2 * 0.5, abs=0.01)


def test_the_table_has_a_line_for_each_run_and_users_text_stays_text(command, monkeypatch):
    store("a\x1b[2J[red]", start=1800)
    header, line = command("runs").splitlines()
    assert header.split()[-6:] == ["step", "time", "lost", "device-h", "owner", "headline"]
    assert line.startswith("a\\x1b[2J[red] ")
    assert f" ms           1.00  {getpass.getuser()} " in line
    headline = command("report", "--json")["verdict"][0]
    assert line.endswith(f"  {headline}")

    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    *_, figures, below = command("runs").splitlines()
    assert len(figures) <= 80 and " 1.00 " in figures and below == f"  {headline}"


def test_hosts_are_ranked_by_the_runs_that_blame_them(command, years_later):
    for name in ("straggler", "hang", "exception", "kill", "restart", "healthy", "sigterm"):
        with_a_host_for_each_rank(name)
    slow = Job.healthy(16, 40)
    slow.work["forward"][8:11] *= 3
    store("three slow ranks", slow)

    first, second = command("runs", "--hosts", "--json")
    assert sorted(first.pop("run_ids")) == ["exception", "hang", "kill", "restart", "straggler"]
    counts = {"straggler": 1, "hang": 1, "failure": 3}
    assert first == {"host": "h1", "runs": 6, "blamed_runs": 5, **counts}
    assert (second["host"], second["straggler"], second["runs"]) == ("node1", 1, 1)
    assert command("runs", "--hosts").splitlines()[2].split()[-6:] == [*"5", "of", *"6113"]


@pytest.mark.parametrize(
    ("failing", "blamed"),
    [([9], ["node1"]), ([8, 9], ["node1"]), ([1, 9], []), (range(16), [])],
    ids=["one rank", "one host", "two hosts", "all ranks"],
)
def test_a_failure_blames_a_host_only_if_it_is_the_only_one(failing, blamed, command):
    store("run", Job.healthy(16, 30), failing=failing)
    assert command("runs", "--json")[0]["status"] == "failure"
    assert [each["host"] for each in command("runs", "--hosts", "--json")] == blamed
    assert blamed or command("runs", "--hosts") == "No host is blamed in 1 run.\n"


def test_a_hang_that_singles_out_no_rank_blames_no_host(years_later):
    summary = RunReport(read_run(with_a_host_for_each_rank("hang")))
    [hang] = summary.hangs
    [culprit] = hang.culprits

    def blamed(*culprits, **changes):
        changed = replace(hang, culprits=list(culprits), **changes)
        return [host for host, kinds in blames_by_host(summary, [[changed]]).items() if kinds]

    assert blamed(culprit) == ["h1"]
    assert blamed(culprit, replace(culprit, rank=0, host="h0")) == []
    assert blamed(replace(culprit, kind=MISMATCH)) == []
    assert blamed(replace(culprit, kind=BUSY), ended=True) == []
    assert blamed() == []


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("workers", ["work", "die", "cannot start"])
def test_several_processes_list_the_same_as_one(workers, command, diagnosed, monkeypatch):
    for number in range(4):
        store(f"run{number}", failing=[1] * (number % 2), start=number + 1)
    Clock(monkeypatch)
    Journals(RUNS, Job.healthy(2, 50), start_s=time.time() - 2).write(20)
    alone = command("runs", "--json")
    shutil.rmtree("cache")
    diagnosed.clear()

    monkeypatch.setattr(listing, "RUNS_PER_WORKER", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1}, raising=False)
    if workers == "die":
        monkeypatch.setattr(listing, "_if_final", dies)
    elif workers == "cannot start":
        monkeypatch.setattr(listing, "ProcessPoolExecutor", mock.Mock(side_effect=OSError))
    assert command("runs", "--json") == alone
    # A run that goes on is never left to a worker.
    assert len(diagnosed) == (1 if workers == "work" else 5)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["starts", "reads"])
@pytest.mark.parametrize(
    ("send", "number"),
    # A terminal sends Ctrl-C to the whole group.
    [(os.kill, signal.SIGKILL), (os.killpg, signal.SIGINT), (os.kill, signal.SIGINT)],
    ids=["killed", "ctrl-c", "interrupted alone"],
)
def test_no_worker_outlives_the_command(moment, send, number):
    for each in range(12):
        store(f"run{each}")
    text = """
        import os, sys, time
        from otel_train.cli import main
        from otel_train.views.fleet import listing

        def now(moment):
            if moment == sys.argv[1]:
                os.write(1, b"now\\n")
                os.read(0, 1)

        def reads_for_long(run_id, journals):
            now("reads")
            time.sleep(600)

        os.register_at_fork(after_in_child=lambda: now("starts"))
        os.sched_getaffinity, listing.RUNS_PER_WORKER = lambda pid: {0, 1}, 1
        listing._if_final = reads_for_long
        raise SystemExit(main(["runs"]))
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONWARNINGS": "ignore"}
    program = [sys.executable, "-c", textwrap.dedent(text), moment]
    process = subprocess.Popen(program, env=env, start_new_session=True, **pipes)
    try:
        assert process.stdout.readline() == b"now\n"
        send(process.pid, number)
        assert process.communicate(timeout=60)[1] == b""
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == (130 if number == signal.SIGINT else -number)


def dies(*arguments):
    os._exit(1)


def test_a_kept_result_goes_when_any_file_of_its_run_changes(command, diagnosed):
    store("still")
    folder = store("changes")

    def listed():
        diagnosed.clear()
        [run] = [each for each in command("runs", "--json") if each["run_id"] == "changes"]
        assert run["headline"] == command("report", "changes", "--json")["verdict"][0]
        return run

    listed()
    assert listed()["launches"] == 1 and diagnosed == []
    store("changes", replace(Job.healthy(2, 30), first_step=30), launch="second", born=50, start=51)
    assert listed()["launches"] == 2 and diagnosed == ["changes"]

    # Neither the size nor the time of modification shows this one.
    [segment] = (folder / "second-rank00001").iterdir()
    before = segment.stat()
    segment.write_bytes(bytes(before.st_size))
    os.utime(segment, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert listed()["status"] == "inconclusive" and diagnosed == ["changes"]
    shutil.rmtree(segment.parent)
    listed()
    assert diagnosed == ["changes"]


def test_a_run_that_dies_without_a_word_is_not_kept_as_running(command, monkeypatch):
    clock = Clock(monkeypatch)
    Journals(RUNS, Job.healthy(2, 50), start_s=time.time() - 2).write(20)
    assert command("runs", "--json")[0]["state"] == "running"
    clock.sleep(10 * SILENT_S)
    assert command("runs", "--json")[0]["state"] == "silent"


def test_runs_wait_together_for_a_sign_of_life(command, monkeypatch):
    clock = Clock(monkeypatch)
    for name in ("kill", "hang"):
        shutil.copytree(samples.SAMPLES / "runs" / name, RUNS / name, copy_function=shutil.copy)
    assert [run["state"] for run in command("runs", "--json")] == ["silent"] * 2
    assert SILENT_S <= clock.now_s < 1.5 * SILENT_S


def test_what_a_failing_disk_has_left_out_is_not_kept(command, monkeypatch):
    store("run")

    def failing(path, mode):
        if "rank00001" in path:
            raise OSError(5, "Input/output error")
        return open(path, mode)

    with monkeypatch.context() as patch:
        patch.setattr(segments, "open", failing, raising=False)
        assert command("runs", "--json")[0]["status"] == "inconclusive"
    assert command("runs", "--json")[0]["status"] == "healthy"


@pytest.mark.parametrize("harm", ["edited", "cut", "binary", "other user", "other code", "no home"])
def test_a_damaged_or_foreign_cache_is_ignored(harm, command, diagnosed, monkeypatch):
    store("run")
    files = sorted(RUNS.rglob("*"))
    listed = command("runs", "--json")
    [file] = Path("cache/otel-train/runs").iterdir()
    assert sorted(RUNS.rglob("*")) == files and file.stat().st_mode & 0o077 == 0

    text, version = file.read_bytes(), cache._version
    edited = text.replace(b"healthy", b"failure")
    file.write_bytes({"edited": edited, "cut": text[:-9], "binary": b"\xff\n"}.get(harm, text))
    if harm == "other user":
        monkeypatch.setattr(os, "getuid", lambda: file.stat().st_uid + 1)
    elif harm == "other code":
        upgraded = Path(listing.__file__).with_name("hosts.py")
        monkeypatch.setattr(cache, "_version", lambda at: () if at == upgraded else version(at))
    elif harm == "no home":
        monkeypatch.setenv("XDG_CACHE_HOME", str(file))

    assert command("runs", "--json") == listed
    assert diagnosed == ["run", "run"]


def test_watch_gives_the_reports_json_and_how_the_run_stands(command, monkeypatch):
    clock = Clock(monkeypatch)
    job = Job.healthy(2, 50)
    Journals(RUNS, job, start_s=time.time() - job.step_s()[:20].sum()).write(20)
    clock.sleep(3)

    watched = command("watch", "--once", "--json")
    assert watched.pop("now") == {
        "state": "running",
        "step": 19,
        "seconds_since_step": pytest.approx(3, abs=0.1),
        "step_seconds": pytest.approx(job.step_s().mean(), rel=0.05),
        "overdue": False,
    }
    assert watched == command("report", "--json")
