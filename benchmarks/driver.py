"""Our calls of `torch.cuda` in one step, counted on the simulated GPU."""

import logging
import sys
import tempfile
from collections import Counter
from types import FrameType
from typing import Any

import otel_train as ot
from benchmarks.step import Work
from otel_train.sensors.places import is_our_file
from tests.simulator import SimulatedGpu, cuda

STEPS, WARM_UP = 200, 20


def calls_per_step(steps: int = STEPS) -> dict[str, float]:
    """With a loss on the device, which keeps up with the host."""
    work, counts = Work(WARM_UP + steps + 1), Counter[str]()

    def count(frame: FrameType, event: str, _: Any) -> None:
        called = event == "call" and frame.f_globals is vars(cuda) and frame.f_back
        if called and is_our_file(called.f_code.co_filename):
            counts[frame.f_code.co_name] += 1

    def train() -> None:
        for step, (x, y) in enumerate(work.loader):
            if step in (WARM_UP, WARM_UP + steps):
                sys.setprofile(count if step == WARM_UP else None)
            loss = work.loss(work.model(x), y)
            loss.backward()
            ot.log(loss=loss.detach().as_subclass(cuda.DeviceTensor))
            work.optimizer.step()
            work.optimizer.zero_grad()

    with SimulatedGpu().installed(), tempfile.TemporaryDirectory() as folder:
        ot.instrument(endpoint="none", dir=folder)(train)()
        ot.shutdown()
    return {name: total / steps for name, total in counts.most_common()}


def main() -> None:
    # The findings about this job would only be about the counting.
    logging.disable(logging.WARNING)
    counts = calls_per_step()
    print(f"Calls of torch.cuda in a step of five spans and a loss: {sum(counts.values()):.0f}")
    for name, count in counts.items():
        print(f"  {name}: {count:.1f}")


if __name__ == "__main__":
    main()
