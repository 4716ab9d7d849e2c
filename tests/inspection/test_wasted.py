"""Wasted training is found in real loops, and sound loops that look like it are left alone."""

import contextlib
import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import otel_train as ot
from otel_train.diagnose.diagnosis import diagnose
from otel_train.diagnose.findings import UNSYNCHRONIZED, WASTED_TRAINING
from otel_train.diagnose.table.inspections import Inspection, KeptInspections
from otel_train.store.reader.run import read_run
from otel_train.testing import capture
from tests import jobs
from tests.diagnose.synthetic import Job, table_of


def wasted(folder):
    diagnosis = diagnose(read_run(Path(folder)).launches[-1].table)
    return [each for each in diagnosis.findings if each.kind in WASTED_TRAINING]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 8))


def batches(seed=0, steps=26):
    data = torch.randn(steps, 8, 8, generator=torch.Generator().manual_seed(seed))
    return DataLoader(data, batch_size=None)


def fit(model, data=None, optimizer=None, before=None, after=None, context=contextlib.nullcontext):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    for step, x in enumerate(data or batches()):
        optimizer.zero_grad()
        with context():
            model(x).square().mean().backward()
        if before:
            before()
        optimizer.step()
        if after:
            after(step)


def scheduled(factor, steps=50):
    optimizer = torch.optim.SGD((model := network()).parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    fit(model, batches(steps=steps), optimizer, after=lambda step: schedule.step())


def schedule_ends_early():
    scheduled(lambda step: max(0, 1 - step / 15))


def trains_a_copy():
    fit(copy.deepcopy(model := network()), optimizer=torch.optim.SGD(model.parameters()))


def clears_too_soon():
    fit(model := network(), before=model.zero_grad)


def starts_at_zero():
    for each in (model := network()).parameters():
        nn.init.constant_(each, 0.0 if each.numel() > 8 else 1.0)
    fit(model)


def warms_up_and_decays():
    scheduled(lambda step: max(0, min((step - 10) / 10, (40 - step) / 20)))


def last_layer_starts_at_zero():
    nn.init.zeros_((model := network())[2].weight)
    fit(model)


def mostly_frozen():
    (model := network()).requires_grad_(False)[2].bias.requires_grad_()
    fit(model)


def updates_by_hand():
    """The optimizer only carries the schedule."""

    def update():
        for each in model.parameters():
            each.data -= 0.01 * each.grad
        model.zero_grad()

    fit(model := network(), before=update)


def experts_take_turns():
    class Experts(nn.ModuleList):
        def forward(self, x):
            chosen = int(x.abs().sum() * 100) % len(self)
            return sum(each(x) * float(at == chosen) for at, each in enumerate(self))

    fit(Experts(nn.Linear(8, 8) for _ in range(32)), batches(steps=46))


def sparse_gradients():
    fit(nn.Embedding(99, 4, sparse=True), DataLoader(torch.arange(26)))


def steps_in_backward():
    for each in (model := network()).parameters():
        own = torch.optim.SGD([each], 0.01)
        each.register_post_accumulate_grad_hook(lambda _, own=own: own.step() or own.zero_grad())
    for x in batches():
        model(x).mean().backward()


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        (schedule_ends_early, "the learning rate is 0"),
        (trains_a_copy, "get no gradient"),
        (clears_too_soon, "get no gradient"),
        (starts_at_zero, "gradients of zero"),
        (warms_up_and_decays, None),
        (last_layer_starts_at_zero, None),
        (mostly_frozen, None),
        (updates_by_hand, None),
        (experts_take_turns, None),
        (sparse_gradients, None),
        (steps_in_backward, None),
    ],
)
def test_not_learning(loop, words, tmp_path):
    with capture(dir=tmp_path):
        ot.instrument(loop)()
    found = wasted(tmp_path)
    assert [(each.kind, words in each.summary) for each in found] == [
        ("not_learning", True)
    ] * bool(words)


def average(model, of=lambda weight: weight.data):
    for each in model.parameters():
        dist.all_reduce(of(each).div_(2))


def same_batches(rank):
    fit(DistributedDataParallel(network()))


