"""`otel-train watch` on journals that grow under the test's control, and on its clock."""

import json
import os
import shutil
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from rich.console import Console

from benchmarks.watch import Journals
from otel_train.base import schema
from otel_train.cli.runs import runs
from otel_train.cli.watch import watch
from otel_train.diagnose.diagnosis import diagnose
from otel_train.diagnose.failures.alarms import Alarm
from otel_train.diagnose.failures.progress import FINISHED, RUNNING, SILENT_S
from otel_train.diagnose.table.table import StepTable
from otel_train.store.journal import frames, reader
from otel_train.store.journal.finder import Finder
from otel_train.store.journal.segments import Unreadable
from otel_train.store.otlp import otlp_json
from otel_train.store.otlp.steps import Heartbeat
from otel_train.store.reader import launch
from otel_train.store.reader.run import read_run
from otel_train.store.reader.stored import Input
from otel_train.views import verdict
from otel_train.views.summary import RunReport
from otel_train.views.watch import follower as following
from otel_train.views.watch import view
from otel_train.views.watch.follower import Follower
from otel_train.views.watch.status import status_of
from tests.diagnose.synthetic import Job
from tests.report import samples

RUNS = Path("otel_runs")


class Clock:
    """Ours and the disk's. Only a sleep moves it noticeably."""

    def __init__(self, monkeypatch):
        self.now_s, unix_s = 0.0, time.time()
        self._ticks = 0
        monkeypatch.setattr(time, "monotonic", self._monotonic)
        monkeypatch.setattr(time, "time", lambda: unix_s + self.now_s)
        monkeypatch.setattr(time, "sleep", self.sleep)
        append = Journals.append

        def stamped(journals, rank, *arguments, **options):
            append(journals, rank, *arguments, **options)
            os.utime(max(journals.folders[rank].iterdir()), (time.time(), time.time()))

        monkeypatch.setattr(Journals, "append", stamped)

    def sleep(self, seconds):
        self.now_s += seconds

    def _monotonic(self):
        self._ticks += 1
        return self.now_s + self._ticks * 1e-9


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def small_tables(monkeypatch):
    """As at 1,024 ranks, a table then has few columns and takes its steps in small blocks."""
    monkeypatch.setattr(launch, "CELLS", 1)


def slow(ranks=4, steps=100, rank=1, since=0):
    job = Job.healthy(ranks, steps, spikes=0.002)
    job.work["dataloading"][rank, since:] += 0.05
    return job


def begun(job, steps=20, **options):
    """Return journals whose last step has just ended."""
    journals = Journals(RUNS, job, start_s=time.time() - job.step_s()[:steps].sum(), **options)
    journals.write(steps, batch=True)
    return journals


def look(follower):
    with mock.patch.object(following, "CPU_SHARE", np.inf):
        follower.refresh()
    return status_of(follower, RUNS)


def headlines(status):
    return [each.headline for each in status.statements]


def reported():
    return verdict.statements(RunReport(read_run(RUNS, progress=False)))


def test_it_agrees_with_the_report_on_ranks_that_write_at_different_moments(small_tables):
    journals, follower = Journals(RUNS, slow(steps=700, since=450)), Follower(RUNS)
    for turn, count in enumerate(range(20, 680, 20)):
        for rank in range(4):
            journals.write(count + 5 * rank, [rank], batch=turn % 4 == rank, readings=turn % 3 == 0)
        look(follower) if turn % 8 == 0 else follower.refresh()
    journals.write(700, batch=True, state=FINISHED)

    status = look(follower)
    assert headlines(status)[0].startswith("Rank 1 on node0 is slow in dataloading")
    assert status.statements == reported() == look(Follower(RUNS)).statements
    ours, theirs = follower.summary.run.launches[0].table, read_run(RUNS).launches[0].table
    assert ours.steps_by_rank.tolist() == [700] * 4
    np.testing.assert_array_equal(ours.whole()["dataloading"], theirs.whole()["dataloading"])
    assert [each.rank for each in status.ranks if each.blamed] == [status.ranks[0].rank] == [1]


def test_each_frame_is_read_once_also_if_it_comes_in_pieces_or_in_a_new_segment(monkeypatch):
    seen, packed_frames = [], frames._packed_frames
    journals, follower = begun(Job.healthy(1, 100)), Follower(RUNS)
    look(follower)

    def counting(*arguments):
        for frame in packed_frames(*arguments):
            seen.append(frame.first)
            yield frame

    monkeypatch.setattr(frames, "_packed_frames", counting)
    data = journals.frame(0, 30)
    journals.append(0, data[:50])
    assert look(follower).step.startswith("step 19,")
    journals.append(0, data[50:])
    assert look(follower).step.startswith("step 29,")
    journals.append(0, journals.frame(0, 40, batch=True))
    journals.append(0, journals.frame(0, 50), segment=3)
    next(journals.folders[0].glob("*0.v2.journal")).rename("removed")
    status = look(follower)
    assert (status.step[:8], seen) == ("step 49,", [1, 3])
    assert status.notes == [
        "launch-rank00000 lacks 1 spans: over the size cap, or lost on disk.",
        "A rank lacks 10 steps; they are taken to be like the rest.",
    ]


