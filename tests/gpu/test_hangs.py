"""Under NCCL a host goes on past the collective that its GPU waits in."""

import pytest
import torch
import torch.distributed as dist

import otel_train as ot
from otel_train.cli.doctor import workload
from tests.gpu.devices import needs_nccl, started
from tests.gpu.test_many_gpus import fsdp2_tp
from tests.hangs.running import AT, TIMEOUT_S, culprits, for_ever, verdict_of


def stuck_in_its_loader(gpu, parallelize, culprit):
    job = workload.Workload(gpu.hardware, parallelize)
    job.train(1)
    load = job._load

    def stalling(indices):
        if (torch.distributed.get_rank(), indices[0]) == (culprit, AT):
            for_ever()
        return load(indices)

    job._load = stalling
    ot.instrument(hang_timeout=TIMEOUT_S)(job.train)(100)


@needs_nccl
def test_on_a_mesh_of_two_dimensions_only_the_stuck_rank_is_blamed(kind):
    with started(kind, 4, stuck_in_its_loader, fsdp2_tp, 2) as job:
        text, report = verdict_of(job)
    [hang] = report["hangs"]
    assert (hang["rank"], hang["kind"], hang["phase"]) == (2, "stuck", "dataloading")
    assert text.startswith(f"Rank 2 got stuck in dataloading at step {AT}, while ranks 0-1, 3 wait")


def waits_in_its_loader(gpu):
    """Each batch's copy waits for the device, so the innocent rank is the one in dataloading."""
    job = workload.Workload(gpu.hardware, workload.ddp)
    job.train(2)
    load, steps = job._load, iter(range(100))

    def copies(indices):
        gpu.cuda.synchronize()
        return load(indices)

    def stalls(*_):
        if (torch.distributed.get_rank(), next(steps)) == (0, AT):
            for_ever()

    job._load = copies
    job.model.module.register_forward_hook(stalls)
    ot.instrument(hang_timeout=TIMEOUT_S)(job.train)(100, reads_loss=False)


@needs_nccl
def test_a_rank_whose_loader_waits_for_its_gpu_is_not_blamed(kind):
    with started(kind, 2, waits_in_its_loader) as job:
        report = verdict_of(job)[1]
    assert culprits(report) == [(0, "stuck", "all_reduce")]
    assert report["hangs"][0]["phase"] == "forward"


def stuck_kernel(gpu, parallelize, phase, reads_loss=True):
    """The last rank's kernel runs for ten minutes."""
    job = workload.Workload(gpu.hardware, *filter(None, [parallelize]))
    job.train(2)
    is_last = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1

    def train():
        job.train(AT)
        job.slow_down(phase if is_last else None, 600)
        job.train(1 if reads_loss else 10_000, reads_loss=reads_loss)

    ot.instrument(hang_timeout=TIMEOUT_S)(train)()


def gpus_blamed(report):
    return [(each["rank"], each["phase"], each["step"], each["on_gpu"]) for each in report["hangs"]]


@needs_nccl
@pytest.mark.parametrize(
    ("parallelize", "phase"), [(workload.ddp, "backward"), (workload.fsdp2, "forward")]
)
def test_a_stuck_kernel_is_named_although_its_host_has_queued_the_collective(
    kind, parallelize, phase
):
    with started(kind, 2, stuck_kernel, parallelize, phase) as job:
        text, report = verdict_of(job)
    assert gpus_blamed(report) == [(1, phase, AT, True)]
    assert text.startswith(f"The GPU of rank 1 got stuck in {phase} at step {AT}, while rank 0")


@pytest.mark.parametrize("reads_loss", [True, False], ids=["host_syncs", "launch_queue_is_full"])
def test_one_gpus_stuck_kernel_has_its_own_phase_and_step(kind, reads_loss):
    with started(kind, 1, stuck_kernel, None, "forward", reads_loss) as job:
        text, report = verdict_of(job)
    assert gpus_blamed(report) == [(0, "forward", AT, True)]
    assert "CUDA_LAUNCH_BLOCKING" in text


def never_returns(gradient):
    for_ever()


def nested_backward(depth):
    """Past 60 passes inside each other, the engine goes on in a thread of its own."""
    root = torch.ones(1, requires_grad=True)
    root.register_hook(lambda g: nested_backward(depth - 1) if depth else never_returns(g))
    root.backward(torch.ones(1))


def stuck_in_a_hook(gpu):
    job = workload.Workload(gpu.hardware)
    job.train(2)

    def train():
        job.train(AT)
        weight = job.model[0].up.weight
        weight.register_hook(never_returns if weight.is_cuda else lambda _: nested_backward(62))
        job.train(1)

    ot.instrument(hang_timeout=TIMEOUT_S)(train)()


def test_a_hook_that_is_stuck_in_autograds_thread_leads_the_stack(kind):
    with started(kind, 1, stuck_in_a_hook) as job:
        text, report = verdict_of(job)
    [hang] = report["hangs"]
    assert (hang["phase"], hang["on_gpu"]) == ("backward", False)
    assert hang["code"][0]["function"] == "for_ever"
    assert hang["stack"].startswith("Thread autograd:")
    assert "in never_returns" in text
