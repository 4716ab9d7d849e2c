"""Loops as people write them, in one process."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.frameworks.reading import UNFED, in_updates, inside, updates, values
from tests.models import BATCH, STEP, evaluate, loader, setup, update, weights
from tests.test_hooks import trace


def same_weights_and_spans(loop):
    trained = []

    def keeping(model, optimizer):
        loop(model, optimizer)
        trained.append(weights(model))

    keeping(*setup())
    captured = trace(keeping)
    assert trained[0] == trained[1]
    return inside(captured)


def test_autocast_with_a_scaler():
    def loop(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", init_scale=4)
        for batch in loader(3):
            with torch.autocast("cpu", torch.float16):
                loss = model(batch).float().square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()

    assert same_weights_and_spans(loop) == [STEP] * 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_no_forward(reentrant):
    def loop(model, optimizer):
        for batch in loader(3):
            checkpoint(model[1:], model[0](batch), use_reentrant=reentrant).mean().backward()
            optimizer.step()

    assert same_weights_and_spans(loop) == [STEP] * 3


def closure_of(model, optimizer, batch):
    def closure():
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        return loss

    return closure


@pytest.mark.parametrize(("batches", "step"), [(loader(2), STEP), ([torch.ones(2, 4)] * 2, UNFED)])
def test_a_closure_gives_the_spans_of_a_plain_loop(batches, step):
    def loop(model, optimizer):
        for batch in batches:
            assert optimizer.step(closure_of(model, optimizer, batch)).ndim == 0

    assert same_weights_and_spans(loop) == [step] * 2


def test_further_calls_of_a_closure_are_inside_the_step():
    def loop(model, _):
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3, max_eval=9)
        for batch in [torch.ones(2, 4)] * 2:
            optimizer.step(closure=closure_of(model, optimizer, batch))

    passes = ["forward", "backward"]
    step = ("iteration", [*passes, ("optimizer_step", passes * 2)])
    assert same_weights_and_spans(loop) == ["optimizer_init", step, step]


def test_two_optimizers_without_a_loader():
    def loop(model, optimizer):
        second = torch.optim.SGD(model[0].parameters(), lr=0.1)
        for batch in [torch.ones(2, 4)] * 2:
            model(batch).mean().backward()
            optimizer.step()
            second.step()

    step = ("iteration", [*UNFED[1], "optimizer_step"])
    assert same_weights_and_spans(loop) == ["optimizer_init", step, step]


@pytest.mark.parametrize("ahead", [1, 2])
def test_a_prefetching_loader(ahead):
    def prefetched(batches):
        queue = []
        for batch in batches:
            queue.append(batch)
            if len(queue) > ahead:
                yield queue.pop(0)
        yield from queue

    def loop(model, optimizer):
        for _ in range(2):
            for batch in prefetched(loader(5)):
                update(model, optimizer, batch)
            evaluate(model, prefetched(loader(4)))

    captured = trace(loop)
    assert in_updates(captured) == [10] * 4
    assert updates(captured) == list(range(10))
    assert updates(captured, "epoch") == [0] * 5 + [1] * 5
    assert values(captured.named("validation_loop"), "iterations") == [4, 4]


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
def test_a_stateful_loader_that_resumes_in_mid_epoch():
    from torchdata.stateful_dataloader import StatefulDataLoader

    before, resumed = (StatefulDataLoader(torch.ones(8, 4), 2) for _ in range(2))
    next(iter(before))
    resumed.load_state_dict(before.state_dict())

    def loop(model, optimizer):
        for _ in range(2):
            for batch in resumed:
                update(model, optimizer, batch)

    captured = trace(loop)
    assert inside(captured) == [STEP] * 7
    assert updates(captured, "epoch") == [0] * 3 + [1] * 4


def test_torchdatas_nodes():
    from torchdata import nodes

    def loop(model, optimizer):
        for batch in nodes.Loader(nodes.IterableWrapper([torch.ones(2, 4)] * 3)):
            update(model, optimizer, batch)

    assert inside(trace(loop)) == [STEP] * 3


@pytest.mark.parametrize(("batches", "step"), [(loader(2), STEP), ([torch.ones(2, 4)] * 2, UNFED)])
def test_a_metric_module_after_the_step_is_no_forward(batches, step):
    def loop(model, optimizer):
        for batch in batches:
            update(model, optimizer, batch)
            nn.L1Loss()(batch, batch)

    assert inside(trace(loop)) == [step] * 2


def test_a_module_that_is_a_whole_update():
    class Update(nn.Module):
        def forward(self, model, optimizer, batch):
            update(model, optimizer, batch)
            update(model, optimizer, batch)

    def loop(model, optimizer):
        for batch in loader(1):
            Update()(model, optimizer, batch)

    assert inside(trace(loop)) == [("iteration", STEP[1] + UNFED[1])]


@pytest.mark.parametrize(("saves", "same_id"), [(False, False), (False, True), (True, False)])
def test_a_batch_that_is_fetched_and_left_is_no_iteration(saves, same_id, monkeypatch):
    if same_id:
        monkeypatch.setattr("otel_train.hooks.torch.loaders.id", lambda _: 1, raising=False)

    def loop(model, optimizer):
        for index, batch in enumerate(loader(5)):
            if index == 1:
                break
            update(model, optimizer, batch)
        torch.save({}, "model.pt") if saves else evaluate(model, loader(1))

    last = "checkpoint_save" if saves else ("validation_loop", [BATCH])
    assert inside(trace(loop)) == [STEP, "dataloading", last]


def test_a_model_that_is_no_module_gets_advice_once(warned):
    def loop(model, optimizer):
        for batch in loader(3):
            (batch @ model[0].weight.T).mean().backward()
            optimizer.step()

    assert in_updates(trace(loop)) == [3, 0, 3, 3]
    [warning] = warned()
    assert "ot.forward()" in warning


def test_a_model_that_fx_traces_while_the_hooks_are_in_place():
    def loop(model, optimizer):
        traced = torch.fx.symbolic_trace(model)
        for batch in loader(2):
            update(traced, optimizer, batch)

    assert same_weights_and_spans(loop) == [STEP] * 2