def test_a_journal_that_is_far_ahead_is_read_in_full_and_a_changed_resource_is_noticed():
    journals, follower = begun(Job.healthy(1, 100)), Follower(RUNS)
    look(follower)
    noise = np.random.default_rng(0).bytes(50_000)
    for count in range(25, 60, 5):
        journals.write(count, batch=count == 40, spans=noise)
    assert look(follower).step.startswith("step 54,")
    journals._resources[0][schema.PIPELINE_STAGE] = 3
    journals.write(60)
    look(follower)
    table = follower.summary.run.launches[0].table
    assert (table.steps, table.ranks.stages.tolist()) == (60, [3])


def test_damage_is_passed_over_and_noted():
    journals, follower = begun(Job.healthy(1, 100)), Follower(RUNS)
    look(follower)
    journals.append(0, journals.frame(0, 30)[:-3] + b"bad")
    journals.write(40)
    status = look(follower)
    assert status.step.startswith("step 39,")
    assert status.notes[0].startswith("launch-rank00000/000000000000000.v2.journal has damage")
    assert status.notes == read_run(RUNS).notes


def test_it_waits_for_a_run_and_follows_its_restart_and_then_the_next_run(clock):
    follower = Follower(RUNS)
    assert view.plain(look(follower)) == "WAITING\nNo run in otel_runs yet."
    begun(Job.healthy(4, 100))
    assert look(follower).title == "4 ranks, run run, simulated"

    clock.sleep(60)
    job = slow(ranks=3)
    job.first_step = 20
    second = begun(job, launch="second")
    second.write(60, batch=True, state=FINISHED)
    status = look(follower)
    assert (status.state, status.title) == ("finished", "3 ranks, launch 2, run run, simulated")
    assert headlines(status)[:2] == [
        "The run finished, after 1 restart.",
        "All 4 ranks vanished at about step 20. That ended launch 1, and cost 56.9 s.",
    ]
    assert status.statements == reported()

    shutil.rmtree(RUNS)
    assert look(follower).state == "waiting"
    begun(Job.healthy(1, 100))
    assert headlines(look(follower)) == ["No fault found."]


def test_the_finder_sees_a_folder_that_was_made_before_its_first_segment():
    journals, finder = begun(Job.healthy(2, 100)), Finder(Path())
    late = journals.folders[0].with_name("launch-rank00002")
    late.mkdir()
    for _ in range(3):
        assert finder.folders() == journals.folders
    shutil.copytree(journals.folders[0], late, dirs_exist_ok=True)
    assert finder.folders() == reader.journals(Path()) == [*journals.folders, late]


@pytest.mark.parametrize("ahead_s", [0, 3600, -3600])
def test_ranks_that_die_together_are_not_blamed_for_who_wrote_last(clock, ahead_s):
    job = Job.healthy(4, 100)
    journals = Journals(RUNS, job, start_s=time.time() + ahead_s + 6 - job.step_s()[:32].sum())
    follower = Follower(RUNS)
    journals.write(20)
    look(follower)
    for count, ranks in ((30, range(4)), (31, [0, 1]), (32, [0])):
        clock.sleep(2)
        journals.write(count, ranks)
        assert look(follower).state == "running"
    seen = []
    for _ in range(8):
        clock.sleep(2)
        status = look(follower)
        seen.append((status.state, headlines(status)[0][:26]))
    assert list(dict.fromkeys(seen)) == [
        ("running", "No fault found: no rank ho"),
        ("checking", "Waiting for a sign of life"),
        ("silent", "All 4 ranks vanished at ab"),
    ]
    assert status.step == "step 31, 16 s ago"
    assert status.overdue is False
    assert not any(each.blamed for each in status.ranks)


def test_a_rank_that_falls_silent_is_named_until_it_writes_again(clock):
    journals, follower = begun(Job.healthy(3, 100)), Follower(RUNS)
    for _ in range(round(SILENT_S / 2) + 2):
        look(follower)
        clock.sleep(2)
        journals.write(20, [0, 1])
    status = look(follower)
    assert headlines(status)[0] == "Rank 2 on node0 vanished at about step 20."
    assert (status.ranks[0].rank, status.ranks[0].doing, status.ranks[0].blamed) == (
        2,
        "silent",
        True,
    )
    journals.write(25)
    assert headlines(look(follower)) == ["No fault found: no rank holds the others back."]


