"""`otel-train demo`: a small transformer on two ranks, one of which has a slow loader."""

import multiprocessing
import secrets
import shlex
import tempfile
import time
from pathlib import Path
from typing import Any

import otel_train as ot
from otel_train import settings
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
    print(f"Training on {WORLD_SIZE} ranks. One of them has a slow loader.", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        _run_ranks(Path(scratch), arguments)
    page = folder / "report.html"
    print(flush=True)
    report(folder, html=page)
    print(
        f"\nThe demo slowed rank {SLOW_RANK}'s loader by {DELAY_S * 1000:.0f} ms a batch. Next:\n"
        f"  In Jaeger: docker compose up -d, then otel-train push {shlex.quote(str(folder))}\n"
        "  In your own training: put @otel_train.instrument on the function with the loop\n"
        f"  In a browser: {page}"
    )


def _run_ranks(scratch: Path, arguments: dict[str, Any]) -> None:
    context = multiprocessing.get_context("spawn")
    ranks = [
        context.Process(target=_rank, args=(rank, scratch, arguments), daemon=True)
        for rank in range(WORLD_SIZE)
    ]
    for process in ranks:
        process.start()
    while any(p.is_alive() for p in ranks) and not any(p.exitcode for p in ranks):
        time.sleep(0.1)
    if any(process.exitcode for process in ranks):
        raise ChildProcessError("a rank of the demo failed; its error is above")


def _rank(rank: int, scratch: Path, arguments: dict[str, Any]) -> None:
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    torch.manual_seed(rank)
    store = f"file://{scratch / 'store'}"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=WORLD_SIZE)
    ot.instrument(log_every=10, wandb=False, **arguments)(_train)(rank, scratch)
    ot.shutdown()
    dist.destroy_process_group()


def _train(rank: int, scratch: Path) -> None:
    """An ordinary loop. Its only line for us is the optional `ot.log`."""
    import torch
    from torch import nn

    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
    network = nn.Sequential(
        nn.Embedding(VOCABULARY, 64), nn.TransformerEncoder(layer, 2), nn.Linear(64, VOCABULARY)
    )
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def loader(batches: int, delay_s: float) -> Any:
        def collate(samples: list[torch.Tensor]) -> torch.Tensor:
            time.sleep(delay_s)
            return torch.stack(samples)

        data: Any = torch.randint(VOCABULARY, (batches * BATCH_SIZE, LENGTH))
        return torch.utils.data.DataLoader(data, BATCH_SIZE, collate_fn=collate)

    def loss_of(tokens: torch.Tensor) -> torch.Tensor:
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
