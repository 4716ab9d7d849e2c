"""What one call of a decorated function costs, beside its steps."""

import statistics
import tempfile
import time
from collections.abc import Callable

from benchmarks.measuring import in_new_process, verdict
from benchmarks.sink import sink
from benchmarks.step import Work

BLOCKS, CALLS, STEPS = 10, 200, 2
"""Blocks of calls with and without the decorator take turns."""
TARGET_MS = 3


def measure(url: str) -> None:
    import otel_train as ot

    def timed_ms(function: Callable[[], object]) -> float:
        start = time.perf_counter()
        function()
        return (time.perf_counter() - start) * 1000

    work = Work(STEPS)
    with tempfile.TemporaryDirectory() as folder:
        traced = ot.instrument(endpoint=url, dir=folder)(work.train)
        work.train()
        first = timed_ms(traced)
        plain, calls = [], []
        for _ in range(BLOCKS):
            plain += [timed_ms(work.train) for _ in range(CALLS)]
            calls += [timed_ms(traced) for _ in range(CALLS)]
            ot.flush(60)
        ot.shutdown(60)
    median = statistics.median(calls) - statistics.median(plain)
    mean = statistics.mean(calls) - statistics.mean(plain)
    print(f"A decorated function of {STEPS} steps, called {len(calls):,} times: ms added to each")
    print(f"  median: {median:.1f} {verdict(median < TARGET_MS, f'{TARGET_MS} ms')}")
    print(f"  mean: {mean:.1f} {verdict(mean < TARGET_MS, 'the same')}")
    print(f"  the longest: {max(calls):.0f}; the first, which starts the run: {first:.0f}")


def main() -> None:
    with sink() as receiver:
        in_new_process(measure, receiver.url)
        if receiver.take_count() < 5 * STEPS * CALLS * BLOCKS:
            raise SystemExit("not all spans were delivered")


if __name__ == "__main__":
    main()
