"""`--baseline`, `--fail-on`, and the ways to name and list runs."""

import json
import os
import re
import shlex
import subprocess
import time
from pathlib import Path

import pytest
import torch

import otel_train as ot
from otel_train.base.settings import run_folder
from otel_train.cli import main
from otel_train.sensors import git as repository
from otel_train.sensors import software
from otel_train.store.reader.run import read_run
from tests import jobs
from tests.diagnose.synthetic import Job
from tests.models import loader, setup, update
from tests.report.spans import ranks_of, write_journals


def store(
    run_id,
    slower=1.0,
    *,
    tokens=None,
    steps=60,
    seed=0,
    noise=0.03,
    born=0.0,
    folder="otel_runs",
    **resource,
):
    job = Job.healthy(2, steps, seed=seed, noise=noise)
    for table in job.work.values():
        table *= slower
    job.communication_s *= slower
    job.tokens[:] = tokens
    ranks = ranks_of(job, born=born, start=born + 1, **{"train.run.id": run_id}, **resource)
    write_journals(run_folder(Path(folder), run_id), ranks)


@pytest.fixture
def command(capsys):
    def call(line):
        status = main(shlex.split(line))
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in line else out + err

    return call


def test_a_regression_is_the_headline_and_there_is_no_all_clear(command):
    store("main")
    store("new", 1.2, seed=1, born=100)
    status, report = command("report --baseline main --json")
    assert (status, report["status"]) == (0, "finding")
    assert report["verdict"] == ["This run is 20% slower than run main."]
    [found] = report["findings"]
    assert (found["kind"], found["phase"]) == ("regression", "backward")
    assert found["seconds_per_step"] == pytest.approx(0.021, rel=0.1)
    assert command("report --baseline main")[1].startswith("This run is 20% slower")


@pytest.mark.parametrize(
    ("slower", "tokens", "percent"), [(2, 200, 0), (1.8, 200, -10), (2.4, 200, 20), (0.6, 50, 20)]
)
def test_it_judges_by_throughput(slower, tokens, percent, command):
    store("main", tokens=100)
    store("new", slower, tokens=tokens, seed=1)
    status, report = command("report new --baseline main --json --fail-on regression")
    speed = report["baseline"]["speed"]
    assert (speed["unit"], speed["slower_percent"]) == ("tokens", pytest.approx(percent, abs=1))
    assert (status, bool(report["baseline"]["slower"])) == (
        (3, True) if percent > 0 else (0, False)
    )


@pytest.mark.parametrize("options", [{"steps": 3}, {"steps": 8, "noise": 0.5}])
def test_too_little_to_tell_is_no_all_clear(options, command):
    store("main", **options)
    store("new", 1.15, **options)
    status, report = command("report new --baseline main --json --fail-on inconclusive")
    assert status == 3 and "regression" not in report["checked"]
    assert "run main" in report["doubts"][-1]


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ("--fail-on any", 3),
        ("--fail-on finding", 3),
        ("--fail-on ' Hang, Regression'", 3),
        ("--fail-on regression --fail-on hang", 3),
        ("--fail-on straggler,input-bound,healthy", 0),
        ("--fail-on any --tolerance 15%", 0),
        ("--fail-on regresion", 1),
    ],
)
def test_fail_on(flags, status, command):
    store("main")
    store("new", 1.1, seed=1)
    assert command(f"report new --baseline main {flags}")[0] == status


def test_the_baseline_can_be_repeated(command):
    for seed, slower in enumerate((0.9, 1.0, 1.08)):
        store(f"main{seed}", slower, seed=seed)
    store("new", 1.1, seed=9)
    gate = "report new --json --fail-on regression,inconclusive --baseline main1"
    assert command(f"{gate} --baseline main1")[0] == 3
    status, report = command(f"{gate} --baseline main2 --baseline main0")
    assert (status, report["baseline"]["run_id"]) == (0, "main1")
    assert report["baseline"]["run_ids"] == ["main1", "main2", "main0"]
    assert (
        "middle one of 3 baselines" in ot.report("new", baseline=["main0", "main1", "main2"]).page
    )


def test_flags_that_could_never_fail_are_refused(command):
    store("main")
    assert command("report --fail-on regression") == (
        1,
        "otel-train: --fail-on regression needs a --baseline\n",
    )
    for flags in ("--fail-on ''", "--tolerance nan", "--tolerance=-1"):
        with pytest.raises(SystemExit):
            command(f"report {flags}")


