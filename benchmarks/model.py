"""The CPU that the decorator adds to a step of a real transformer, with everything included."""

import statistics
import tempfile
import time

from benchmarks.measuring import in_new_process, verdict
from benchmarks.sink import sink

ROUNDS = 150
STEPS = 5
"""In each block. Short blocks in turn cancel the machine's changes of speed."""
TARGET_MS = 0.4


def measure(url: str) -> None:
    import numpy
    import torch
    from torch import nn

    import otel_train as ot
    from otel_train.api.decorator import hooked

    torch.set_num_threads(1)
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 20, enable_nested_tensor=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    loader = torch.utils.data.DataLoader(torch.randn(STEPS + 1, 4, 16))  # type: ignore[arg-type]

    def block(traced: bool) -> float:
        """This thread's median CPU for a step, which leaves out the first."""
        times = []
        for batch in loader:
            loss = model(batch).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if traced:
                ot.log(loss=loss, tokens=4)
            times.append(time.thread_time())
        return float(numpy.median(numpy.diff(times))) * 1000

    def others() -> float:
        return (time.process_time() - time.thread_time()) * 1000

    @ot.instrument
    def uninterrupted() -> float:
        block(True)
        start = others()
        for _ in range(ROUNDS):
            block(True)
        ot.flush()
        return (others() - start) / (ROUNDS * (STEPS + 1))

    with tempfile.TemporaryDirectory() as folder:
        ot.init(endpoint=url, dir=folder)
        background = uninterrupted()
        plain, added = [], []
        with ot.training_loop():
            for turn in range(ROUNDS):
                before = block(False) if turn % 2 else None
                with hooked():
                    traced = block(True)
                plain.append(before or block(False))
                added.append(traced - plain[-1])
        ot.shutdown()
    resampled = numpy.random.default_rng(0).choice(added, (2000, ROUNDS))
    low, high = numpy.quantile(numpy.median(resampled, axis=1), (0.025, 0.975))
    own, step = statistics.median(added), statistics.median(plain)
    print(f"The decorator on a transformer of {len(list(model.modules()))} modules")
    print(f"  training thread: {own:+.3f} ms a step (95% interval {low:+.3f} to {high:+.3f})")
    print(f"  our threads: {background:+.3f} ms a step")
    total = own + background
    met = verdict(total < TARGET_MS, f"{TARGET_MS} ms")
    print(f"  in all: {total:+.3f} ms, {total / step:.1%} of a {step:.1f} ms step {met}")


def main() -> None:
    with sink() as receiver:
        in_new_process(measure, receiver.url)
        if receiver.take_count() < 10 * ROUNDS * (STEPS + 1):
            raise SystemExit("not all spans were delivered")


if __name__ == "__main__":
    main()
