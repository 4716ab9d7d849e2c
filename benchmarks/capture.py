"""Profiles a running job twice, as a user would, and measures what that leaves behind.

The model is small, so on a GPU the launches of kernels set its pace. Those are what CUPTI slows.
"""

import argparse
import json
import multiprocessing
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import nn

import otel_train as ot
from benchmarks.measuring import verdict

QUIET_S = 3.0
"""The job runs this long by itself before the profiles, and after them."""


def job(device: str, folder: Path) -> None:
    torch.set_num_threads(1)
    model = nn.Sequential(*(each for _ in range(20) for each in (nn.Linear(256, 256), nn.GELU())))
    optimizer = torch.optim.AdamW(model.to(device).parameters())
    batch, ends_s = torch.randn(64, 256, device=device), []

    @ot.instrument(dir=folder / "runs", endpoint="none")
    def train() -> None:
        while not (folder / "end").exists():
            loss = (model(batch) - batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
            ends_s.append(time.time())
            if len(ends_s) == 20:
                (folder / "training").touch()

    train()
    ot.shutdown()
    (folder / "ends.json").write_text(json.dumps(ends_s))


def command(*arguments: Any) -> str:
    line = [sys.executable, "-m", "otel_train", *map(str, arguments)]
    return subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout


def step_s(ends_s: list[float], until_s: float) -> float:
    ends_s = [each for each in ends_s if until_s - QUIET_S <= each <= until_s]
    return statistics.median(b - a for a, b in pairwise(ends_s))


def measure(device: str, folder: Path, keep: Path | None) -> bool:
    process = multiprocessing.get_context("spawn").Process(target=job, args=(device, folder))
    process.start()
    try:
        while process.is_alive() and not (folder / "training").exists():
            time.sleep(0.1)
        time.sleep(QUIET_S)
        asked_s = time.time()
        # The second one needs CUPTI to come back after its teardown.
        for _ in range(2):
            headline = command("profile", folder / "runs").splitlines()[0]
            print(f"After {time.time() - asked_s:.0f} s: {headline}")
        time.sleep(QUIET_S + 1)
    finally:
        ended_s = time.time()
        (folder / "end").touch()
        process.join(15)
        process.kill()
        traces = sorted(folder.glob("runs/*/profiles/*/*.gz"))
        for each in traces if keep else ():
            shutil.copy(each, f"{keep}/step-{each.parent.name}-{each.name}")
    ends_s = json.loads((folder / "ends.json").read_text())
    report = json.loads(command("report", "--json", folder / "runs"))
    before_s, after_s = step_s(ends_s, asked_s), step_s(ends_s, ended_s)
    print(f"A step on {device}: {before_s * 1e3:.2f} ms before, {after_s * 1e3:.2f} ms after")
    print(f"  {after_s / before_s - 1:+.1%} {verdict(after_s < 1.05 * before_s, 'under 5%')}")
    print(f"Profiling has cost {report['goodput']['lost_seconds'].get('profiling', 0):.2f} s")
    profiles = [json.loads(command("report", "--json", each))["profiles"][0] for each in traces]
    wanted = "operators" if device == "cpu" else "kernels"
    checks = {
        f"two traces with {wanted}": [bool(each[wanted]) for each in profiles] == [True, True],
        "no stall or hang": not (report["stalls"] or report["hangs"]),
        "the job ends by itself, with status 0": process.exitcode == 0,
    }
    print(*(verdict(met, target) for target, met in checks.items()), sep="\n")
    return all(checks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--keep", type=Path, help="a folder for the traces")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not measure(options.device, Path(folder), options.keep))


if __name__ == "__main__":
    main()
