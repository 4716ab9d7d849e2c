"""A job of two ranks, one of which ends it: `ending_job.py MOMENT WAY RANK STEP LAUNCHER`."""

import atexit
import ctypes
import os
import resource
import signal
import sys
import time

MOMENT, WAY, CULPRIT, STEP, LAUNCHER = sys.argv[1:]
STEPS = 12
"""In each of the two loops."""


def end():
    if WAY == "exception":
        raise ConnectionResetError("NCCL error in gloo/transport, says this rank's own message")
    if WAY == "sys.exit":
        sys.exit(1)
    if WAY == "SystemExit":
        raise SystemExit(1)
    if WAY == "SIGSEGV":
        ctypes.string_at(0)
    if WAY != "hang":
        os.kill(os.getpid(), getattr(signal, WAY))
    open("hangs", "w").close()
    time.sleep(600)


def reach(moment, step=None):
    if (moment, os.environ.get("RANK")) == (MOMENT, CULPRIT) and step in (None, int(STEP)):
        end()


resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
# Exit handlers run in reverse order, so this one comes after the end of the run.
atexit.register(reach, "exit handler")
reach("imports")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

import otel_train as ot  # noqa: E402

step = 0


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        reach("dataloading", step)
        return torch.ones(4)


class Net(torch.nn.Linear):
    def forward(self, x):
        reach("forward", step)
        time.sleep(0.02)
        output = super().forward(x)
        output.register_hook(lambda gradient: reach("backward", step))
        return output


class Optimizer(torch.optim.SGD):
    def step(self):
        reach("optimizer_step", step)
        super().step()


class Saved:
    def __reduce__(self):
        reach("checkpoint_save")
        return dict, ()


def train(model, optimizer):
    global step
    for batch in torch.utils.data.DataLoader(Samples()):
        model(batch).mean().backward()
        optimizer.step()
        reach("other", step)
        if WAY == "early stop" and step == STEPS + STEPS // 2:
            break
        step += 1
    torch.save(Saved(), f"saved-{dist.get_rank()}")
    dist.barrier()


def main(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    reach("before the group")
    dist.init_process_group("gloo")
    reach("set-up")
    model = torch.nn.parallel.DistributedDataParallel(Net(4, 1))
    optimizer = Optimizer(model.parameters(), lr=0.01)
    loop = ot.instrument(train) if int(STEP) % 2 else train
    loop(model, optimizer)
    reach("between loops")
    loop(model, optimizer)
    dist.destroy_process_group()
    reach("last line")
    if WAY == "sys.exit(0)":
        sys.exit(0)


if LAUNCHER == "spawn":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
else:
    main(int(os.environ["RANK"]))
