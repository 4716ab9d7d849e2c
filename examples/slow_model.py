"""A script with a slow model, and no line for otel_train: `otel-train run slow_model.py`."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(16, 32)
        self.head = nn.Linear(32, 1)

    def forward(self, x):
        events = [self.encoder(x[:, t]) for t in range(x.shape[1])]
        return self.head(torch.stack(events, 1).relu().mean(1))


def main():
    model = Model()
    optimizer = torch.optim.Adam(model.parameters())
    for batch in torch.utils.data.DataLoader(torch.randn(1600, 300, 16), batch_size=16):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
