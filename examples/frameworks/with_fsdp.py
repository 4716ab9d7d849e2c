"""FSDP2 over gloo: torchrun --nproc-per-node 2 examples/frameworks/with_fsdp.py"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import otel_train as ot


@ot.instrument(log_every=10)
def train():
    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("dp_shard",))
    model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 32))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for x in torch.utils.data.DataLoader(torch.randn(1280, 32), batch_size=64):
        nn.functional.mse_loss(model(x), x).backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


train()
