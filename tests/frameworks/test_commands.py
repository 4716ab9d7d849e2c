"""`otel-train run` with whatever people type, and the processes that this leads to."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests import jobs
from tests.frameworks.reading import updates
from tests.frameworks.test_runner import LOOP, RUN, forked, run, runs
from tests.receiver import free_port

BIN = Path(sys.executable).parent
SAYS = "import sys; print(sys.argv[1:]); sys.exit(3)"


@pytest.fixture(autouse=True)
def on_path(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{BIN}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(jobs.ROOT))


def command(*words):
    return subprocess.run(words, capture_output=True, text=True, timeout=170)


def program(path, interpreter, text):
    Path(path).write_text(f"#!{interpreter}\n{text}\n")
    Path(path).chmod(0o755)


@pytest.mark.parametrize(
    "words",
    [
        ["mine"],
        ["other"],
        ["./job.sh"],
        ["python", "job.py"],
        ["python", "-u", "job.py"],
        ["./job.py"],
    ],
)
def test_a_command_gets_its_arguments_and_gives_its_status(words):
    program("bin/mine", sys.executable, SAYS)
    program("bin/other", "/usr/bin/env python", SAYS)
    program("job.py", "/usr/bin/env python", SAYS)
    program("job.sh", "/bin/sh", 'python job.py "$@"')
    Path("mine").mkdir()
    done = command("otel-train", "run", *words, "--help", "two words", "$HOME")
    assert (done.returncode, done.stdout, done.stderr) == (
        3,
        "['--help', 'two words', '$HOME']\n",
        "",
    )


@pytest.mark.parametrize("words", [["--local_rank=1", "run"], ["run", "--local-rank=1"]])
def test_a_launchers_local_rank_is_passed_on(words):
    Path("job.py").write_text(SAYS)
    [flag] = set(words) - {"run"}
    assert command("otel-train", *words, "job.py", "x").stdout == f"['{flag}', 'x']\n"


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_command_once(send):
    Path("job.py").write_text(
        "import pathlib, signal, time\n"
        "signal.signal(signal.SIGUSR1, lambda *_: print('got', flush=True))\n"
        "print('ready', flush=True)\n"
        "time.sleep(100)"
    )
    words = ["otel-train", "run", "python", "-u", "job.py"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, start_new_session=True) as job:
        assert job.stdout.readline() == "ready\n"
        send(job.pid, signal.SIGUSR1)
        assert job.stdout.readline() == "got\n"
        # This is passed on only after the first has been.
        job.terminate()
        assert (job.stdout.read(), job.wait(30)) == ("", -signal.SIGTERM)


def test_a_command_of_another_python_runs_in_that_and_a_bare_script_in_the_shell(tmp_path):
    program("bin/python9", "/bin/sh", "echo another Python")
    program("tool", tmp_path / "bin/python9", "print('ours')")
    Path("bare").write_text("echo a shell")
    Path("bare").chmod(0o755)
    assert command("otel-train", "run", "./tool").stdout == "another Python\n"
    assert command("otel-train", "run", "./bare").stdout == "a shell\n"


def test_a_subprocess_keeps_its_own_sitecustomize_and_path(monkeypatch, tmp_path):
    Path("theirs").mkdir()
    Path("theirs/sitecustomize.py").write_text("mark = 'theirs'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "theirs"))
    says = "print(sitecustomize.mark, sys.path, 'otel_train' in sys.modules)"
    words = ["python", "-c", f"import sys, sitecustomize; {says}"]
    plain, traced = command(*words), command("otel-train", "run", *words)
    assert traced.stdout == plain.stdout and "theirs" in plain.stdout
    assert "nothing was traced" in traced.stderr


@pytest.mark.parametrize("ending", ["raise ValueError", "torch.save(model, 'm.pt')"])
def test_a_process_that_does_not_train_leaves_a_run_only_if_it_fails(ending):
    Path("train.py").write_text(
        f"{LOOP}model = torch.nn.Linear(4, 1).eval().requires_grad_(False)\n"
        f"for batch in loader(1200, 1): model(batch)\n{ending}"
    )
    with jobs.Job(forked, 1, "train.py") as job:
        assert job.wait() == [int("raise" in ending)]
    assert len(runs()) == ("raise" in ending)


def test_validation_before_the_first_update_is_kept():
    run("""
        model = torch.nn.Linear(4, 1).eval()
        with torch.no_grad():
            for batch in loader(2): model(batch)
        train()
    """)
    assert len(jobs.recorded().named("iteration", mode="validation")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "sys.exit(2)", "1 / 0"])
def test_a_subprocess_in_another_folder_is_traced_and_judged_at_the_end(ending):
    Path("otel-train-demo").mkdir()
    Path("otel-train-demo/worker.py").write_text(f"{LOOP}train()\n{ending}")
    words = [str(Path("otel-train-demo/worker.py").absolute())] if ending else ["-m", "worker"]
    done = jobs.script(
        "import subprocess, sys, torch\n"
        f"subprocess.run([sys.executable, *{words}], cwd='otel-train-demo')",
        launcher=RUN,
    )
    [folder] = runs()
    assert folder.name.startswith("worker-") and updates(jobs.recorded()) == [0, 1, 2]
    last = done.stderr.splitlines()[-1]
    assert last.endswith(f"The run is in {folder}") and "found no" not in done.stderr
    assert ("Too few steps" in last) == (not ending), last


@pytest.mark.slow
def test_the_last_line_names_a_second_fault():
    done = jobs.script(
        f"{LOOP}model = torch.nn.Linear(4, 1)\n"
        "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
        "for batch in loader(20):\n"
        "    (model(batch).sum() * float('nan')).backward(); optimizer.step()\n"
        "1 / 0",
        launcher=RUN,
    )
    last = done.stderr.splitlines()[-1]
    assert "ZeroDivisionError" in last and "NaN" in last, last


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_a_launcher_behind_it(launcher):
    Path("train.py").write_text(
        f"{LOOP}torch.distributed.init_process_group('gloo'); train()\n"
        "torch.distributed.destroy_process_group()"
    )
    port = free_port()
    words = {
        "torchrun": f"torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
        "accelerate": f"accelerate launch --multi_gpu --num_processes 2 --main_process_port {port}",
    }
    done = command("otel-train", "run", *words[launcher].split(), "train.py")
    assert done.returncode == 0, done.stderr
    assert [updates(jobs.recorded(), rank=rank) for rank in (0, 1)] == [[0, 1, 2]] * 2
    assert done.stderr.count("The run is in") == len(runs()) == 1
