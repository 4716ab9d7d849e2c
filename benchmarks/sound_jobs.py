"""Ordinary training scripts with nothing wrong and no line for otel_train: `sound_jobs.py NAME`."""

import contextlib
import itertools
import sys
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset


def fit(model, loader, loss_of, epochs=1):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    model.train()
    for _ in range(epochs):
        for batch in loader:
            loss_of(batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def distilgpt2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    ids = AutoTokenizer.from_pretrained(name)(" ".join(topics.values())[:20_000]).input_ids
    model = AutoModelForCausalLM.from_pretrained(name)
    loader = DataLoader(torch.tensor(ids[: 32 * 32]).view(32, 32))
    fit(model, loader, lambda batch: model(batch, labels=batch).loss)


class Pictures(Dataset):
    def __len__(self):
        return 16 * 20

    def __getitem__(self, index):
        picture = torch.rand(1, 3, 96, 96).flip(3)
        return nn.functional.interpolate(picture, 64, mode="bilinear")[0], index % 2


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"hidden_sizes": [32, 64, 128, 256], "depths": [2, 2, 2, 2], "embedding_size": 32}
    model = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))
    loader = DataLoader(Pictures(), 16, shuffle=True, num_workers=2, persistent_workers=True)
    fit(model, loader, lambda batch: model(batch[0], labels=batch[1]).loss, epochs=4)


def huggingface():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(vocab_size=2000, n_embd=128, n_layer=4, n_head=4))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(2000, (8 * 40, 64))]
    every = {"logging_steps": 10, "eval_steps": 40, "save_steps": 40, "eval_strategy": "steps"}
    arguments = TrainingArguments("out", num_train_epochs=2, use_cpu=True, report_to=[], **every)
    Trainer(model, arguments, train_dataset=data, eval_dataset=data[:32]).train()


def encoder():
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 4), nn.Linear(128, 1))


def sequences(batches):
    return DataLoader(TensorDataset(*(torch.randn(16 * batches, 48, n) for n in (128, 1))), 16)


def lightning():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = encoder()

        def training_step(self, batch):
            self.log("loss", loss := nn.functional.mse_loss(self.network(batch[0]), batch[1]))
            return loss

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    lightning.Trainer(max_epochs=3, accelerator="cpu").fit(Task(), sequences(30), sequences(4))


def ddp():
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(torch.distributed.get_rank())
    model = nn.parallel.DistributedDataParallel(encoder())
    fit(model, sequences(40), error_of(model), 2)
    torch.distributed.destroy_process_group()


def error_of(model):
    return lambda batch: nn.functional.mse_loss(model(batch[0]), batch[1])


class Adapted(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.frozen = frozen
        self.a = nn.Linear(frozen.in_features, 8, bias=False)
        self.b = nn.Linear(8, frozen.out_features, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.frozen(x) + self.b(self.a(x))


def lora():
    model = encoder().requires_grad_(False)
    for layer in model[0].layers:
        layer.linear1, layer.linear2 = Adapted(layer.linear1), Adapted(layer.linear2)
    fit(model, sequences(45), error_of(model), 2)


def gan():
    def network(*sizes):
        layers = [nn.Conv2d(a, b, 3, padding=1) for a, b in itertools.pairwise(sizes)]
        return nn.Sequential(*[each for conv in layers for each in (conv, nn.LeakyReLU(0.2))][:-1])

    def update(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    generator, critic = network(8, 32, 32, 3), network(3, 32, 32, 1)
    optimizers = [torch.optim.Adam(each.parameters(), 2e-4) for each in (generator, critic)]
    softplus = nn.functional.softplus
    for real in DataLoader(torch.rand(16 * 90, 3, 24, 24), 16):
        fake = generator(torch.randn(16, 8, 24, 24))
        update(optimizers[1], (softplus(-critic(real)) + softplus(critic(fake.detach()))).mean())
        update(optimizers[0], softplus(-critic(fake)).mean())


def warm_up():
    model = encoder()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    # From 0 and back to it, where the last steps stay.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: max(0, min(step / 30, (82 - step) / 52))
    )
    for batch in sequences(90):
        error_of(model)(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def accumulation():
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(torch.distributed.get_rank())
    model = nn.parallel.DistributedDataParallel(encoder())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for index, batch in enumerate(sequences(3 * 30)):
        is_last = index % 3 == 2
        with contextlib.nullcontext() if is_last else model.no_sync():
            error_of(model)(batch).backward()
        if is_last:
            optimizer.step()
            optimizer.zero_grad()
    torch.distributed.destroy_process_group()


def tensor_parallel():
    from torch.distributed.tensor import parallel

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 8192), nn.GELU(), nn.Linear(8192, 1))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, torch.distributed.init_device_mesh("cpu", (2,)), plan)
    fit(model, sequences(30), error_of(model), 2)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
