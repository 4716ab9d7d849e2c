import os
import sys
import tempfile
import time

import parts
import ray.train.torch
import torch
from ray.train import Checkpoint, RunConfig, ScalingConfig, report
from torch.distributed import barrier

here = os.getcwd()


def train():
    barrier()
    model = ray.train.torch.prepare_model(parts.Net())
    optimizer = torch.optim.Adam(model.parameters())
    batches = ray.train.torch.prepare_data_loader(
        torch.utils.data.DataLoader(torch.randn(96, 16), 4)
    )
    steps = samples = steps_s = 0
    for _ in range(2):
        began = time.perf_counter()
        for x in batches:
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            steps, samples = steps + 1, samples + len(x)
        steps_s += time.perf_counter() - began
        with tempfile.TemporaryDirectory() as folder:
            torch.save(model.state_dict(), f"{folder}/model.pt")
            torch.save(optimizer.state_dict(), f"{folder}/optimizer.pt")
            size = sum(each.stat().st_size for each in os.scandir(folder))
            report({"steps": steps}, Checkpoint.from_directory(folder))
    parts.write(here, steps=steps, samples=samples, steps_s=steps_s, size=size)


if sys.argv[1:] == ["decorated"]:
    import otel_train

    train = otel_train.instrument(train)
ray.init(num_cpus=3, include_dashboard=False, object_store_memory=100 << 20)
scaling, storage = ScalingConfig(num_workers=2), RunConfig(storage_path=f"{here}/results")
result = ray.train.torch.TorchTrainer(train, scaling_config=scaling, run_config=storage).fit()
assert len(result.best_checkpoints) == 2
