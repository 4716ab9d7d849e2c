"""A run begins at its launch."""

import time
from pathlib import Path

import pytest
import torch.distributed as dist

import otel_train as ot
from otel_train.sensors.places import Place
from otel_train.sensors.starting import StartNote
from tests import jobs
from tests.diagnose.scenarios import report_of
from tests.frameworks.test_runner import forked, runs
from tests.hangs.running import report_when
from tests.receiver import eventually
from tests.starts.running import SHORT_TIMEOUT, WORKS, command, job, names, places, write

DIRECT, IN_A_SHELL = ["train.py"], ["sh", "-c", "python train.py"]
JOIN = "torch.distributed.init_process_group('gloo')"


@pytest.mark.parametrize("words", [DIRECT, IN_A_SHELL])
def test_an_import_error_before_torch_has_its_line(words):
    text = """
        import sys
        print([name for name in ("numpy", "google.protobuf", "torch") if name in sys.modules])
        import absent
    """
    write(text, loop=False)
    done = command(*words)
    assert (done.returncode, done.stdout) == (1, "[]\n")
    assert "Rank 0 failed in start-up. ModuleNotFoundError" in done.stderr.splitlines()[-1]
    report = report_of("otel_runs")
    assert (report["status"], report["state"], report["doubts"]) == ("failure", "failed", [])
    assert [each["code"][0]["line"] for each in report["failures"]] == [4]


def test_a_crash_in_the_first_instant_has_its_line():
    text = """
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    """
    write(text, loop=False)
    command("train.py")
    [failure] = report_of("otel_runs")["failures"]
    assert (failure["kind"], failure["phase"]) == ("crash", "startup")
    assert failure["code"][0]["line"] == 4


def test_a_failed_start_reaches_the_collector_without_its_secret(receiver):
    env = {"OTEL_TRAIN_ENDPOINT": receiver.url, "HF_TOKEN": "hf_" + "k9" * 16}
    with job("raise OSError(os.environ['HF_TOKEN'])", env=env) as started:
        assert started.wait() == [1]
    sent = b"".join(each.SerializeToString() for each in receiver.requests)
    assert b"OSError" in sent and b"train.steps.startup" in sent and b"k9k9" not in sent


def test_the_session_goes_on_with_the_journal_under_the_scripts_settings(receiver):
    text = "import otel_train as ot; ot.init(run_name='mine', dir='there'); train()"
    with job(text, env={"OTEL_TRAIN_ENDPOINT": receiver.url}) as started:
        assert started.wait() == [0]
    assert "otel_train:" not in started.output()
    assert not Path("otel_runs").exists()
    report = report_of("there")
    assert (report["run_name"], report["state"], report["notes"]) == ("mine", "finished", [])
    assert len(receiver.received().named("iteration")) == 3


def test_a_stale_lock_is_a_hang_in_start_up():
    text = """
        from torch.utils.file_baton import FileBaton
        def load_extension():
            FileBaton("lock").wait()
        load_extension()
    """
    Path("lock").touch()
    with job(text, env=SHORT_TIMEOUT) as started:
        report = report_when(lambda report: report["hangs"])
        eventually(lambda: "in load_extension" in started.output())
    assert report["verdict"] == ["Rank 0 got stuck in start-up."]
    assert places(report["hangs"]) == [(0, "startup", "load_extension")]
    assert report_of("otel_runs")["status"] == "hang"


@pytest.mark.parametrize(
    "work", ["tokenize()", "subprocess.run([sys.executable, '-c', f'import os{WORKS}tokenize()'])"]
)
def test_a_start_up_that_works_is_never_stuck(work):
    text = f"import subprocess\nWORKS = {WORKS!r}\n{WORKS}\n{work}\ntrain()"
    with job(text, env={"OTEL_TRAIN_HANG_TIMEOUT": "0.2"}) as started:
        report_when(lambda report: "train.py" in report["verdict"][0])
        time.sleep(3)
        report = report_of("otel_runs")
        Path("go").touch()
        assert started.wait() == [0]
    assert report["verdict"][0].startswith("The job is still starting, at ")
    assert (report["status"], report["state"], report["hangs"]) == ("inconclusive", "running", [])
    assert report_of("otel_runs")["iterations"] == 3


