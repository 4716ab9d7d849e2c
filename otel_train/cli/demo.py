"""`otel-train demo`: a small transformer on two ranks, one of which has a slow loader."""

import secrets
import shlex
import tempfile
import time
from pathlib import Path
from typing import Any

import otel_train as ot
from otel_train.base import settings
from otel_train.cli import ranks
from otel_train.cli.report import report

WORLD_SIZE = 2
EPOCHS = 3
BATCHES = 20
BATCH_SIZE = 8
LENGTH = 32
VOCABULARY = 64
SLOW_RANK = 1
DELAY_S = 0.08


def demo(directory: Path | None, endpoint: str | None) -> None:
    run_id = f"demo-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    arguments = {"run_name": "demo", "run_id": run_id, "dir": directory, "endpoint": endpoint}
    folder = settings.run_folder(settings.load(arguments).dir, run_id)
    devices = "GPUs" if ranks.gpus() >= WORLD_SIZE else "CPUs"
    print(
        f"Training on {WORLD_SIZE} ranks, on {devices}. One of them has a slow loader.", flush=True
    )
    with tempfile.TemporaryDirectory() as scratch:
        ranks.spawn(_rank, WORLD_SIZE, Path(scratch), arguments)
    page = folder / "report.html"
    print(flush=True)
    report(folder, html=page)
    print(
        f"\nThe demo slowed rank {SLOW_RANK}'s loader by {DELAY_S * 1000:.0f} ms a batch. Next:\n"
        f"  In Jaeger: docker compose up -d, then otel-train push {shlex.quote(str(folder))}\n"
        "  In your own training: otel-train run python train.py\n"
        f"  In a browser: {page}"
    )


def _rank(hardware: ranks.Hardware, scratch: Path, arguments: dict[str, Any]) -> None:
    import torch

    torch.manual_seed(rank := torch.distributed.get_rank())
    ot.instrument(log_every=10, wandb=False, **arguments)(_train)(rank, hardware.device, scratch)
    ot.shutdown()


def _train(rank: int, device: str, scratch: Path) -> None:
    """An ordinary loop. Its only line for us is the optional `ot.log`."""
    import torch
    from torch import nn

    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
    network = nn.Sequential(
        nn.Embedding(VOCABULARY, 64), nn.TransformerEncoder(layer, 2), nn.Linear(64, VOCABULARY)
    )
    model = nn.parallel.DistributedDataParallel(network.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def loader(batches: int, delay_s: float) -> Any:
        def collate(samples: list[torch.Tensor]) -> torch.Tensor:
            time.sleep(delay_s)
            return torch.stack(samples)

        data: Any = torch.randint(VOCABULARY, (batches * BATCH_SIZE, LENGTH))
        return torch.utils.data.DataLoader(data, BATCH_SIZE, collate_fn=collate)

    def loss_of(tokens: torch.Tensor) -> torch.Tensor:
        tokens = tokens.to(device)
        successors = (tokens + 1) % VOCABULARY
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), successors.flatten())
        ot.log(loss=loss, tokens=tokens.numel(), samples=len(tokens))
        return loss

    training, held_out = loader(BATCHES, DELAY_S if rank == SLOW_RANK else 0), loader(4, 0)
    for epoch in range(EPOCHS):
        model.train()
        for tokens in training:
            loss_of(tokens).backward()
            optimizer.step()
            optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            losses = [loss_of(tokens).item() for tokens in held_out]
        if rank == 0:
            torch.save(network.state_dict(), scratch / "model.pt")
            loss = sum(losses) / len(losses)
            print(f"  epoch {epoch + 1} of {EPOCHS}: validation loss {loss:.2f}", flush=True)
