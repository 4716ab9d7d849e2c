"""Lightning's Trainer on a small regression."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from otel_train.integrations.lightning import TelemetryCallback


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 1))

    def training_step(self, batch):
        x, y = batch
        return nn.functional.mse_loss(self.layers(x), y)

    def validation_step(self, batch):
        return self.training_step(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def batches(count):
    inputs = torch.randn(64 * count, 32)
    return DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=64)


trainer = lightning.Trainer(
    max_epochs=2,
    callbacks=[TelemetryCallback(log_every=10)],
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(Regression(), batches(20), batches(2))
