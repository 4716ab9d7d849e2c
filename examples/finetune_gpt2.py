"""Fine-tunes distilgpt2 on a text file, or on Python's own documentation. One decorator traces it.

pip install transformers
WANDB_MODE=offline torchrun --nproc-per-node 2 examples/finetune_gpt2.py
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import wandb
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer

import otel_train as ot

MODEL = "distilbert/distilgpt2"
LENGTH = 64
BATCH_SIZE = 2
VALIDATION_BATCHES = 3


@ot.instrument(log_every=5)
def train(text: str, steps: int, checkpoint: Path) -> None:
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    leads = dist.get_rank() == 0
    if leads:
        wandb.init(project="otel-train-example")

    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    samples = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)
    sizes = [n * BATCH_SIZE * dist.get_world_size() for n in (steps, VALIDATION_BATCHES)]
    if sum(sizes) > len(samples):
        raise SystemExit(f"The text is too short for {steps} steps.")
    training, held_out = (
        DataLoader(part, BATCH_SIZE, sampler=DistributedSampler(part))
        for part in samples[: sum(sizes)].split(sizes)
    )
    model = DistributedDataParallel(AutoModelForCausalLM.from_pretrained(MODEL).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        batch = batch.to(device)
        loss = model(batch, labels=batch).loss
        ot.log(loss=loss, tokens=batch.numel(), samples=len(batch))  # optional
        return loss

    model.train()
    for step, batch in enumerate(training):
        loss = loss_of(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if leads:
            wandb.log({"loss": loss.item()}, step=step)
            print(f"step {step}: loss {loss.item():.2f}")

    model.eval()
    with torch.no_grad():
        for batch in held_out:
            loss_of(batch)
    if leads:
        torch.save(model.module.state_dict(), checkpoint)
        wandb.finish()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--checkpoint", type=Path, default=Path("distilgpt2.pt"))
    options = parser.parse_args()
    text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
    train(" ".join(text.split()), options.steps, options.checkpoint)
