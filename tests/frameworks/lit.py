"""A LightningModule and a quiet trainer."""

import torch
from lightning.pytorch import LightningModule, Trainer

from tests.frameworks.language import Language


class Module(LightningModule):
    def __init__(self, fails_in=None):
        super().__init__()
        self.model = Language(fails_in)

    def training_step(self, batch, index):
        return self.model(**batch)["loss"]

    def validation_step(self, batch, index):
        return self.model(**batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class TwoOptimizers(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            self.manual_backward(self.model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.parameters(), lr=0.01) for _ in range(2)]


def trainer(callbacks, devices=1, **options):
    options = {
        "accelerator": "cpu",
        "strategy": "ddp" if devices > 1 else "auto",
        "num_sanity_val_steps": 0,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    } | options
    return Trainer(callbacks=callbacks, devices=devices, **options)
