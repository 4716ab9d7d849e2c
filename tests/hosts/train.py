"""The job of these tests: `train.py STEPS SLOW_HOST`."""

import os
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import otel_train as ot

STEP_S, DELAY_S, SAVE_EVERY = 0.1, 0.1, 10

# Linux has one wall clock for all namespaces, so a host's error is put into Python's.
real_ns, ahead_ns = time.time_ns, int(os.environ["CLOCK_AHEAD_S"]) * 10**9
time.time_ns, time.time = lambda: real_ns() + ahead_ns, lambda: (real_ns() + ahead_ns) / 1e9

steps, slow = int(sys.argv[1]), sys.argv[2] == socket.gethostname()
# The store outlives a restart, and still has the addresses of the ranks before it.
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
store = dist.PrefixStore(str(world_size), store)
timeout = timedelta(seconds=120)
dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=timeout)

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
model.module.register_forward_hook(lambda *_: time.sleep(STEP_S))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def load(indices):
    time.sleep(DELAY_S * slow)
    return indices[0], torch.ones(1, 4)


@ot.instrument
def train(saved=Path("saved")):
    ot.set_step(first := int(saved.read_text()) if saved.exists() else 0)
    for step, x in torch.utils.data.DataLoader(range(first, steps), collate_fn=load):
        model(x).sum().backward()
        optimizer.step()
        if rank == 0:
            with open("steps", "a") as truth:
                print(world_size, step, time.monotonic(), file=truth)
            if (step + 1) % SAVE_EVERY == 0:
                Path("saving").write_text(str(step + 1))
                os.replace("saving", saved)


train()
dist.destroy_process_group()
