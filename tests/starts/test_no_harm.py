"""A script does the same, although we are there from its launch."""

import os
from pathlib import Path

import pytest

from otel_train.cli.run import launch
from otel_train.store.journal.frames import Frame
from otel_train.store.journal.segments import Journal
from tests.diagnose.scenarios import report_of
from tests.starts.running import command, job, names, write

IN_A_SHELL = ["sh", "-c", "python train.py"]
AS_A_RANK = ["env", "RANK=0", "WORLD_SIZE=2", "python", "train.py"]


@pytest.mark.parametrize("words", [["train.py"], AS_A_RANK])
def test_a_script_chooses_its_temporary_folder(words):
    text = "import os, tempfile; os.environ['TMPDIR'] = os.getcwd(); print(tempfile.gettempdir())"
    write(text, loop=False)
    assert command(*words).stdout == f"{os.getcwd()}\n"


def test_a_module_beside_the_script_goes_before_one_that_we_use():
    os.mkdir("tools")
    write("KEY = 7", "tools/secrets.py", loop=False)
    write("from secrets import KEY; print(KEY)", "tools/fetch.py", loop=False)
    assert command("sh", "-c", "python tools/fetch.py").stdout == "7\n"


def test_a_file_that_gets_the_journals_descriptor_is_left_alone():
    journal = Journal(Path("journal"), 1 << 20)
    journal.append(Frame(b"first", 0, 1))
    with open("theirs", "wb") as theirs:
        number = os.dup2(theirs.fileno(), journal._file.number)
    journal.append(Frame(b"second", 1, 1))
    journal.close()
    os.close(number)  # It is still open.
    assert (Path("theirs").read_bytes(), len(os.listdir("journal"))) == (b"", 2)


@pytest.mark.parametrize(
    "ending",
    [
        "os._exit(0)",
        "os.execvp('true', ['true'])",
        "os.environ['OTEL_SDK_DISABLED'] = 'true'\n"
        "while os.path.exists('otel_runs'): time.sleep(0.01)\n1 / 0",
    ],
)
def test_a_script_that_is_no_job_leaves_no_run(ending):
    text = "import os, pickle, time\nprint(pickle.loads(pickle.dumps(os._exit)) is os._exit)\n"
    write(text + ending, loop=False)
    assert (command(*IN_A_SHELL, env={"PYTHONUNBUFFERED": "1"}).stdout, names()) == ("True\n", [])


def test_a_command_that_is_stopped_leaves_no_temporary_file():
    os.mkdir("tmp")
    write("import os; os.kill(os.getpid(), 15)", loop=False)
    done = command("python", "-u", "train.py", env={"TMPDIR": os.path.abspath("tmp")})
    assert (done.returncode, os.listdir("tmp"), names()) == (-15, [], ["train"])


def test_a_list_that_a_full_disk_has_cut_is_read(monkeypatch):
    monkeypatch.setenv("_OTEL_TRAIN_LISTS", "list")
    Path(f"list{launch.RUNS}").write_text('[12, {"run_id')
    assert not launch.has_runs()


@pytest.mark.parametrize(
    ("ending", "lines"),
    [
        ("exit(3)", [[2]]),
        ("try: sys.exit(3)\nfinally: pass", [[2]]),
        ("raise SystemExit(3)", [[]]),
        ("try: sys.exit(3)\nexcept SystemExit: pass", []),
        ("import atexit, pickle; atexit.register(pickle.loads(pickle.dumps(exit)), 3)", []),
    ],
)
def test_a_rank_has_failed_only_if_its_exit_was_not_caught(ending, lines):
    write(f"import sys\n{ending}", loop=False)
    done = command(*AS_A_RANK)
    failures = report_of("otel_runs")["failures"] if names() else []
    assert [[place["line"] for place in each["code"]] for each in failures] == lines
    assert done.returncode == (3 if lines else 0)


def test_a_job_that_leaves_at_once_with_0_has_finished():
    with job("import otel_train as ot; train(); ot.flush(); os._exit(0)") as started:
        assert started.wait() == [0]
    report = report_of("otel_runs")
    assert (report["state"], report["failures"], report["iterations"]) == ("finished", [], 3)