def test_it_lists_what_differs(command):
    same = {"process.runtime.version": "3.12.1"}
    store("main", **same, **{"train.version.torch": "2.6", "vcs.ref.head.revision": "abc"})
    store("new", **same, **{"train.version.torch": "2.7", "gpu.name": "H100"})
    assert command("report new --baseline main --json")[1]["baseline"]["differences"] == {
        "git commit": {"before": "abc", "after": "unknown"},
        "torch": {"before": "2.6", "after": "2.7"},
        "GPU": {"before": "unknown", "after": "H100"},
    }
    assert re.search(r"torch +2.6 +2.7", command("report new --baseline main")[1])


def git(line):
    words = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *line.split()]
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout.strip()


@pytest.mark.parametrize("way", ["branch", "packed", "detached", "worktree"])
def test_the_commit_is_gits(way, monkeypatch, tmp_path):
    git("init")
    git("commit --allow-empty -m first")
    more = {
        "packed": "pack-refs --all",
        "detached": "checkout --detach",
        "worktree": "worktree add w",
    }
    git(more.get(way, "status"))
    monkeypatch.setattr("__main__.__file__", str(tmp_path / "w/scripts/train.py"), raising=False)
    assert software.describe()["vcs.ref.head.revision"] == git("rev-parse HEAD")


def test_uncommitted_changes_are_those_that_git_sees():
    def changes():
        found = repository.changes(Path("code").absolute(), 60)
        assert (found != "none") == bool(git("status --porcelain --untracked-files=no"))
        return found

    Path("code").mkdir()
    for name in ("code/train.py", "é.yaml", "untracked"):
        Path(name).write_text("1")
    for line in ("init", "add code é.yaml", "commit -m first"):
        git(line)
    os.utime("é.yaml", (1, 1))
    assert changes() == "none"
    Path("code/train.py").write_text("2")
    os.utime("code/train.py", (2, 2))
    assert (first := changes()).startswith("code/train.py (")
    Path("code/train.py").write_text("33")
    assert changes().startswith("code/train.py (") and changes() != first
    git("add code")
    Path("é.yaml").unlink()
    assert changes().startswith("é.yaml, staged files (")
    git("commit -a -m second")
    assert changes() == "none"
    git("update-index --index-version 4")
    assert repository.changes(Path.cwd(), 60) is None


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("--lr 0.1 --max_tokens 512 --tokenizer gpt2 --text-key body", None),
        ("--password 'a b' --hf-token=x --lr 1", "--password *** --hf-token=*** --lr 1"),
        ("db.password=-x +wandb.api_key=a seed=1", "db.password=*** +wandb.api_key=*** seed=1"),
        ("--use-auth --lr 1 --secret -abc=", "--use-auth --lr 1 --secret ***"),
        (f"--wandb-key {'k' * 20} -w {'3f' * 20}", "--wandb-key *** -w ***"),
        ("--data s3://me:pw@bucket/a?sig=1 --name 'a b'", "--data s3://bucket/a --name 'a b'"),
    ],
)
def test_arguments_are_recorded_without_secrets(given, stored, monkeypatch):
    monkeypatch.setattr("sys.argv", ["/home/me/train.py", *shlex.split(given)])
    assert software.describe()["process.command_line"] == f"train.py {stored or given}"


def test_it_lists_only_the_arguments_that_differ_or_says_that_nothing_does(command):
    for run_id, slower, more in (("main", 1, "8"), ("new", 1.2, "16 --amp"), ("same", 1.2, "8")):
        line = {"process.command_line": f"train.py --lr 0.1 seed=1 --workers {more}"}
        store(run_id, slower, **line, **{"train.git.changes": "none"})
    report = command("report new --baseline main --json")[1]
    assert report["baseline"]["differences"] == {
        "arguments": {"before": "--workers 8", "after": "--workers 16 --amp"}
    }
    assert report["findings"][0]["advice"].endswith("two runs: arguments.")
    text = command("report same --baseline main")[1]
    assert "Nothing that we record differs: world size, hosts, uncommitted changes, arg" in text


def test_a_run_records_its_versions_and_no_secret(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "--token", "hunter2"])
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    ot.instrument(lambda: update(*setup(), torch.ones(1, 4)))()
    ot.shutdown()
    run = read_run(Path("otel_runs"))
    assert run.launches[0].resources[0]["train.version.torch"] == torch.__version__
    assert not any(b"hunter2" in each.SerializeToString() for each in run.read_again())


