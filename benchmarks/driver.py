"""Our calls of `torch.cuda` in one step, counted on the simulated GPU."""

import logging
import sys
import tempfile
import time
from collections import Counter
from types import FrameType
from typing import Any

import otel_train as ot
from benchmarks.measuring import verdict
from benchmarks.step import Work
from otel_train.sensors.places import is_our_file
from tests.simulator import SimulatedGpu, cuda

STEPS, WARM_UP = 200, 20
TARGET = 35


def calls_per_step(
    steps: int = STEPS, *, host_s: float = 0.0, device_s: float = 0.0
) -> dict[str, float]:
    """Count with a loss on the device. The forward and the backward pass each take the host
    `host_s` more, and each step gives the device `device_s` of work."""
    work, counts, gpu = Work(WARM_UP + steps + 1), Counter[str](), SimulatedGpu()
    if host_s:
        work.model.register_forward_hook(lambda *_: time.sleep(host_s))
        work.model.weight.register_hook(lambda _: time.sleep(host_s))

    def count(frame: FrameType, event: str, _: Any) -> None:
        called = event == "call" and frame.f_globals is vars(cuda) and frame.f_back
        if called and is_our_file(called.f_code.co_filename):
            counts[frame.f_code.co_name] += 1

    def train() -> None:
        for step, (x, y) in enumerate(work.loader):
            if step in (WARM_UP, WARM_UP + steps):
                sys.setprofile(count if step == WARM_UP else None)
            loss = work.loss(work.model(x), y)
            if device_s:
                gpu.work(device_s)
            loss.backward()
            ot.log(loss=loss.detach().as_subclass(cuda.DeviceTensor))
            work.optimizer.step()
            work.optimizer.zero_grad()

    with gpu.installed(), tempfile.TemporaryDirectory() as folder:
        ot.instrument(endpoint="none", dir=folder)(train)()
        ot.shutdown()
    return {name: total / steps for name, total in counts.most_common()}


def main() -> None:
    # The findings about this job would only be about the counting.
    logging.disable(logging.WARNING)
    counts = calls_per_step()
    total = sum(counts.values())
    met = verdict(total <= TARGET, f"{TARGET} calls")
    print(f"Calls of torch.cuda in a step of five spans and a loss: {total:.1f} {met}")
    for name, count in counts.items():
        print(f"  {name}: {count:.1f}")
    ahead = sum(calls_per_step(50, host_s=0.015, device_s=0.035).values())
    print(f"The same in a step of 35 ms, with the host ahead of the device: {ahead:.1f}")


if __name__ == "__main__":
    main()
