"""Plants a fault in a real job, and checks that the report finds it."""

import secrets
import tempfile
from pathlib import Path
from typing import Any

import torch.distributed as dist

import otel_train as ot
from otel_train.base import schema
from otel_train.cli.doctor import workload
from otel_train.cli.doctor.results import Grade, Result, Results, attempt, judged
from otel_train.cli.doctor.workload import Workload
from otel_train.cli.ranks import Hardware
from otel_train.diagnose import wording
from otel_train.store.reader.run import read_run
from otel_train.testing import capture
from otel_train.views.summary import RunReport

STEPS = 20
DELAY_S = 0.06
LAYOUTS = {"DDP": workload.ddp, "FSDP2": workload.fsdp2}
FAULTS = {
    "no fault": None,
    "slow loader": schema.DATALOADING,
    "slow forward": schema.FORWARD,
    "slow backward": schema.BACKWARD,
}


def stragglers(hardware: Hardware, peers: Any) -> Results:
    """Plant a slow rank in each layout, and check that the report names it.

    All ranks call this, and rank 0's results count. `peers` is a gloo group of them all.
    """
    results = {}
    for layout in LAYOUTS:
        for fault, phase in FAULTS.items():
            results[f"{layout}, {fault}"] = attempt(_straggler, hardware, layout, phase, peers)
    return results


def idle_gpu(hardware: Hardware) -> Result:
    job = Workload(hardware)
    job.slow_down(schema.DATALOADING, DELAY_S)
    report = reported(job.train, None, STEPS)
    assert report is not None
    for finding in report.diagnosis.findings:
        if finding.kind == "gpu_idle":
            return judged(finding.phase == schema.DATALOADING, finding.summary)
    return Result(Grade.FAILED, f"a loader of {wording.duration(DELAY_S)} was not found")


def reported(train: Any, peers: Any, *args: Any, **kwargs: Any) -> RunReport | None:
    """Trace a call of `train`. With `peers`, rank 0 returns the report of all ranks, which need
    not share a disk. Without, each returns its own."""
    run_id = [secrets.token_hex(4)]
    if peers is not None:
        dist.broadcast_object_list(run_id, group=peers)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with capture(dir=folder, run_id=run_id[0], clock="auto", skip_first_steps=2):
            ot.instrument(train)(*args, **kwargs)
        if peers is None:
            return RunReport(read_run(folder))
        own = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.journal")}
        gathered: Any = [None] * peers.size() if peers.rank() == 0 else None
        dist.gather_object(own, gathered, group=peers)
        for name, content in (item for files in gathered or () for item in files.items()):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return RunReport(read_run(folder)) if gathered else None


def _straggler(hardware: Hardware, layout: str, phase: str | None, peers: Any) -> Result:
    job, slow_rank = Workload(hardware, LAYOUTS[layout]), peers.size() - 1
    job.slow_down(phase if peers.rank() == slow_rank else None, DELAY_S)
    if (report := reported(job.train, peers, STEPS)) is None:
        return Result(Grade.OK, "")
    named = report.diagnosis.stragglers
    found = "; ".join(
        f"rank {each.rank} named in {each.phase}, by {wording.duration(each.seconds_per_step)}"
        for each in named[:3]
    )
    found = " ".join([found or "no rank named", *report.diagnosis.doubts])
    if phase is None:
        return judged(not named and not report.diagnosis.doubts, found)
    right = [(each.rank, each.phase) for each in named] == [(slow_rank, phase)]
    planted = f"{wording.duration(DELAY_S)}" + ("" if right else f" on rank {slow_rank}")
    return judged(right, f"{found} (planted: {planted})")
