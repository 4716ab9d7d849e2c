import argparse
import collections
import os
import time

import deepspeed
import parts
import torch
from deepspeed.utils.timer import SynchronizedWallClockTimer

parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int)
parser.add_argument("--local_rank", type=int, required=True)
options = parser.parse_args()

seconds = collections.Counter()
Timer = SynchronizedWallClockTimer.Timer


def stop(timer, *args, original=Timer.stop, **kwargs):
    """The engine forgets its timers after each step."""
    seconds[timer.name_] += time.time() - timer.start_time
    original(timer, *args, **kwargs)


Timer.stop = stop
# On CPUs it would first spend minutes compiling a faster all-reduce for inference.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
model = parts.Net()
model.second.register_full_backward_pre_hook(lambda *_: time.sleep(parts.USUAL_S))
# The script's timer also holds the measuring of the saved folder, which may take 50 ms.
model.register_state_dict_pre_hook(lambda *_: time.sleep(0.6))
optimizer = torch.optim.Adam(model.parameters())
optimizer.register_step_post_hook(lambda *_: time.sleep(parts.USUAL_S))
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": options.stage, "reduce_bucket_size": 10_000},
    "wall_clock_breakdown": True,
}
engine, _, batches, _ = deepspeed.initialize(
    model=model,
    optimizer=optimizer,
    config=config,
    training_data=torch.utils.data.TensorDataset(torch.randn(320, 16)),
)
if os.path.exists("saved"):
    engine.load_checkpoint("saved")
for (x,) in batches:
    engine.backward(engine(x).square().mean())
    updated = engine.is_gradient_accumulation_boundary()
    engine.step()
    if updated and engine.global_steps % 10 == 0:
        began = time.time()
        engine.save_checkpoint("saved")
        seconds["save"] += time.time() - began
parts.write(steps=engine.global_steps, samples=engine.global_samples, seconds=seconds)
