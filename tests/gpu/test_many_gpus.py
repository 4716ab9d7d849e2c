"""Scenarios on several GPUs. Each runs on the simulator, and on real devices, given enough."""

import gc
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import otel_train as ot
from otel_train.cli.doctor import planted, workload
from otel_train.cli.doctor.workload import WIDTH, Workload
from otel_train.record import readiness
from otel_train.runtime import current
from otel_train.views.document import document
from tests.gpu.devices import needs_nccl, on_ranks, traced
from tests.gpu.test_one_gpu import Graphed, queue_steps

pytestmark = needs_nccl

PHASES = ["dataloading", "forward", "backward", "optimizer_step", "other"]
STEPS = 14
DELAY_S = 0.1
SLOW_RANK = 1


def mesh(hardware, **sizes):
    kind = torch.device(hardware.device).type
    return init_device_mesh(kind, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def hsdp(model, hardware):
    return workload.fsdp2(model, hardware, mesh(hardware, dp_replicate=2, dp_shard=2))


def split_blocks(model, ranks):
    from torch.distributed.tensor import parallel

    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    for block in model:
        parallel.parallelize_module(block, ranks, plan)
    return model


def fsdp2_tp(model, hardware):
    ranks = mesh(hardware, dp_shard=2, tp=2)
    return workload.fsdp2(split_blocks(model, ranks["tp"]), hardware, ranks["dp_shard"])


def fsdp1(model, hardware):
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    blocks = wrap.ModuleWrapPolicy([workload.Block])
    device = torch.device(hardware.device)
    return FullyShardedDataParallel(model, auto_wrap_policy=blocks, device_id=device)


def reported(train, *args, **kwargs):
    """Rank 0 returns the report."""
    report = planted.reported(train, dist.new_group(backend="gloo"), *args, **kwargs)
    return report and document(report)


def named(report):
    return [(each["rank"], each["phase"]) for each in report["stragglers"]]


def each_fault(gpu, parallelize, phases):
    job, reports = Workload(gpu.hardware, parallelize), {}
    for phase in phases:
        job.slow_down(phase if dist.get_rank() == SLOW_RANK else None, DELAY_S)
        if parallelize is fsdp2_tp:
            # Four hosts that share two cores need this long to stay ahead of their GPUs.
            job.seconds = {p: s + 3 * workload.USUAL_S.get(p, 0) for p, s in job.seconds.items()}
        reports[phase] = reported(job.train, STEPS)
    job.seconds = {phase: 2 * seconds for phase, seconds in workload.USUAL_S.items()}
    return reports, reported(job.train, STEPS), reported(job.train, STEPS, reads_loss=False)


@pytest.mark.parametrize(
    ("parallelize", "ranks", "phases"),
    [
        (workload.ddp, 2, PHASES),
        (workload.fsdp2, 4, PHASES),
        (hsdp, 4, PHASES),
        (fsdp2_tp, 4, PHASES),
        (fsdp1, 2, ["dataloading", "backward"]),
    ],
    ids=["ddp", "fsdp2", "hsdp", "fsdp2_tp", "fsdp1"],
)
@pytest.mark.slow
def test_a_straggler_is_named_in_each_phase_and_no_healthy_rank(kind, parallelize, ranks, phases):
    reports, *controls = on_ranks(kind, ranks, each_fault, parallelize, phases)[0]
    assert {phase: named(report)[:1] for phase, report in reports.items()} == {
        phase: [(SLOW_RANK, phase)] for phase in phases
    }
    assert [len(named(report)) for report in reports.values()] == [1] * len(phases)
    assert [(named(report), report["doubts"]) for report in controls] == [([], [])] * 2


def slow_hosts(gpu, phase):
    """Nothing reads a result, so the hosts drift apart. That of rank 1 is 2% slower."""
    job, late = Workload(gpu.hardware, workload.ddp), dist.get_rank() == SLOW_RANK
    job.seconds = {"forward": 0.01, "backward": 0.01}
    pauses_s = {"dataloading": 0.0, "forward": 0.0, phase: 0.1 + 0.002 * late}
    job.model.register_forward_pre_hook(lambda *_: time.sleep(pauses_s["forward"]))

    def train(steps):
        job.seconds["dataloading"] = pauses_s["dataloading"]
        job.train(2)
        time.sleep(0.2 * late)
        job.train(steps, reads_loss=False)

    alike = reported(train, 40)
    pauses_s["dataloading"] += DELAY_S * late
    return alike, reported(train, STEPS)


@pytest.mark.parametrize("phase", ["dataloading", "forward"])
def test_the_last_of_equally_slow_hosts_is_no_straggler(kind, phase):
    alike, slower = on_ranks(kind, 2, slow_hosts, phase)[0]
    [idle] = [finding for finding in alike["findings"] if finding["kind"] != "input_bound"]
    cause = "slow_hook" if phase == "forward" else "gpu_idle"
    assert (named(alike), idle["kind"], idle["phase"]) == ([], cause, phase)
    assert named(slower) == [(SLOW_RANK, "dataloading")]
    assert slower["stragglers"][0]["seconds_per_step"] == pytest.approx(DELAY_S, 0.25)


def pipeline(gpu):
    from torch.distributed import pipelining

    ranks = mesh(gpu.hardware, dp=2, pp=2)
    job = Workload(gpu.hardware)
    job.slow_down("forward" if dist.get_rank() == SLOW_RANK else None, DELAY_S / 2)
    index, device = ranks["pp"].get_local_rank(), torch.device(gpu.device)
    model = workload.fsdp2(job.model, gpu.hardware, ranks["dp"])
    stage = pipelining.PipelineStage(model, index, 2, device, group=ranks["pp"].get_group())
    schedule = pipelining.Schedule1F1B(stage, 2, loss_fn=torch.nn.functional.mse_loss)
    optimizer, batch = torch.optim.SGD(model.parameters()), torch.ones(4, WIDTH, device=device)

    def train():
        for _ in range(STEPS):
            schedule.step(target=batch) if index else schedule.step(batch)
            optimizer.step()
            optimizer.zero_grad()

    return reported(train)


@pytest.mark.slow
def test_a_straggler_in_a_pipeline_is_named(kind):
    assert named(on_ranks(kind, 4, pipeline)[0]) == [(SLOW_RANK, "forward")]


class Spending(torch.nn.Module):
    """Keeps the planted work out of the compiled graph that follows it."""

    def __init__(self, work):
        super().__init__()
        self.work = work

    def forward(self, x):
        self.work()
        return x


def compiled_tp(gpu):
    """Ranks 0 and 1 wait for each other inside a graph, so both look slower than 2 and 3."""
    ranks, delay_s = mesh(gpu.hardware, dp=2, tp=2), [0.0]

    def parallelize(model, hardware):
        [block] = model
        block._spend = lambda phase: None
        block.forward = lambda x: block.down(block.up(x).tanh())
        split_blocks(model, ranks["tp"])
        block.compile(backend="aot_eager")
        last = workload.Block(lambda phase: gpu.work(0.01)).to(hardware.device)
        return torch.nn.Sequential(Spending(lambda: gpu.work(0.05 + delay_s[0])), block, last)

    job, slow = Workload(gpu.hardware, parallelize, blocks=1), dist.get_rank() == SLOW_RANK
    job.optimizer.param_groups[0]["foreach"] = False  # It has both DTensors and plain ones.
    job.slow_down("dataloading" if slow else None, DELAY_S)
    loader = reported(job.train, STEPS)
    job.slow_down(None, 0)
    delay_s[0] = DELAY_S * slow
    return loader, reported(job.train, STEPS)


@pytest.mark.slow
def test_nobody_is_blamed_on_phases_whose_waits_are_inside_a_compiled_graph(kind):
    loader, forward = on_ranks(kind, 4, compiled_tp)[0]
    assert named(loader) == [(SLOW_RANK, "dataloading")]
    assert (named(forward), forward["findings"], forward["status"]) == ([], [], "inconclusive")
    for report in (loader, forward):
        [doubt] = report["doubts"]
        assert "cannot be told from work in forward and backward" in doubt


def compiled_between_collectives(gpu):
    def layers():
        both = torch.nn.Linear(WIDTH, WIDTH), torch.nn.BatchNorm1d(WIDTH)
        return torch.nn.Sequential(torch.nn.Sequential(*both)).to(gpu.device)

    def train(model):
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(5):
            model(torch.ones(4, WIDTH, device=gpu.device)).sum().backward()
            optimizer.step()

    replicated = torch.compile(workload.ddp(layers(), gpu.hardware), backend="eager")
    sharded = layers()
    sharded[0].compile(backend="eager")
    workload.fsdp2(sharded, gpu.hardware)
    captured = traced(lambda: (train(replicated), train(sharded)), f"runs{dist.get_rank()}")[0]
    assert captured.named("collective", step=4, **{"collective.op": "wait_event"})
    return [span["attributes"].get("train.hidden_waits") for span in captured.named("iteration")]


@pytest.mark.slow
def test_compiled_code_whose_collectives_are_outside_its_graphs_hides_nothing(kind):
    assert on_ranks(kind, 2, compiled_between_collectives) == [[None] * 10] * 2


def collectives_in_a_cuda_graph(gpu):
    graphed, total = Graphed(gpu), torch.ones(1, device=gpu.device)
    graphed.job.slow_down("forward" if dist.get_rank() == SLOW_RANK else None, 0.03)

    def train():
        dist.all_reduce(total)
        graphed.warm_up(1)
        with gpu.cuda.graph(graphed.graph):
            graphed.update()
            dist.all_reduce(total)
        for _ in range(STEPS):
            graphed.graph.replay()

    return reported(train)


def test_a_cuda_graph_with_collectives_gives_no_all_clear(kind):
    report = on_ranks(kind, 2, collectives_in_a_cuda_graph)[0]
    assert (report["iterations"], report["status"]) == (1 + STEPS, "inconclusive")
    assert "cannot be told from work in graph_replay, as" in report["doubts"][0]


def warm_up_aside(gpu):
    graphed, total = Graphed(gpu), torch.ones(1, device=gpu.device)

    def train():
        graphed.warm_up(2)
        for _ in range(3):
            dist.all_reduce(total)
            graphed.update()

    captured = traced(train, f"runs{dist.get_rank()}")[0]
    hidden = [span["attributes"].get("train.hidden_waits") for span in captured.named("iteration")]
    return len(captured.named("collective")), hidden


def test_collectives_keep_their_spans_after_a_warm_up_on_a_side_stream(kind):
    assert on_ranks(kind, 2, warm_up_aside) == [(3, [None] * 5)] * 2


def own_side_stream(gpu):
    job, side, total = Workload(gpu.hardware), gpu.cuda.Stream(), torch.ones(1, device=gpu.device)
    job.slow_down("backward" if dist.get_rank() == SLOW_RANK else None, DELAY_S)

    def reduce_and(join):
        def reduce():
            side.wait_stream(gpu.cuda.current_stream())
            with gpu.cuda.stream(side):
                dist.all_reduce(total)
            join()

        job.optimizer.spend = reduce
        return job.train

    def poll():
        while not side.query():
            time.sleep(0.001)

    def unwaited():
        work = dist.all_reduce(total, async_op=True)
        gpu.cuda.synchronize()
        work.wait()

    def wait():
        gpu.cuda.current_stream().wait_stream(side)

    joins = (poll, wait, lambda: (side.synchronize(), wait()))
    reports = [reported(reduce_and(join), STEPS) for join in joins]
    job.optimizer.spend = unwaited
    return [*reports, reported(job.train, STEPS)]


@pytest.mark.slow
def test_a_users_own_overlap_is_followed_or_said_to_be_unseen(kind):
    unseen, *followed = on_ranks(kind, 2, own_side_stream)[0]
    assert (named(unseen), unseen["status"]) == ([], "inconclusive")
    assert [(named(r), r["doubts"]) for r in followed] == [([(SLOW_RANK, "backward")], [])] * 3


def replicated_and_compiled(gpu):
    """Only the backward graph has a collective, which sums the weight's gradient."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    ranks = mesh(gpu.hardware, dp=2)
    local = torch.ones(WIDTH, device=gpu.device, requires_grad=True)

    @torch.compile(backend="aot_eager")
    def model(x):
        weight = DTensor.from_local(local, ranks, [Replicate()], run_check=False)
        return (x * weight.to_local(grad_placements=[Partial()])).sum()

    def train():
        for _ in ot.iterations(range(4)):
            model(torch.ones(WIDTH, device=gpu.device)).backward()

    return traced(train, f"runs{dist.get_rank()}")[0].named("iteration")[-1]["attributes"]


def test_collectives_in_a_compiled_backward_pass_alone_are_noticed(kind):
    assert on_ranks(kind, 2, replicated_and_compiled)[0]["train.hidden_waits"] == "backward"


def barrier_for_a_save(gpu):
    readiness._OVERTAKEN_NS = 300_000_000

    def train():
        queue_steps(gpu, 3, 0.05)
        time.sleep(1.0 * (dist.get_rank() == 0))
        dist.barrier()
        current.session.worker.flush()

    captured = traced(train, f"runs{dist.get_rank()}")[0]
    return [span["attributes"].get("train.loss") for span in captured.named("iteration")]


def test_steps_that_are_queued_before_a_long_barrier_keep_their_values(kind):
    assert on_ranks(kind, 2, barrier_for_a_save)[1] == [0.5, 1.5, 2.5]


def by_the_hosts_clock(gpu):
    job = Workload(gpu.hardware, workload.ddp)
    captured = traced(lambda: job.train(2), f"runs{dist.get_rank()}", clock="host")[0]
    return captured.named("iteration")[-1]["attributes"]["train.hidden_waits"].split(",")


def test_the_hosts_clock_cannot_tell_work_from_waiting(kind):
    assert set(on_ranks(kind, 2, by_the_hosts_clock)[0]) >= set(PHASES)


def many_blocks(gpu):
    job = Workload(gpu.hardware, workload.fsdp2, blocks=100)
    captured = traced(lambda: job.train(2), f"runs{dist.get_rank()}")[0]
    spans = [span for span in captured.spans if span["attributes"].get("train.step") == 1]
    return {span["name"]: span["attributes"] for span in spans if span["name"] != "gc"}


def test_the_waits_of_many_blocks_are_one_number_a_phase(kind):
    step = on_ranks(kind, 2, many_blocks)[0]
    assert step["forward"]["train.wait"] > 0 and step["backward"]["train.wait"] > 0
    assert "collective" not in step and "train.hidden_waits" not in step["iteration"]


def events_in_a_step(gpu):
    def recorded(blocks):
        job = Workload(gpu.hardware, workload.fsdp2, blocks)
        before = gpu.cuda.gpu.calls["cudaEventRecord"]
        job.train(2)
        untraced = gpu.cuda.gpu.calls["cudaEventRecord"] - before
        traced(lambda: job.train(2), f"runs{dist.get_rank()}")
        return (gpu.cuda.gpu.calls["cudaEventRecord"] - before - 2 * untraced) / 2

    gc.disable()
    return (recorded(12) - recorded(2)) / 10


def test_a_block_of_fsdp2_costs_six_events():
    assert on_ranks("simulated", 2, events_in_a_step) == [6, 6]
