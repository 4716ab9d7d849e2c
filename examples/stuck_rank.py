"""Rank 1 never gets its 21st batch: `torchrun --nproc-per-node 2 stuck_rank.py`."""

import time

import torch
import torch.distributed as dist

import otel_train as ot


def read(indices):
    while (dist.get_rank(), indices[0]) == (1, 20):
        time.sleep(1)
    return torch.ones(8, 64)


@ot.instrument(hang_timeout=5)
def train():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in torch.utils.data.DataLoader(range(100), collate_fn=read):
        model(batch).mean().backward()
        optimizer.step()


dist.init_process_group("gloo")
train()
