"""What each rank of a job does in the stack's tests."""

import itertools
import math
import socket
import time

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

import otel_train as ot
from otel_train.runtime import current
from tests.simulator import SimulatedGpu

STEPS = 45
TINY_STEPS = 5000

SLOW_RANK = 2
LOADING_S, SLOW_LOADING_S, FORWARD_S, SAVE_S = 0.02, 0.12, 0.05, 0.3
TOKENS, SAMPLES, CHECKPOINT_BYTES = 1000, 8, 123_456
TRAIN_LOSS, VALIDATION_LOSS = 2.5, 3.5
POWER_CAP = 0x04
THERMAL = 0x40


def released(folder):
    """Whether the test has let the job finish. All ranks agree."""
    flag = torch.tensor(int((folder / "release").exists()))
    dist.all_reduce(flag)
    return bool(flag)


def ddp():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


@ot.instrument
def plain(folder):
    """An ordinary loop, whose loss is NaN on step 5 and infinite on step 6."""
    model, optimizer = ddp()
    for step, batch in enumerate(DataLoader(torch.ones(STEPS, 4))):
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ot.log(loss={5: math.nan, 6: math.inf}.get(step, loss))


@ot.instrument
def endless(folder):
    model, optimizer = ddp()
    for batch in DataLoader(torch.ones(100_000, 4)):
        time.sleep(0.02)
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if released(folder):
            return


@ot.instrument
def one_is_stuck(folder):
    model, optimizer = ddp()
    for step, batch in enumerate(DataLoader(torch.ones(STEPS, 4))):
        time.sleep(3600 if (dist.get_rank(), step) == (1, 5) else 0)
        model(batch).square().mean().backward()
        optimizer.step()


def stuck(folder):
    """Stops for ever in the middle of a step, and of a trace."""
    with ot.training_loop():
        for step in ot.iterations(range(STEPS + 1)):
            with ot.forward():
                time.sleep(3600 if step == STEPS else 0)


def tiny(folder):
    with ot.training_loop():
        for _ in ot.iterations(range(TINY_STEPS)):
            for phase in (ot.forward, ot.backward, ot.optimizer_step):
                with phase():
                    pass


@ot.instrument(log_every=10)
def planted(folder):
    """Known values for every panel. Two ranks make a replica, and one rank loads slowly."""
    rank = dist.get_rank()
    ot.set_layout(replica=rank // 2)
    model, optimizer = ddp()
    checkpoint = folder / f"checkpoint-{rank}"
    with ot.checkpoint_load():
        time.sleep(0.01)
    for step in itertools.count(1):
        with ot.iteration():
            with ot.dataloading():
                time.sleep(SLOW_LOADING_S if rank == SLOW_RANK else LOADING_S)
            with ot.forward():
                time.sleep(FORWARD_S)
                loss = model(torch.ones(1, 4)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            ot.log(loss=TRAIN_LOSS, tokens=TOKENS, samples=SAMPLES)
            if released(folder):
                return
        if step % 30 == 0:
            with ot.validation():
                for _ in ot.iterations(range(2)):
                    time.sleep(0.05)
                    ot.log(loss=VALIDATION_LOSS)
            with ot.checkpoint_save(checkpoint):
                time.sleep(SAVE_S)
                checkpoint.write_bytes(bytes(CHECKPOINT_BYTES))


def on_simulated_gpus(folder):
    rank = dist.get_rank()
    gpu = SimulatedGpu(index=rank, throttle_bits=POWER_CAP | THERMAL * (rank == SLOW_RANK))
    gpu.device.busy_share = lambda window_ns: 0.9
    with gpu.installed():
        if rank == 0:
            register_optimizer_step_post_hook(lambda *_: current.attach().waits.hide())
        planted(folder)
        ot.shutdown(timeout_s=120)


def _on_own_host(prefix):
    name = f"{prefix}{dist.get_rank()}"
    socket.gethostname = lambda: name


def slow_on_host_2(folder):
    _on_own_host("slow")
    on_simulated_gpus(folder)


def stuck_on_host_1(folder):
    _on_own_host("stuck")
    one_is_stuck(folder)


@ot.instrument
def _all_are_stuck(folder):
    model, optimizer = ddp()
    for step, batch in enumerate(DataLoader(torch.ones(STEPS, 4))):
        time.sleep(3600 if step == 5 else 0)
        model(batch).square().mean().backward()
        optimizer.step()


def stuck_on_all_hosts(folder):
    _on_own_host("alike")
    _all_are_stuck(folder)


def main(rank, scenario, folder):
    scenario(folder)
    # These tests are about the stack, not about how long a busy machine takes to deliver.
    ot.shutdown(timeout_s=120)
    dist.barrier()