@pytest.mark.parametrize("before", ["", JOIN])
def test_a_rank_that_waits_for_a_working_one_raises_no_alarm(before):
    wait = "torch.distributed.barrier()" if before else JOIN
    text = f"{WORKS}\n{before}\nif os.environ['RANK'] == '1': tokenize()\n{wait}\ntrain()"
    with job(text, 2, SHORT_TIMEOUT) as started:
        report_when(lambda report: "Rank 1 is still starting, at tokenize" in report["verdict"][0])
        time.sleep(3)
        assert report_of("otel_runs")["hangs"] == []
        Path("go").touch()
        started.wait()
    assert "no progress" not in started.output(0)
    assert (len(runs()), report_of("otel_runs")["hangs"]) == (1, [])


@pytest.mark.parametrize("before", ["", JOIN])
def test_an_idle_rank_that_the_others_wait_for_is_stuck(before):
    wait = "torch.distributed.barrier()" if before else JOIN
    text = f"import time\ndef load(): time.sleep(600)\n{before}\n"
    with job(f"{text}if os.environ['RANK'] == '1': load()\n{wait}", 2, SHORT_TIMEOUT):
        report = report_when(lambda report: "while rank 0 waits" in report["verdict"][0])
    assert report["verdict"][0].startswith("Rank 1 got stuck in start-up")
    assert (places(report["hangs"]), len(runs())) == ([(1, "startup", "load")], 1)


def test_a_rank_that_fails_before_the_group_leads():
    text = f"def load(): open('absent')\nif os.environ['RANK'] == '1': load()\n{JOIN}"
    with job(text, 2, SHORT_TIMEOUT):
        report = report_when(lambda report: report["failures"] and not report["notes"])
    assert report["verdict"][0] == "Rank 1 failed in start-up."
    assert (places(report["failures"]), len(runs())) == ([(1, "startup", "load")], 1)


def test_hosts_that_never_met_are_one_launch_of_a_run_with_an_id():
    for rank in (1, 0):
        env = {"OTEL_TRAIN_RUN_ID": "given", "MASTER_ADDR": f"host{rank}"}
        write(f"import os\nos.environ.update(RANK='{rank}', WORLD_SIZE='2')\n1 / 0", loop=False)
        with jobs.Job(forked, 1, "train.py", env=env) as started:
            assert started.wait() == [1]
    assert len({each.name[:16] for each in Path("otel_runs/given").iterdir()}) == 2
    report = report_of("otel_runs")
    assert (report["launches"], [each["rank"] for each in report["failures"]]) == (1, [1, 0])


@ot.instrument(hang_timeout=1)
def two_of_three_join(rank):
    if rank < 2:
        dist.init_process_group("gloo")


def test_ranks_that_are_stuck_in_joining_meet_also_without_the_command():
    with jobs.Job(two_of_three_join, 3, group=False):
        eventually(lambda: len(list(Path().glob("otel_runs/*/*/*.journal"))) == 2, 60)
        report = report_when(lambda report: "0-1" in report["verdict"][0])
    assert (
        report["verdict"][0] == "Rank 2 never joined, while ranks 0-1 wait in init_process_group."
    )


@pytest.mark.slow
def test_a_spawned_rank_that_is_killed_before_the_group_leads():
    write("""
        def rank(number, address):
            if number == 1:
                os.kill(os.getpid(), 9)
            train(number, address)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(rank, ("file://" + os.path.abspath("store"),), nprocs=2)
    """)
    command("train.py")
    report = report_of("otel_runs")
    assert (names(), report["world_size"], report["notes"]) == (["train"], 2, [])
    assert [(each["rank"], each["phase"]) for each in report["failures"]] == [(1, "startup")]


def test_a_note_survives_its_way_and_a_damaged_one_is_none():
    note = StartNote(3.0, 1.0, 60.0, Place("a.py", 1, "load", None), "lock", "a stack")
    assert StartNote.loads(note.dumps()) == note
    assert {StartNote.loads(text) for text in ("", "[]", "{}", '{"time_s": null}')} == {None}


@pytest.mark.slow
def test_a_launcher_prints_the_verdict_of_a_rank_that_fails_before_rank_0_has_a_run():
    write("""
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes
        ranks = {0: {"RANK": "1", "WORLD_SIZE": "2"}}
        words = {0: ("-u", "rank.py")}
        start_processes("job", sys.executable, words, ranks, DefaultLogsSpecs("logs")).wait()
    """)
    write("1 / 0", "rank.py", loop=False)
    assert "otel-train: Rank 1 failed in start-up." in command("train.py").stderr