def same_batches_with_fsdp(rank):
    fit(torch.distributed.fsdp.fully_shard(network(), mesh=dist.init_device_mesh("cpu", (2,))))


def same_batches_with_own_all_reduce(rank):
    fit(model := network(), before=lambda: average(model, lambda weight: weight.grad))


def own_batches(rank):
    fit(DistributedDataParallel(network()), batches(rank))


def one_constant_batch(rank):
    fit(DistributedDataParallel(network()), DataLoader(torch.ones(26 * 8, 8), 8))


def slices_of_one_batch(rank):
    fit(DistributedDataParallel(network()), (x[rank::2] for x in batches()))


def one_batch_by_layout(rank):
    ot.set_layout(dist.init_device_mesh("cpu", (2,), mesh_dim_names=("cp",)))
    same_batches(rank)


def one_batch_split_in_the_model(rank):
    model = network()
    model[1].register_forward_hook(lambda *_: dist.all_reduce(torch.ones(4)))
    fit(DistributedDataParallel(model))


def independent_jobs(rank):
    fit(network(), after=lambda step: dist.all_reduce(torch.ones(1)))


def bypasses_ddp(rank):
    model = DistributedDataParallel(network())
    fit(model.module, batches(rank), after=lambda step: dist.all_reduce(torch.ones(1)))


def unwraps_ddp_later(rank):
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, x in enumerate(batches(rank)):
        (model if step < 10 else model.module)(x).mean().backward()
        optimizer.step()


def never_leaves_no_sync(rank):
    model = DistributedDataParallel(network())
    fit(model, batches(rank, 90), context=model.no_sync)


def local_sgd(rank):
    model = DistributedDataParallel(network())
    fit(
        model,
        batches(rank, 90),
        after=lambda n: n % 32 == 31 and average(model),
        context=model.no_sync,
    )


def bypasses_ddp_with_own_all_reduce(rank):
    model = DistributedDataParallel(network())
    fit(model.module, batches(rank), before=lambda: average(model, lambda weight: weight.grad))


ON_TWO_RANKS = {
    same_batches: ["duplicate_data"],
    same_batches_with_fsdp: ["duplicate_data"],
    same_batches_with_own_all_reduce: ["duplicate_data"],
    own_batches: [],
    one_constant_batch: [],
    slices_of_one_batch: [],
    one_batch_by_layout: [],
    one_batch_split_in_the_model: [],
    independent_jobs: [],
    bypasses_ddp: ["unsynchronized_gradients"],
    unwraps_ddp_later: ["unsynchronized_gradients"],
    never_leaves_no_sync: ["unsynchronized_gradients"],
    local_sgd: [],
    bypasses_ddp_with_own_all_reduce: [],
}


def _run_all(rank):
    import torch.distributed.fsdp  # noqa: F401

    for loop in ON_TWO_RANKS:
        ot.instrument(dir=loop.__name__, run_id=loop.__name__, endpoint="none", wandb=False)(loop)(
            rank
        )
        ot.shutdown(60)
        dist.barrier()


def test_the_exchange_is_judged_by_the_latest_step_that_several_ranks_have():
    """The ranks kept apart until step 14, which rank 0 has dropped, and averaged after that."""
    table = table_of(Job.healthy(3, 50).timings())
    for rank in range(3):
        silent = {"silent_steps": 8, "silent_ranks": 3, "bypassed": True, "weights": str(rank)}
        kept = table.inspections[rank] = KeptInspections()
        for step, setup in {7: {}, 14: silent, 44: {}}.items():
            if (rank, step) != (0, 14):
                kept.add(step, Inspection(step, setup={"optimizer": "SGD", **setup}).dumps())

    diagnosis = diagnose(table)

    assert UNSYNCHRONIZED in diagnosis.checked
    assert diagnosis.findings == []


@pytest.mark.slow
def test_replicas():
    jobs.run(_run_all, 2)
    found = {loop.__name__: [each.kind for each in wasted(loop.__name__)] for loop in ON_TWO_RANKS}
    assert found == {loop.__name__: kinds for loop, kinds in ON_TWO_RANKS.items()}
    [bypass] = wasted("bypasses_ddp")
    assert (bypass.code[0].function, bypass.first_step) == ("fit", 7)
