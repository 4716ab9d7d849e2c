"""Everyday loops whose figures are easy to get wrong."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import otel_train as ot
from tests import jobs
from tests.diagnose.cases import Net, batches
from tests.diagnose.scenarios import report_of
from tests.gpu.devices import traced


class Adapted(nn.Module):
    """Only the blocks from `first` on are trained, as with adapters on a frozen model."""

    def __init__(self, first):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(4, 4).requires_grad_(i >= first) for i in range(3))

    def forward(self, x, slow_s):
        x = x.clone().requires_grad_()
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True)
        x.register_hook(lambda _: time.sleep(0.01 + slow_s))
        return x


@ot.instrument(wandb=False)
def with_reentrant_checkpoints(rank, first):
    model = nn.parallel.DistributedDataParallel(Adapted(first))
    optimizer = torch.optim.SGD(model.module.blocks[first:].parameters(), lr=0.01)
    for x in batches(15):
        model(x, 0.1 * rank).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("first", [0, 2])
def test_ddps_wait_inside_a_reentrant_checkpoint_is_no_work(first):
    jobs.run(with_reentrant_checkpoints, 2, first)
    report = report_of("otel_runs")
    assert [(each["rank"], each["phase"]) for each in report["stragglers"]] == [(1, "backward")]
    assert report["ranks"][0]["phases"]["gradient_sync"] > 0.07


def learner():
    model = nn.Linear(4, 4)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def learn(loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize("logs", [False, True])
def test_a_gans_losses_are_not_added_up_and_its_penalty_is_a_backward_pass(logs):
    def train():
        (critic, d), (maker, g) = learner(), learner()
        for step, x in enumerate(batches(12)):
            x.requires_grad_()
            [slope] = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
            learn(critic(x).mean() + slope.square().mean(), d)
            if step % 3 == 2:
                learn(critic(maker(x)).mean() + 100, g)
            if logs:
                ot.log(loss=1.5)

    captured, report = traced(train, "runs")
    assert report["iterations"] == 12
    assert report["loss"] == ({"first": 1.5, "last": 1.5} if logs else None)
    assert ["Several optimizers" in note for note in report["notes"]] == ([] if logs else [True])
    assert len(captured.named("backward", step=0)) == 2


@pytest.mark.parametrize("in_stages", [False, True])
def test_optimizers_that_share_a_loss_or_follow_each_other_keep_it(in_stages):
    def train():
        model, first = learner()
        second = torch.optim.Adam(model.parameters())
        for step, x in enumerate(batches(8)):
            (0 * model(x).sum() + step).backward()
            for optimizer in [(first, second)[step >= 4]] if in_stages else (first, second):
                optimizer.step()

    report = traced(train, "runs")[1]
    assert (report["loss"], report["notes"]) == ({"first": 0, "last": 7}, [])


def test_an_attack_in_validation_is_no_training():
    def train():
        net = Net(0)
        net.fit(batches(3))
        for x in batches(4):
            torch.autograd.grad(net.eval()(x.requires_grad_()).sum(), x)

    captured, report = traced(train, "runs")
    assert report["iterations"] == 3
    assert captured.named("validation_loop")[0]["attributes"]["train.iterations"] == 4


def test_optimizers_that_take_turns_without_a_loader_say_what_a_step_is():
    def train():
        learners = [learner() for _ in range(3)]
        for _ in range(5):
            for model, optimizer in learners:
                learn(model(torch.ones(4)).sum(), optimizer)

    report = traced(train, "runs")[1]
    assert report["iterations"] == 15 and report["loss"] is None
    assert "a step here is one optimizer's update" in report["notes"][-1]


@pytest.mark.parametrize(("logged", "tokens"), [({}, 10), ({"tokens": 7}, 7)])
def test_an_attention_mask_counts_the_tokens(logged, tokens):
    rows = [{"input_ids": torch.ones(4), "attention_mask": torch.arange(4) < n} for n in (1, 4)]

    def train():
        model, optimizer = learner()
        for index, batch in enumerate(DataLoader(rows * 6, batch_size=2)):
            model(batch["input_ids"]).sum().backward()
            if index % 2:
                optimizer.step()
                ot.log(**logged)

    steps = traced(train, "runs")[0].named("iteration")
    assert [span["attributes"]["train.tokens"] for span in steps] == [tokens] * 3


@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_step_is_marked_wherever_the_optimizer_decides_it(fused):
    def train():
        model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        for step, x in enumerate(batches(3)):
            optimizer.zero_grad()
            scaler.scale(model(x).sum() * (torch.inf if step == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()

    steps = traced(train, "runs")[0].named("optimizer_step")
    assert [span["attributes"].get("train.skipped") for span in steps] == [None, True, None]


class SlowDisk:
    def __reduce__(self):
        time.sleep(0.3)
        return int, ()


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("waits", [False, True])
def test_a_save_in_another_thread_blocks_only_a_loop_that_waits_for_it(marked, waits):
    def save():
        with ot.checkpoint_save("saved.pt") if marked else contextlib.nullcontext():
            torch.save(SlowDisk(), "saved.pt")

    def train():
        net = Net(0.03)
        with ThreadPoolExecutor(1) as pool:
            for step, x in enumerate(batches(36)):
                net.update(net(x).mean())
                if step in (2, 8):
                    saved = pool.submit(save)
                    waits and saved.result()

    captured, report = traced(train, "runs")
    writes = captured.named("checkpoint_write")
    assert [span["duration_s"] >= 0.3 for span in writes] == [True, True]
    assert writes[0]["attributes"]["train.checkpoint.path"] == "saved.pt"
    saves = report["pauses"]["checkpoint_save"]
    assert saves["count"] == 2 and (saves["mean"] >= 0.25 if waits else saves["mean"] == 0)
    assert ("checkpoint_stall" in [each["kind"] for each in report["findings"]]) == waits


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_own_background_save_is_listed_once():
    def train():
        net = Net(0)
        for step, x in enumerate(batches(2)):
            net.update(net(x).mean())
            dcp.async_save(net.state_dict(), checkpoint_id=f"saved-{step}").result()

    assert len(traced(train, "runs")[0].named("checkpoint_save")) == 2
