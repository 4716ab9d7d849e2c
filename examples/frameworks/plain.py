"""A script that knows nothing of tracing.

otel-train run examples/frameworks/plain.py
torchrun --nproc-per-node 2 -m otel_train run examples/frameworks/plain.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 1))
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
inputs = torch.randn(2560, 32)

for x, y in DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=64):
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()

if dist.is_initialized():
    dist.destroy_process_group()