def test_a_rank_whose_alarm_comes_late_is_not_taken_for_the_silent_culprit():
    journals, follower = begun(Job.healthy(3, 100)), Follower(RUNS)
    look(follower)

    def alarm(rank, phase):
        now_s = journals.end_ns(20) / 1e9
        raised = Alarm(rank, now_s - 60, now_s, 20, phase, 20 + (rank != 2), "")
        follower.reader.ranks[rank].alarms[b"id"] = raised
        follower.reader.ranks[rank].requests += 1

    alarm(0, "gradient_sync")
    assert headlines(look(follower)) == [
        "A stall was reported by rank 0. Waiting to hear from the others."
    ]
    alarm(1, "gradient_sync")
    alarm(2, "dataloading")
    follower.refresh()
    status = status_of(follower, RUNS)
    assert (status.state, status.ranks[0].rank) == ("hung", 2)
    assert [each.doing for each in status.ranks] == [
        "stuck in dataloading",
        *["waits in gradient_sync"] * 2,
    ]
    journals.write(30)
    follower.refresh()
    assert status_of(follower, RUNS).state == "running"


def test_steps_do_not_pile_up_behind_a_rank_and_its_late_ones_are_judged(
    small_tables, monkeypatch, clock
):
    monkeypatch.setattr(launch, "MOST_WAITING_ROWS", 300)
    journals, follower = begun(slow(steps=600, since=100)), Follower(RUNS)
    added, add = [], StepTable.add
    monkeypatch.setattr(StepTable, "add", lambda *a: added.append(len(a[1])) or add(*a))
    look(follower)
    clock.sleep(SILENT_S)
    for count in range(50, 601, 50):
        journals.write(count, [0, 2, 3], batch=True)
        added.clear()
        look(follower)
        assert follower.summary.iterations == count
        assert sum(added) <= 300 + 4 * 50
    journals.write(600, batch=True, state=FINISHED)
    status = look(follower)
    assert headlines(status)[0].startswith("Rank 1 on node0 is slow")
    assert status.statements == reported()


@pytest.mark.parametrize("ahead", [0, 1])
def test_steps_that_only_some_running_ranks_have_written_are_not_judged_yet(ahead, clock):
    journals, follower = begun(slow(ranks=2), 40), Follower(RUNS)
    before = look(follower).statements
    clock.sleep(5)
    journals.write(75, [ahead])

    status = look(follower)

    assert status.statements == before == reported()
    assert (status.step[:8], status.judged) == ("step 74,", "as of step 39")


def test_ranks_that_count_from_different_steps_are_all_read_but_not_compared():
    start_s = time.time() - Job.healthy(2, 100).step_s()[:40].sum()
    for rank, first_step in enumerate((5000, 0)):
        job = Job.healthy(2, 100)
        job.first_step = first_step
        Journals(RUNS, job, start_s=start_s).write(40, [rank], batch=True)

    assert read_run(RUNS).launches[-1].table.last_steps.tolist() == [5039, 39]
    diagnosis = diagnose(read_run(RUNS).launches[-1].table)
    assert diagnosis.doubts[0].startswith("No other rank has the step numbers of ranks 0-1,")


def test_a_rank_that_lives_and_makes_no_more_steps_does_not_hold_the_verdict_back(clock):
    journals, follower = begun(Job.healthy(2, 100), 40), Follower(RUNS)
    clock.sleep(5)
    journals.write(85, [0])
    assert look(follower).judged == "as of step 39"

    follower.reader.ranks[1].add_heartbeat(Heartbeat(RUNNING, journals.end_ns(85)), None)
    journals.write(86, [0])

    assert look(follower).judged == ""


def test_a_new_reader_takes_over_when_the_stored_rows_have_doubled(monkeypatch):
    monkeypatch.setattr(following, "STORED_BYTES", 0)
    journals, follower, readers = begun(Job.healthy(1, 100)), Follower(RUNS), []
    for count in (20, 30, 60, 70):
        journals.write(count, batch=True)
        assert look(follower).step.startswith(f"step {count - 1},")
        readers.append(follower.reader)
    assert [each is readers[0] for each in readers] == [True, True, True, False]


def test_a_costly_verdict_waits_for_its_share_and_says_how_far_it_reaches(monkeypatch, clock):
    diagnosed = []
    monkeypatch.setattr(following, "diagnose", lambda table: diagnosed.append(1) or diagnose(table))
    monkeypatch.setattr(time, "thread_time", lambda: len(diagnosed) * 4 * following.CPU_SHARE)
    journals, follower = begun(Job.healthy(2, 100)), Follower(RUNS)
    first_lines = []
    for count in (20, 40, 60):
        journals.write(count)
        follower.refresh()
        first_lines.append(view.plain(status_of(follower, RUNS)).splitlines()[0])
        clock.sleep(2.1)
    assert first_lines == [
        "RUNNING  step 19, 0 s ago",
        "RUNNING  step 39, 0 s ago  verdict as of step 19",
        "RUNNING  step 59, 0 s ago",
    ]


