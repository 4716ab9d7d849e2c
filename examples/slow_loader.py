"""A script with a slow dataset, and no line for otel_train: `otel-train run slow_loader.py`."""

import time

import torch


def decode(index):
    time.sleep(0.01)
    return torch.full((512,), index % 7 / 7)


class Pictures(torch.utils.data.Dataset):
    def __len__(self):
        return 1600

    def __getitem__(self, index):
        return decode(index)


def main():
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    for batch in torch.utils.data.DataLoader(Pictures(), batch_size=16, num_workers=2):
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
