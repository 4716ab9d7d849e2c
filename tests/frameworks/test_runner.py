"""`otel-train run`, on scripts that say nothing of otel_train."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from otel_train.cli import main
from tests import jobs
from tests.frameworks import language
from tests.frameworks.reading import in_updates, inside, updates
from tests.models import STEP

RUN = ["-m", "otel_train", "run"]
LOOP = """
import os, sys, torch
from tests.models import loader, setup, update

def train(rank=None, address=None, fails=False, **options):
    if address:
        torch.distributed.init_process_group("gloo", address, rank=rank, world_size=2)
    model, optimizer = setup()
    if torch.distributed.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    for batch in loader(3, **options):
        update(model, optimizer, batch)
        if fails:
            raise ValueError("out of memory")
"""
INTROSPECTION = """
import atexit, pickle, sys, __main__

class Mine: ...

print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name)
print(type(__loader__).__name__, sorted(globals()), vars(__main__) is globals())
print("torch" in sys.modules)
atexit.register(lambda: print(len(pickle.dumps(Mine()))))
exec(sys.argv[1])
"""


def python(*arguments):
    environment = {**os.environ, "PYTHONPATH": str(jobs.ROOT)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def forked(rank, *arguments):
    """The command, in a process that has torch imported already."""
    return main(["run", *arguments])


def run(text, *arguments, **options):
    Path("train.py").write_text(LOOP + textwrap.dedent(text))
    return jobs.run(forked, 1, "train.py", *arguments, **options)


def runs():
    return list(Path("otel_runs").glob("*"))


@pytest.mark.parametrize(
    ("target", "ending"),
    [
        (["folder/__main__.py"], "pass"),
        (["./link.py"], "sys.exit(3)"),
        (["folder"], "1 / 0"),
        (["-m", "folder"], "sys.exit('no data')"),
        (["link.py"], "raise KeyboardInterrupt"),
    ],
)
def test_the_script_sees_and_ends_as_under_python(target, ending):
    Path("folder").mkdir()
    Path("folder/__main__.py").write_text(INTROSPECTION)
    Path("link.py").symlink_to("folder/__main__.py")
    arguments = [*target, ending, "--help", "-m", "--", "two words"]
    plain, traced = python(*arguments), python(*RUN, *arguments)
    assert "two words" in plain.stdout
    assert (traced.returncode, traced.stdout) == (plain.returncode, plain.stdout)
    if ending == "1 / 0":
        assert traced.stderr.splitlines()[-2] == plain.stderr.splitlines()[-1]
        assert "failed in start-up" in traced.stderr.splitlines()[-1]
    elif plain.returncode:
        assert traced.stderr.splitlines()[-1:] == plain.stderr.splitlines()[-1:]
    else:
        assert "nothing was traced" in traced.stderr
    assert len(runs()) == (ending == "1 / 0")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "usage"), (["-m"], "usage"), (["--log-every", "5"], "usage"), (["absent.py"], "absent")],
)
def test_a_wrong_command(arguments, message, capsys):
    assert main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_wrong_setting_stops_it_before_the_script(monkeypatch, capsys):
    monkeypatch.setenv("OTEL_TRAIN_LOG_EVERY", "often")
    assert main(["run", "train.py"]) == 2
    assert "OTEL_TRAIN_LOG_EVERY" in capsys.readouterr().err


def test_a_loop_with_loader_workers_and_other_helpers():
    job = run("""
        import multiprocessing
        context = multiprocessing.get_context("fork")
        with context.Pool(1) as pool:
            pool.apply(train)
        helper = context.Process(target=lambda: torch.save(setup()[0], "model.pt"))
        helper.start()
        helper.join()
        train(num_workers=2, multiprocessing_context="fork")
    """)
    captured = jobs.recorded()
    assert inside(captured) == ["optimizer_init", *[STEP] * 3]
    assert captured.spans[0]["resource"]["service.name"] == "train"
    assert len(runs()) == 1
    assert "otel_train:" not in job.output()


def test_a_crash():
    Path("train.py").write_text(f"{LOOP}train(fails=True)")
    with jobs.Job(forked, 1, "train.py") as job:
        assert job.wait() == [1]
    assert [span["status"] for span in jobs.recorded().named("iteration")] == ["ERROR"]


def test_no_iterations_gets_advice_once():
    output = run("for batch in loader(3): setup()[0](batch)").output()
    assert output.count("otel_train:") == output.count("ot.iterations") == 1


@pytest.mark.parametrize(
    "ending", ["ot.init(run_name='mine'); train()", "ot.instrument(run_name='mine')(train)()"]
)
def test_a_script_with_settings_of_its_own(ending):
    job = run(f"import otel_train as ot; setup(); {ending}")
    captured = jobs.recorded()
    assert inside(captured) == ["optimizer_init", *[STEP] * 3]
    assert captured.spans[0]["resource"]["service.name"] == "mine"
    assert "otel_train:" not in job.output()


@pytest.mark.parametrize(("method", "ranks"), [("spawn", 1), ("fork", 2)])
@pytest.mark.slow
def test_ranks_that_the_script_starts(method, ranks):
    job = run(f"""
        if __name__ == "__main__":
            torch.save(setup()[0], "start.pt")
            address = "tcp://127.0.0.1:" + os.environ["MASTER_PORT"]
            given = (address if {ranks} > 1 else None,)
            torch.multiprocessing.start_processes(train, given, {ranks}, start_method={method!r})
            torch.load("start.pt", weights_only=False)
    """)
    captured = jobs.recorded()
    assert [in_updates(captured, rank=rank) for rank in range(ranks)] == [[3] * 4] * ranks
    assert len(runs()) == 1
    assert not captured.named("checkpoint_save")
    assert "no training iterations" not in job.output()


@pytest.mark.slow
def test_a_spawned_rank_that_crashes():
    run("""
        try:
            torch.multiprocessing.start_processes(train, (None, True), start_method="fork")
        except torch.multiprocessing.ProcessRaisedException as error:
            assert "out of memory" in str(error)
    """)
    [failed] = jobs.recorded().named("iteration")
    assert failed["events"][0]["attributes"]["exception.message"] == "out of memory"


@pytest.mark.slow
def test_torchrun():
    script = f"{LOOP}torch.distributed.init_process_group('gloo'); train()"
    script += "; torch.distributed.destroy_process_group()"
    done = jobs.script(script, launcher=[*jobs.torchrun(2), *RUN])
    assert done.returncode == 0, done.stderr
    captured = jobs.recorded()
    assert [updates(captured, rank=rank) for rank in (0, 1)] == [[0, 1, 2]] * 2
    assert len(captured.named("training_loop")) == len(runs()) == 1


def test_hugging_faces_trainer_gets_the_callback():
    run("""
        del os.environ["RANK"], os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
        from tests.frameworks import trainers
        setup()
        trainers.huggingface("out")
    """)
    captured = jobs.recorded()
    language.check_two_epochs(captured)
    language.check_counts(captured)


@pytest.mark.slow
def test_lightning_gets_the_callback_also_in_the_rank_that_it_starts():
    script = """
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            os.environ.pop(name) if os.environ.get("LOCAL_RANK", "0") == "0" else None
        from tests.frameworks import language, lit
        trainer = lit.trainer([], 2, accumulate_grad_batches=4, max_epochs=2)
        trainer.fit(lit.Module(), language.batches(20), language.batches(4))
        for child in getattr(trainer.strategy.launcher, "procs", ()):
            assert child.wait() == 0
    """
    run(script, env={"PYTHONPATH": str(jobs.ROOT)})
    captured = jobs.recorded()
    language.check_two_epochs(captured, ranks=2)
    language.check_counts(captured, ranks=2)