def test_once_prints_plain_text_without_a_terminal(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    begun(Job.healthy(1, 100, noise=0), 30, host="\x1b[2J[bold]\u202e")
    assert watch(RUNS, once=True) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[:4] == [
        "RUNNING  step 29, 0 s ago",
        "1 rank, run run, simulated",
        "",
        "No fault found.",
    ]
    assert lines[4:] == [
        "",
        "Speed        104 ms a step, 39,385 tokens/s",
        "Phases       backward 53%, forward 29%, optimizer_step 8%, dataloading 5%, "
        "gradient_sync 4%, other 2%",
        "Loss         2.564, from 10 at first",
        "Peak memory  3.0 GB on the host",
        "",
        "rank  host                 own work  doing",
        r"   0  \x1b[2J[bold]\u202e    100 ms  backward 55.0 ms: backward (project/train.py:12)",
    ]


def test_once_waits_to_tell_a_dead_job_from_a_wrong_clock(capsys, clock):
    begun(Job.healthy(2, 100))
    clock.sleep(600)
    watch(RUNS, once=True)
    printed = capsys.readouterr()
    assert printed.err == "Waiting for a sign of life from ranks 0-1.\n"
    assert printed.out.startswith("SILENT  step 19, 10.1 min ago\n")
    assert reported()[0].headline in printed.out


@pytest.mark.parametrize(("writes", "state"), [(True, "running"), (False, "silent")])
def test_a_report_waits_to_see_whether_a_collectors_file_grows(writes, state, monkeypatch, clock):
    journals, file = begun(Job.healthy(1, 100)), Path("spans.jsonl")
    source = Input("journals", journals.folders)

    def collect():
        with file.open("a") as lines:
            lines.writelines(f"{otlp_json.dumps(each)}\n" for each in source.read())

    def sleep(seconds):
        clock.sleep(seconds)
        if writes and seconds:
            journals.write(30)
            collect()

    collect()
    clock.sleep(60)
    monkeypatch.setattr(time, "sleep", sleep)
    summary = RunReport(read_run(file))

    assert (summary.state, summary.iterations) == (state, 30 if writes else 20)


def test_without_a_terminal_a_view_is_printed_when_the_verdict_changes(capsys, monkeypatch, clock):
    journals, counts = begun(slow(steps=200, since=60)), iter(range(40, 201, 20))

    def sleep(seconds):
        clock.sleep(seconds)
        if (count := next(counts, None)) is None:
            raise KeyboardInterrupt
        journals.write(count)

    monkeypatch.setattr(time, "sleep", sleep)
    monkeypatch.setattr(following, "CPU_SHARE", np.inf)
    assert watch(RUNS, once=False) == 0
    verdicts = [each.splitlines()[4][:23] for each in capsys.readouterr().out.split("--- ")[1:]]
    assert list(dict.fromkeys(verdicts)) == ["No fault found: no rank", "Rank 1 on node0 is slow"]
    assert len(verdicts) < 6


def test_what_cannot_be_watched_is_refused():
    with pytest.raises(Unreadable, match="otel_runs holds no run"):
        watch(RUNS, once=True)
    Path("spans.jsonl").touch()
    with pytest.raises(Unreadable, match="watch follows journals"):
        watch(Path("spans.jsonl"), once=False)


@pytest.mark.parametrize(
    "path", [each for each in samples.RUNS if each.is_dir()], ids=lambda p: p.name
)
def test_a_stored_run_of_any_format_is_shown_and_listed_with_its_verdict(
    path, capsys, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    expected = json.loads(samples.verdict_file(path).read_text())
    with samples.years_later():
        watch(path, once=True)
        shown = capsys.readouterr().out.splitlines()
        runs(path, as_json=True)
    [listed] = json.loads(capsys.readouterr().out)

    assert shown[0].startswith(expected["state"].upper())
    assert set(expected["verdict"]) <= set(shown)
    assert all(listed[key] == expected[key] for key in ("state", "status", "iterations"))


@pytest.mark.parametrize(("columns", "lines"), [(80, 24), (40, 10), (200, 60), (2, 2)])
def test_the_view_fits_the_screen_and_keeps_the_verdict(columns, lines):
    job = slow(ranks=24)
    job.work["forward"][8:14] += 0.06
    begun(job, 60)
    status = look(Follower(RUNS))
    shown = view.screen(status, Console(width=columns, height=lines)).plain.splitlines()
    assert len(shown) <= lines
    if columns >= 40:
        assert max(map(len, shown)) <= columns
        assert headlines(status)[0] in " ".join(shown)
    if columns >= 80:
        assert {"Speed", "Phases", "Loss", "Peak", "rank"} <= {x.split(" ")[0] for x in shown}