@pytest.mark.parametrize("run_id", ["plain", "team/job 1", "data", ".hidden"])
def test_an_id_works_wherever_a_run_is_named(run_id, command):
    store(run_id)
    store("newer", born=100)
    store(run_id, folder="elsewhere")
    store("newer", folder="elsewhere")
    Path("data").mkdir()
    assert command("report --json")[1]["run_id"] == "newer"
    for name in (f"'{run_id}'", f"'elsewhere/{run_id}'", f"--run '{run_id}'"):
        assert command(f"report {name} --json")[1]["run_id"] == run_id
    assert command(f"export '{run_id}' -o spans.jsonl")[0] == 0
    assert command("report spans.jsonl --json")[1]["run_id"] == run_id
    assert command(f"report --baseline '{run_id}' --json")[1]["baseline"]["run_id"] == run_id
    Path("otel_runs").rename("gone")
    report = command(f"report elsewhere/newer --baseline '{run_id}' --json")[1]
    assert report["baseline"]["run_id"] == run_id


def test_both_runs_may_be_in_one_file_of_the_collectors(command):
    store("main")
    store("new", 1.2, born=100)
    for name in ("main", "new"):
        command(f"export {name} -o {name}.jsonl")
    Path("all.jsonl").write_text(Path("main.jsonl").read_text() + Path("new.jsonl").read_text())
    Path("otel_runs").rename("gone")
    assert command("report all.jsonl --baseline main --fail-on regression")[0] == 3


def test_the_list_of_runs(command, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    store("old/one", steps=20)
    store("new", born=100)
    Path("otel_runs/broken/a-rank00000").mkdir(parents=True)
    Path("otel_runs/broken/a-rank00000/0.v2.journal").write_text("nonsense")
    listed = {each["run_id"]: each for each in command("runs --json")[1]}
    assert list(listed) == ["broken", "new", "old/one"]
    old = listed["old/one"]
    assert (old["world_size"], old["iterations"], old["status"]) == (2, 20, "healthy")
    assert old["seconds"] == pytest.approx(1 + 20 * 0.105, rel=0.05)
    assert old["start"].startswith("2023-11-1") and listed["broken"]["start"] is None
    assert re.search(
        r"old/one +unknown +healthy +2023-11-1\S+ \S+ +3.\d+ s +2 +20", command("runs")[1]
    )


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert re.fullmatch(r"otel-train \d+\.\d+\S*\n", capsys.readouterr().out)


def augment(seconds):
    time.sleep(seconds)


def build(rank, extra_s):
    """A step takes 0.1 s and `extra_s` on any machine, as it makes up for waking late."""
    model, optimizer = setup()

    @ot.instrument
    def train():
        due_s = time.monotonic()
        for batch in loader(30, delay_s=0.02):
            update(model, optimizer, batch)
            now_s = time.monotonic()
            due_s = max(now_s, due_s + 0.1 + extra_s)
            time.sleep(due_s - now_s)
            extra_s and augment(extra_s)

    train()


@pytest.mark.slow
def test_the_documented_recipe_passes_ten_equal_runs_and_fails_a_tenth_more(command):
    [recipe] = re.findall(
        r'otel-train (report "\$COMMIT".*)', (jobs.ROOT / "docs/compare.md").read_text()
    )
    statuses = []
    for commit, extra_s in {"main": 0, **dict.fromkeys("0123456789", 0), "slow": 0.0105}.items():
        jobs.run(build, 1, extra_s, env={"OTEL_TRAIN_RUN_ID": commit})
        statuses.append(command(recipe.replace("$COMMIT", commit))[0])
    assert statuses == [0] * 11 + [3]
    assert (
        command("report slow --baseline main --json")[1]["baseline"]["code"][0]["function"]
        == "augment"
    )


def test_an_uneven_phase_that_has_most_of_a_regression_is_named(command):
    for run_id, seconds in (("main", 0.1), ("new", 0.14)):
        job = Job.healthy(1, 100)
        # As with two loader workers that deliver together: a wait, and then a step without.
        job.work["dataloading"][:, ::2] += seconds
        job.work["backward"][:, 1::2] += 0.1
        write_journals(Path("otel_runs", run_id), ranks_of(job, **{"train.run.id": run_id}))
    assert command("report new --baseline main --json")[1]["findings"][0]["phase"] == "dataloading"
