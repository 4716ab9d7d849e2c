"""FSDP2, tensor parallelism and pipelines, on two ranks over gloo. Rank 1 is planted slow."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import otel_train as ot
from otel_train.testing import Spans
from tests import jobs
from tests.frameworks.reading import in_updates, updates, values
from tests.models import Slow, loader

DELAY_S = 0.1
STEPS = 3


def mesh(name):
    return dist.device_mesh.init_device_mesh("cpu", (2,), mesh_dim_names=(name,))


def layers(rank):
    torch.manual_seed(0)
    slow = Slow(DELAY_S * rank)
    return nn.Sequential(nn.Linear(4, 8), slow, nn.Linear(8, 4))


def plain_loop(model, loss=lambda output: nn.MSELoss()(output, torch.ones(8, 4))):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train():
        for batch in loader(STEPS):
            loss(model(batch)).backward()
            optimizer.step()
            optimizer.zero_grad()

    return model, train


def fsdp(rank):
    from torch.distributed.fsdp import fully_shard

    model, ranks = layers(rank), mesh("dp_shard")
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=ranks)
    return plain_loop(model)


def tensor_parallel(rank):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return plain_loop(parallel.parallelize_module(layers(rank), mesh("tp"), plan))


def gathering(rank):
    def loss(output):
        dist.all_reduce(output.detach().clone())
        return nn.MSELoss()(output, torch.ones(8, 4))

    return plain_loop(layers(rank), loss)


def compiled_ddp(rank):
    model = layers(0)
    del model[1]
    ddp = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
    return plain_loop(ddp)


def pipeline(rank, name="ScheduleGPipe"):
    from torch.distributed import pipelining

    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(4, 4), Slow(DELAY_S * rank))
    stage = pipelining.PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = getattr(pipelining, name)(stage, 2, loss_fn=nn.MSELoss())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train():
        for batch in loader(STEPS) if rank == 0 else range(STEPS):
            schedule.step(batch) if rank == 0 else schedule.step(target=torch.ones(8, 4))
            optimizer.step()
            optimizer.zero_grad()

    return model, train


def one_forward_one_backward(rank):
    return pipeline(rank, "Schedule1F1B")


def mesh_made_inside(rank):
    model, train = plain_loop(layers(0))
    return model, lambda: (mesh("cp"), train())


def in_the_engines_thread(rank):
    """On a GPU the engine always has threads. On a CPU it takes one past 60 nested passes."""
    from torch.utils.checkpoint import checkpoint

    def nested(x, depth):
        if depth:
            return checkpoint(nested, x, depth - 1, use_reentrant=True) * 1
        if x.requires_grad and torch.is_grad_enabled():
            x.register_hook(wait)
        return x * 1

    def wait(gradient):
        assert threading.current_thread() is not threading.main_thread()
        time.sleep(DELAY_S * rank)
        dist.barrier()

    torch.manual_seed(0)
    return plain_loop(nn.Linear(4, 4), lambda output: nested(output, 62).mean())


# Over gloo, torch 2.7's own 1F1B schedule drops a send and hangs.
PIPELINES = (pipeline,) if torch.__version__ < "2.8" else (pipeline, one_forward_one_backward)
SCENARIOS = (
    fsdp,
    tensor_parallel,
    gathering,
    compiled_ddp,
    *PIPELINES,
    mesh_made_inside,
    in_the_engines_thread,
)


def all_scenarios(rank, folder):
    same = {}
    for scenario in SCENARIOS:
        trained = []
        for decorate in (lambda train: train, ot.instrument(dir=folder / scenario.__name__)):
            model, train = scenario(rank)
            decorate(train)()
            local = [getattr(each, "to_local", each.clone)() for each in model.parameters()]
            trained.append([each.tolist() for each in local])
        ot.shutdown()
        same[scenario.__name__] = trained[0] == trained[1]
    return same


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        results = jobs.run(all_scenarios, 2, folder).results
    assert results == [{scenario.__name__: True for scenario in SCENARIOS}] * 2
    return lambda scenario: jobs.recorded(folder / scenario.__name__)


def layout(captured):
    found = [captured.named("iteration", rank=rank)[-1]["resource"] for rank in (0, 1)]
    assert all(each["train.layout_known"] for each in found)
    return [(each["train.replica"], each["train.pipeline_stage"]) for each in found]


def waited_in(captured: Spans):
    """The spans in which rank 0 waited until the slow rank had slept, in the last step."""
    asleep_ns = captured.named("forward", rank=1, step=STEPS - 1)[0]["start_ns"]
    waits = captured.named("collective", rank=0, step=STEPS - 1)
    late = [wait for wait in waits if wait["end_ns"] > asleep_ns + DELAY_S / 2 * 1e9]
    return {captured.parent(wait)["name"] for wait in late}


@pytest.mark.slow
def test_all_parallel_loops(ran):
    """One test, as they share a job."""
    for scenario in SCENARIOS:
        captured, chunks = ran(scenario), 2 if scenario in PIPELINES else 1
        for rank in (0, 1):
            fetches = 0 if chunks == 2 and rank == 1 else STEPS
            expected = [fetches, chunks * STEPS, chunks * STEPS, STEPS]
            assert in_updates(captured, rank=rank) == expected, scenario
            assert updates(captured, rank=rank) == [0, 1, 2], scenario
        assert not captured.named("validation_loop"), scenario

    assert layout(ran(fsdp)) == [(0, 0), (1, 0)]
    assert layout(ran(tensor_parallel)) == layout(ran(mesh_made_inside)) == [(0, 0), (0, 0)]
    assert layout(ran(pipeline)) == [(0, 0), (0, 1)]

    for scenario in (fsdp, tensor_parallel, gathering):
        assert "forward" in waited_in(ran(scenario)), scenario
    for scenario in PIPELINES:
        assert "iteration" in waited_in(ran(scenario)), scenario
    assert "backward" in waited_in(ran(in_the_engines_thread))

    ddp = ran(compiled_ddp)
    assert values(ddp.named("gradient_sync", rank=0), "step") == [0, 1, 2]
    rebuilds = ddp.named("collective", rank=0, **{"collective.op": "rebuild_buckets"})
    assert values(rebuilds, "step") == [1]
