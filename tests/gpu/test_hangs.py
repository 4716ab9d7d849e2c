"""Under NCCL a host goes on past the collective that its GPU waits in."""

import torch

import otel_train as ot
from otel_train.cli.doctor import workload
from tests.gpu.devices import needs_nccl, started
from tests.gpu.test_many_gpus import fsdp2_tp
from tests.hangs.running import AT, TIMEOUT_S, culprits, for_ever, verdict_of

pytestmark = needs_nccl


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


def test_a_rank_whose_loader_waits_for_its_gpu_is_not_blamed(kind):
    with started(kind, 2, waits_in_its_loader) as job:
        report = verdict_of(job)[1]
    assert culprits(report) == [(0, "stuck", "all_reduce")]
    assert report["hangs"][0]["phase"] == "forward"


def stuck_kernel(gpu):
    job = workload.Workload(gpu.hardware, workload.ddp)
    job.train(2)

    def train():
        job.train(AT)
        job.slow_down("forward" if torch.distributed.get_rank() else None, 600)
        job.train(1)

    ot.instrument(hang_timeout=TIMEOUT_S)(train)()


def test_when_all_ranks_have_queued_the_collective_the_network_or_a_device_is_suspected(kind):
    with started(kind, 2, stuck_kernel) as job:
        text, report = verdict_of(job)
    assert (report["status"], report["hangs"]) == ("hang", [])
    assert text.startswith("Every rank got stuck in an all_reduce")
    assert "the network or a device" in text
