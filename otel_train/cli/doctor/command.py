"""Runs the doctor's checks on the ranks that torchrun has started, or on some of its own."""

import logging
import os
import pickle
import platform
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from otel_train.base import schema, settings
from otel_train.base.guard import logger
from otel_train.base.settings import SettingError, Settings
from otel_train.cli import ranks
from otel_train.cli.doctor import planted, surroundings, timing
from otel_train.cli.doctor.results import Grade, Results, attempt, table, worst
from otel_train.cli.ranks import Hardware
from otel_train.diagnose import wording
from otel_train.sensors import cuda, software

LEAST_RANKS = 2


def doctor(directory: Path | None, endpoint: str | None) -> int:
    loaded = settings.load({"dir": directory, "endpoint": endpoint})
    if settings.switched_off():
        raise SettingError("tracing is switched off by a variable, so there is nothing to check")
    launched = "LOCAL_WORLD_SIZE" in os.environ and int(os.environ["WORLD_SIZE"]) >= LEAST_RANKS
    speaks = not launched or os.environ["RANK"] == "0"
    if speaks:
        print("Checking otel_train on this hardware. It takes about a minute.", file=sys.stderr)
    place, results = _under_torchrun(loaded) if launched else _alone(loaded)
    if not speaks:
        return 0
    failed = sum(result.grade is Grade.FAILED for result in results.values())
    print(f"{_versions()}\n{place}\n\n{table(results)}\n")
    print(f"{wording.count(failed, 'check')} failed." if failed else "No check failed.")
    return 1 if failed else 0


def examine(hardware: Hardware, loaded: Settings) -> tuple[str, Results]:
    """Run all checks. Every rank of the process group calls this, and rank 0's answer counts."""
    # The planted faults would be logged as they are found.
    logger.setLevel(logging.ERROR)
    peers: Any = dist.new_group(backend="gloo", timeout=ranks.GROUP_TIMEOUT)
    results = planted.stragglers(hardware, peers)
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (platform.node(), _of_one_rank(hardware, loaded)), peers)
    hosts = wording.count(len({host for host, _ in everyone}), "host")
    place = f"{len(everyone)} ranks on {hosts}, over {hardware.backend}, on {_device(hardware)}."
    return place, results | worst([own for _, own in everyone])


def _of_one_rank(hardware: Hardware, loaded: Settings) -> Results:
    idle = {"idle GPU": attempt(planted.idle_gpu, hardware)} if hardware.gpu else {}
    return idle | {
        # First, as the profiler leaves launches slower.
        "overhead": attempt(timing.overhead, hardware),
        "times against torch.profiler": attempt(timing.against_profiler, hardware),
        "hooks": attempt(surroundings.hooks),
        "GPU sensors": attempt(surroundings.sensors, hardware),
        "folder": attempt(surroundings.folder, loaded),
        "collector": attempt(surroundings.collector, loaded),
    }


def _under_torchrun(loaded: Settings) -> tuple[str, Results]:
    hardware = Hardware.claim(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
    dist.init_process_group(hardware.backend, timeout=ranks.GROUP_TIMEOUT)
    answer = examine(hardware, loaded)
    dist.destroy_process_group()
    return answer


def _alone(loaded: Settings) -> tuple[str, Results]:
    with tempfile.TemporaryDirectory() as scratch:
        ranks.spawn(_spawned, max(LEAST_RANKS, ranks.gpus()), Path(scratch), loaded)
        place, results = pickle.loads(Path(scratch, "answer").read_bytes())
    if ranks.gpus() == 1:
        logger.setLevel(logging.ERROR)
        hardware = Hardware.claim(0, 1)
        results |= _of_one_rank(hardware, loaded)
        place = f"DDP and FSDP2: {place} The rest: on {_device(hardware)}."
    return place, results


def _spawned(hardware: Hardware, scratch: Path, loaded: Settings) -> None:
    answer = examine(hardware, loaded)
    if dist.get_rank() == 0:
        (scratch / "answer").write_bytes(pickle.dumps(answer))


def _device(hardware: Hardware) -> str:
    if not hardware.gpu:
        return "CPUs"
    return str(cuda.describe(cuda.driver().current_device())[schema.GPU_NAME])


def _versions() -> str:
    return (
        f"otel_train {software.own_version()}, torch {torch.__version__}, "
        f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    )
