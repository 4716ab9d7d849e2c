"""Starts the ranks of the demo and the doctor: on GPUs if each can have one, else on CPUs."""

import multiprocessing
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

GROUP_TIMEOUT = timedelta(minutes=2)


@dataclass(frozen=True, slots=True)
class Hardware:
    device: str = "cpu"
    """Where the tensors are."""
    backend: str = "gloo"
    gpu: bool = False

    @classmethod
    def claim(cls, local_rank: int, local_ranks: int) -> "Hardware":
        """Choose this rank's device, and make it the current one."""
        import torch

        torch.set_num_threads(1)
        if gpus() < local_ranks:
            return cls()
        torch.cuda.set_device(local_rank)
        return cls(f"cuda:{local_rank}", "nccl", gpu=True)


def gpus() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def spawn(function: Callable[..., None], world_size: int, scratch: Path, *args: Any) -> None:
    """Call `function(hardware, scratch, *args)` in new processes, which form a process group."""
    context = multiprocessing.get_context("spawn")
    ranks = [
        context.Process(target=_rank, args=(function, rank, world_size, scratch, args), daemon=True)
        for rank in range(world_size)
    ]
    for process in ranks:
        process.start()
    while any(p.is_alive() for p in ranks) and not any(p.exitcode for p in ranks):
        time.sleep(0.1)
    if any(process.exitcode for process in ranks):
        raise ChildProcessError("a rank failed; its error is above")


def _rank(
    function: Callable[..., None], rank: int, world_size: int, scratch: Path, args: tuple[Any, ...]
) -> None:
    import torch.distributed as dist

    hardware, store = Hardware.claim(rank, world_size), f"file://{scratch / 'store'}"
    dist.init_process_group(hardware.backend, store, GROUP_TIMEOUT, world_size, rank)
    function(hardware, scratch, *args)
    dist.destroy_process_group()
