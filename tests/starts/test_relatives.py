"""Which of a command's processes leave a run."""

import os

import pytest

from otel_train.base import settings
from otel_train.runtime.ranks import identity
from otel_train.runtime.ranks.meeting import Meeting
from tests import jobs
from tests.diagnose.scenarios import report_of
from tests.frameworks.test_runner import forked, runs
from tests.starts.running import command, job, names, write

RANKS = "for r in 0 1; do RANK=$r WORLD_SIZE=2 MASTER_PORT=$$ python train.py & done; wait"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "left"),
    [
        ("python sound.py; python -c 'import absent'; python -m json.tool absent", []),
        ("python train.py; python train.py", ["train"] * 2),
        ("python calls.py", ["calls"]),
        ("python execs.py", ["train"]),
        ("python launches.py", ["train"]),
        (f"{RANKS}; {RANKS}", ["train"] * 2),
        (f"python fails.py; {RANKS}", ["train"]),
    ],
)
def test_scripts_without_torch(line, left):
    start = "import os, subprocess, sys\nwords = [sys.executable, 'train.py']\n"
    rank = "os.environ | {'RANK': '1', 'WORLD_SIZE': '2'}"
    scripts = {
        "sound": "",
        "fails": "raise OSError",
        "train": "import absent",
        "calls": "subprocess.run(words, check=True)",
        "execs": "os.execv(sys.executable, words)",
        "launches": f"subprocess.run(words, env={rank}, check=True)",
    }
    for name, text in scripts.items():
        write(start + text, f"{name}.py", loop=False)
    done = command("sh", "-c", line)
    assert (names(), "internal error" in done.stderr) == (left, False), done.stderr


@pytest.mark.parametrize("env", [{}, {"OTEL_TRAIN_RUN_ID": "given"}])
def test_helpers_that_fail_or_are_killed_before_and_after_training(env):
    text = """
        import multiprocessing
        def helpers():
            for target in (lambda: 1 / 0, lambda: os.kill(os.getpid(), 9)):
                helper = multiprocessing.get_context("fork").Process(target=target)
                helper.start()
                helper.join()
        helpers(), train(), helpers()
    """
    with job(text, env=env) as started:
        assert started.wait() == [0]
    report = report_of("otel_runs")
    assert (len(runs()), report["launches"], report["failures"]) == (1, 1, [])


def test_a_script_whose_pool_trains_is_a_launcher():
    text = """
        import multiprocessing, otel_train as ot
        from tests.receiver import eventually
        def trial():
            ot.instrument(run_name="trial")(train)()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(trial)
        eventually(lambda: len(os.listdir("otel_runs")) == 1)
    """
    with job(text) as started:
        assert started.wait() == [0], started.output()
    assert names() == ["trial"]


def test_ranks_that_train_without_a_group_are_runs_of_their_own():
    with job("train()", 2) as started:
        assert started.wait() == [0, 0]
    assert [len(list(run.glob("*-rank*"))) for run in runs()] == [1, 1]


def test_spawned_jobs_without_a_group_are_runs_of_their_own():
    with job("torch.multiprocessing.start_processes(train, (), 2, start_method='fork')") as started:
        assert started.wait() == [0]
    assert [report_of(run)["world_size"] for run in runs()] == [1, 1]


def test_the_watch_on_the_start_up_ends_with_the_first_step():
    text = """
        import threading
        from tests.receiver import eventually
        watched = lambda: any(each.name == "otel_train-start" for each in threading.enumerate())
        assert watched()
        train()
        eventually(lambda: not watched())
    """
    with job(text) as started:
        assert started.wait() == [0], started.output()


def test_the_launches_of_two_torchruns_are_two_runs(monkeypatch):
    loaded, ids = settings.load({}), set()
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")
    for agent in ("first", "second", "first"):
        os.makedirs(agent, exist_ok=True)
        error_file = os.path.abspath(f"{agent}/attempt_0/0/error.json")
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", error_file)
        own = identity.propose(loaded)
        ids.add((agent, Meeting.find(own, 0).join(own, loaded).run_id))
    assert len(ids) == len({run_id for _, run_id in ids}) == 2


@pytest.mark.parametrize(("end", "left"), [("os.kill(os.getpid(), 15)", []), ("1 / 0", ["serve"])])
def test_a_server_beside_the_job_leaves_a_run_only_if_it_raises(end, left):
    waits = "import glob\nfrom tests.receiver import eventually\n"
    write(f"{waits}eventually(lambda: os.path.exists('done'), 60)\n{end}", "serve.py")
    waits += "eventually(lambda: glob.glob('otel_runs/serve-*'), 60)\ntrain()\n"
    waits += "eventually(lambda: not glob.glob('otel_runs/serve-*'), 60)\nopen('done', 'w')"
    write(waits)
    with jobs.Job(each_script, 2, os.path.abspath("lists"), group=False) as started:
        started.wait()
    assert names() == [*left, "train"], started.output()


def each_script(rank, lists):
    """Two processes of one command, which are no ranks."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        os.environ.pop(name, None)
    os.environ["_OTEL_TRAIN_LISTS"] = lists
    return forked(rank, ["serve.py", "train.py"][rank])
