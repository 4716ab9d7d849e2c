"""A new model is a new run, and whatever goes on with the same model is not."""

import contextlib
import copy
import gc
import io
import json
import os
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
import wandb
from torch import nn
from torch.utils.data import DataLoader

import otel_train as ot
from otel_train import cli
from otel_train.runtime import session
from otel_train.runtime.ranks import vote
from otel_train.store.journal import reader
from otel_train.store.reader.run import read_run
from otel_train.views.summary import RunReport
from otel_train.views.verdict import statements, status
from tests import jobs
from tests.gpu.devices import attached
from tests.wandb_files import offline_runs


class Net(nn.Module):
    def __init__(self, seconds=0.0):
        super().__init__()
        self.layer, self.seconds = nn.Linear(4, 4), seconds

    def forward(self, x):
        time.sleep(self.seconds)
        return self.layer(x)


def fit(model, steps, optimizer=None, *, loader=True):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    data = torch.ones(steps, 4)
    for x in DataLoader(data) if loader else data:
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def evaluate(model, batches=3):
    with torch.no_grad():
        for x in DataLoader(torch.ones(batches, 4)):
            model.eval()(x)
    model.train()


def reports():
    """The oldest first."""
    ot.shutdown()
    found = reader.by_run(reader.folders_below(Path("otel_runs")))
    return [RunReport(read_run(found[name][0].parent, name)) for name in reversed(found)]


def steps_by_run():
    return [each.iterations for each in reports()]


def doubts_models(report):
    return any("several models" in doubt for doubt in report.diagnosis.doubts)


def spans_by_run():
    runs = {}
    for span in jobs.recorded().spans:
        runs.setdefault(span["resource"]["train.run.id"], []).append(span)
    return list(runs.values())


def test_folds_that_reset_one_model_stay_one_run_and_the_report_says_so():
    model = Net()

    @ot.instrument
    def folds():
        for _ in range(2):
            for weight in model.parameters():
                torch.nn.init.normal_(weight, std=0.1)
            fit(model, 12, torch.optim.Adam(model.parameters()))

    folds()
    [found] = reports()
    assert [note for note in found.run.notes if "If the weights were reset" in note]


@pytest.mark.parametrize("loader", [True, False])
@pytest.mark.parametrize("calls", ["one for all", "one each"])
def test_each_fold_is_a_whole_run(calls, loader):
    def fold(steps):
        model = Net()
        model.itself = [model]
        time.sleep(0.05)
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.itself = optimizer
        if loader:
            evaluate(model, steps % 7)
        fit(model, steps, optimizer, loader=loader)

    def folds(fold):
        for steps in (20, 23, 5):
            fold(steps)

    ot.instrument(folds)(fold) if calls == "one for all" else folds(ot.instrument(fold))
    found = reports()
    assert [(each.iterations, each.state) for each in found] == [
        (steps, "finished") for steps in (20, 23, 5)
    ]
    assert not any(map(doubts_models, found))
    notes = [[note[:18] for note in each.run.notes] for each in found]
    assert notes == [[] if loader else ["No loader was seen"]] * 3
    for spans, steps in zip(spans_by_run(), (20, 23, 5), strict=True):
        by_id = {(each["trace_id"], each["span_id"]): each for each in spans}
        assert all((s["trace_id"], s["parent_id"]) in by_id for s in spans if s["parent_id"])
        parents = {s["span_id"]: by_id.get((s["trace_id"], s["parent_id"])) for s in spans}
        iterations = [each for each in spans if each["name"] == "iteration"]
        trained = [s for s in iterations if parents[s["span_id"]]["name"] == "training_loop"]
        assert [each["attributes"]["train.step"] for each in trained] == [*range(steps)]
        assert {each["attributes"]["train.epoch"] for each in trained} == {0}
        assert len(iterations) - steps == (steps % 7 if loader else 0)
        assert sum(each["name"] == "optimizer_init" for each in spans) == 1


def test_a_loop_that_breaks_inside_the_users_span():
    @ot.instrument
    def study():
        for width in (4, 8, 16):
            with ot.span("trial"):
                model = nn.Linear(4, width)
                optimizer = torch.optim.Adagrad(model.parameters())
                for step, x in enumerate(DataLoader(torch.ones(99, 4))):
                    if step == width:
                        break
                    model(x).sum().backward()
                    optimizer.step()

    study()
    assert steps_by_run() == [4, 8, 16]


def second_optimizer():
    fit(model := Net(), 25)
    fit(model, 25, torch.optim.Adam(model.parameters()))


