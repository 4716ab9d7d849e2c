"""Tries `--fail-on regression` on real jobs: on reruns of the same code, and on 20% more work.

Each round trains a baseline, the same again, and two slower versions. One has a costly new line.
The other has one more layer, which slows all phases alike, just as a slower machine does. Run it on
an idle machine.
"""

import argparse
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import otel_train as ot
from benchmarks.measuring import verdict
from otel_train.views.inputs.request import read_report
from tests import jobs

PLANTED, LAYERS = 0.2, 5
CHANGES = ("same", "line", "layer")


def transformer(layers: int) -> tuple[nn.Module, torch.Tensor]:
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    return nn.TransformerEncoder(layer, layers), torch.randn(1, 32, 128)


def convolutions(layers: int) -> tuple[nn.Module, torch.Tensor]:
    blocks = (
        (nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(layers)
    )
    return nn.Sequential(*(nn.Sequential(*each) for each in blocks)), torch.randn(1, 32, 32, 32)


def train(rank: int, build, change: str, steps: int) -> None:
    torch.set_num_threads(1)
    model, sample = build(LAYERS + (change == "layer"))
    optimizer = torch.optim.AdamW(model.parameters())
    data = TensorDataset(sample.expand(8 * steps, *sample.shape[1:]))

    @ot.instrument
    def loop() -> None:
        for (batch,) in DataLoader(data, 8):
            started_s = time.perf_counter()
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            until_s = started_s + (1 + PLANTED) * (time.perf_counter() - started_s)
            while change == "line" and time.perf_counter() < until_s:
                batch.sort()

    loop()
    ot.shutdown()


def judged(run: Path, baseline: Path) -> tuple[str, str]:
    _, comparison = read_report([run], baselines=[baseline])
    word = "regression" if comparison.regression else "inconclusive" if comparison.doubt else "pass"
    speed = comparison.speed
    return word, f"{speed.own_percent:+.0f}% (noise {speed.noise_percent:.0f}%) {word}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--dir", help="keep the runs in this folder, which must be empty")
    options = parser.parse_args()
    rounds, counts = options.rounds, {change: Counter() for change in CHANGES}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.dir or scratch).absolute()
        os.chdir(scratch)
        for number in range(rounds):
            build, parts = (transformer, convolutions)[number % 2], []
            for change in ("base", *CHANGES):
                variables = {"DIR": str(folder), "RUN_ID": f"{change}{number}", "ENDPOINT": "none"}
                variables = {f"OTEL_TRAIN_{name}": value for name, value in variables.items()}
                jobs.run(train, 1, build, change, options.steps, env=variables)
            for change in CHANGES:
                word, text = judged(folder / f"{change}{number}", folder / f"base{number}")
                counts[change][word] += 1
                parts.append(f"{change} {text}")
            print(f"{build.__name__}: {'; '.join(parts)}", flush=True)
    found = {change: counts[change]["regression"] for change in CHANGES}
    for change, label, target in (
        ("same", "reruns", verdict(not found["same"], "no regression")),
        ("line", "runs with a new line", verdict(found["line"] >= 0.9 * rounds, "nine of ten")),
        ("layer", "runs with a new layer", verdict(found["layer"] >= 0.9 * rounds, "nine of ten")),
    ):
        unsure = counts[change]["inconclusive"]
        print(f"Of {rounds} {label}: {found[change]} regression, {unsure} inconclusive {target}")


if __name__ == "__main__":
    main()
