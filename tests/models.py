"""Small real models and loaders."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader

STEP = ("iteration", ["dataloading", "forward", "backward", "optimizer_step"])
BATCH = ("iteration", ["dataloading", "forward"])


def setup():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.ReLU(), nn.Linear(8, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def loader(batches, size=8, delay_s=0.0, **options):
    def collate(samples):
        time.sleep(delay_s)
        return torch.stack(samples)

    data = torch.arange(batches * size * 4.0).reshape(-1, 4).sin()
    return DataLoader(data, size, collate_fn=collate if delay_s else None, **options)


def update(model, optimizer, batch):
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def evaluate(model, batches):
    model.eval()
    with torch.no_grad():
        for batch in batches:
            model(batch)
    model.train()


def weights(model):
    return [parameter.detach().numpy().tobytes() for parameter in model.parameters()]


class Slow(nn.Module):
    """Sleeps in its forward and backward passes."""

    def __init__(self, forward_s=0.0, backward_s=0.0):
        super().__init__()
        self.forward_s, self.backward_s = forward_s, backward_s

    def forward(self, x):
        time.sleep(self.forward_s)
        if x.requires_grad:
            x.register_hook(lambda gradient: time.sleep(self.backward_s))
        return x