def stages():
    model = nn.Sequential(Net(), Net())
    for trained, frozen in (model, model[::-1]):
        trained.requires_grad_(True), frozen.requires_grad_(False)
        fit(model, 25, torch.optim.SGD(trained.parameters(), lr=0.1))


def grown():
    fit(model := Net(), 25)
    larger = nn.Sequential(model, Net(0.004))
    fit(larger, 25, torch.optim.SGD(larger[1].parameters(), lr=0.1))


def average():
    model = Net()
    fit(model, 25, optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
    evaluate(torch.optim.swa_utils.AveragedModel(model))
    fit(model, 25, optimizer)


def late_critic():
    optimizer = fit(generator := Net(), 25)
    critic = Net(0.002)
    critics = torch.optim.SGD(critic.parameters(), lr=0.1)
    for step, x in enumerate(DataLoader(torch.ones(25, 4))):
        (critic(x) - critic(generator(x).detach())).sum().backward()
        critics.step()
        if step % 5 == 4:
            critic(generator(x)).sum().backward()
            optimizer.step()


def resumed(place="last.pt"):
    fit(model := Net(), 25)
    torch.save(model.state_dict(), place)
    del model
    getattr(place, "seek", int)(0)
    (model := Net()).load_state_dict(torch.load(place))
    fit(model, 25)


def resumed_from_memory():
    resumed(io.BytesIO())


def copied_state():
    fit(model := Net(), 25)
    (rebuilt := Net()).load_state_dict(model.state_dict())
    fit(rebuilt, 25)


def told():
    fit(Net(), 25)
    ot.set_step(25)
    fit(Net(), 25)


@pytest.mark.parametrize(
    "job",
    [
        second_optimizer,
        stages,
        grown,
        average,
        late_critic,
        resumed,
        resumed_from_memory,
        copied_state,
        told,
    ],
)
def test_the_same_model_stays_one_run(job):
    ot.instrument(job)()
    [report] = reports()
    assert report.iterations == 50
    assert not doubts_models(report)
    if job in (grown, late_critic):
        assert not [each for each in report.diagnosis.findings if each.kind == "slowdown"]


def test_a_resume_that_the_hooks_did_not_see_stays_one_run():
    model = Net()
    optimizer = ot.instrument(fit)(model, 10, torch.optim.Adam(model.parameters()))
    again = torch.optim.Adam((model := copy.deepcopy(model)).parameters())
    again.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    ot.instrument(fit)(model, 10, again)
    assert steps_by_run() == [20]


def test_weights_outside_any_module_are_not_taken_for_new_ones():
    weight = nn.Parameter(torch.ones(4))
    for _ in range(2):
        ot.instrument(lambda: fit(weight.mul, 10, torch.optim.SGD([weight], lr=0.1)))()
        gc.collect()
    assert steps_by_run() == [20]


def test_trials_from_one_pretrained_file_and_on_one_frozen_model_are_runs():
    torch.save(Net().state_dict(), "pretrained.pt")
    time.sleep(0.02)
    frozen = Net().requires_grad_(False)

    @ot.instrument
    def study():
        for _ in range(3):
            (head := Net()).load_state_dict(torch.load("pretrained.pt"))
            fit(nn.Sequential(frozen, head), 10, torch.optim.Adam(head.parameters()))
            torch.save(head.state_dict(), "best.pt")
            head.load_state_dict(torch.load("best.pt"))

    study()
    assert steps_by_run() == [10, 10, 10]


def probe():
    optimizer = fit(model := Net(0.001), 40)
    fit(Net(), 40)
    fit(model, 40, optimizer)


def made_together():
    models = [Net(seconds) for seconds in (0.001, 0.004, 0.008)]
    for model, optimizer in [(each, torch.optim.Adam(each.parameters())) for each in models]:
        fit(model, 40, optimizer)


@pytest.mark.parametrize("job", [probe, made_together])
def test_a_model_that_may_be_trained_again_gives_a_doubt_and_no_slowdown(job, caplog):
    ot.instrument(log_every=10)(job)()
    [report] = reports()
    assert doubts_models(report) and status(statements(report)) != "healthy"
    assert "slowdown" not in report.diagnosis.checked
    assert "slower" not in caplog.text


def test_a_failure_belongs_to_its_own_trial_and_pruning_is_none():
    class TrialPruned(Exception):
        pass

    @ot.instrument
    def trial(inputs, error=None):
        fit(nn.Linear(inputs, 4), 10)
        if error:
            raise error

    for arguments in [(4,), (5,), (4, TrialPruned()), (4, ValueError()), (4,)]:
        with contextlib.suppress(RuntimeError, TrialPruned, ValueError):
            trial(*arguments)
    states = [each.state for each in reports()]
    assert states == ["finished", "failed", "finished", "failed", "finished"]


@ot.instrument(wandb=False, detail="loop")
def dies_in_the_second(rank):
    fit(Net(), 5)
    fit(Net(), 2)
    os.abort()


def test_a_death_just_after_a_new_run_has_begun_is_seen():
    with jobs.Job(dies_in_the_second) as job:
        job.wait()
    first, second = reports()
    assert (first.state, status(statements(second))) == ("finished", "failure")


def test_on_a_gpu_each_run_has_its_own_times(warned):
    @ot.instrument
    def study(gpu):
        for seconds in (0.002, 0.008):
            model = Net()
            model.register_forward_hook(lambda *_, seconds=seconds: gpu.work(seconds))
            fit(model, 12)

    with attached("simulated") as gpu:
        study(gpu)
        runs = reports() and spans_by_run()
    for spans, seconds in zip(runs, (0.002, 0.008), strict=True):
        forwards = [each for each in spans if each["name"] == "forward"]
        assert len(forwards) == 12
        assert all(each["duration_s"] >= 0.9 * seconds for each in forwards[1:])
        assert "gpu.uuid" in forwards[-1]["resource"]
    assert not warned()


def test_many_trials_keep_no_model_and_no_thread(monkeypatch):
    monkeypatch.setattr(session, "MOST_MODELS", 12)
    weights, counts = [], []

    @ot.instrument
    def trial():
        fit(model := Net(), 3)
        torch.utils.swap_tensors(model.layer.bias, nn.Parameter(torch.zeros(4)))
        weights.append(weakref.ref(model.layer.weight))

    for _ in range(14):
        trial()
        counts.append(threading.active_count())
    gc.collect()
    assert not any(each() is not None for each in weights)
    assert counts[-1] <= counts[0] + 2
    assert steps_by_run() == [3] * 11 + [9]


def test_the_users_id_finds_all_models(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for _ in range(3):
        ot.instrument(run_id="team/cv")(fit)(Net(), 5)
    found = reports()
    assert [each.run.id for each in found] == ["team/cv", "team/cv-model2", "team/cv-model3"]
    assert "team/cv-model2 to team/cv-model3" in found[0].run.notes[0]
    assert cli.main(["runs", "team/cv", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)) == 3


def test_a_resume_with_sgd_is_said_to_lack_its_step():
    model = Net()
    torch.save(fit(model, 2).state_dict(), "sgd.pt")

    @ot.instrument
    def resume():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer.load_state_dict(torch.load("sgd.pt"))
        fit(model, 5, optimizer)

    resume()
    assert "SGD keeps no count" in reports()[0].run.notes[0]


@ot.instrument(wandb=False)
def on_ranks(rank, case):
    vote.PATIENCE_S = 0.5 if case == "rank 0 trains another" else 30
    for fold in range(2):
        model = Net()
        if case == "rank 0 resumes" and fold and rank == 0:
            model.load_state_dict(torch.load("last.pt"))
        if case != "rank 0 trains another" or not fold:
            fit(nn.parallel.DistributedDataParallel(model), 10)
        elif rank == 0:
            fit(model, 10)
        if rank == 0:
            torch.save(model.state_dict(), "last.pt")
    torch.distributed.barrier()


@pytest.mark.parametrize(
    ("case", "steps"),
    [("folds", [10, 10]), ("rank 0 resumes", [20]), ("rank 0 trains another", [20])],
)
def test_all_ranks_split_alike(case, steps):
    jobs.run(on_ranks, 2, case)
    found = reports()
    assert [each.iterations for each in found] == steps
    assert all(len(each.run.launches) == 1 and not each.missing_ranks for each in found)


@ot.instrument(log_every=10)
def with_wandb(rank, case):
    model = Net()
    for trial in range(2):
        if case != "one wandb run" or not trial:
            wandb.init(name=str(trial))
        fit(model if case == "one model" else Net(), 20, loader=case != "no loader")
        if case != "one wandb run" or trial:
            wandb.finish()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["a model each", "no loader", "one model", "one wandb run"])
def test_the_axis_starts_anew_with_each_wandb_run(case):
    jobs.run(with_wandb, 1, case)
    axes = [run.values("iteration") for run in offline_runs()]
    assert axes == ([[10, 20, 30, 40]] if case == "one wandb run" else [[10, 20], [10, 20]])
