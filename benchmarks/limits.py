"""Measures stalls, the journal's size, our threads, the cost when off, exits and kills."""

import multiprocessing
import os
import random
import socket
import tempfile
import threading
import time
import timeit
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy

import otel_train as ot
from benchmarks.measuring import in_new_process, spread, verdict
from benchmarks.sink import sink
from otel_train.base.background import is_ours


def step(wait: Callable[[], object]) -> None:
    with ot.iteration():
        for phase in (ot.dataloading, ot.forward, ot.backward, ot.optimizer_step):
            with phase():
                wait()
        ot.log(loss=random.random(), tokens=4096)


def waits_for_the_gil(url: str | None) -> tuple[float, float, float]:
    """At 100 steps a second, the milliseconds that a short torch operation takes.

    Each one gives up the GIL, as in training. Of each step, only the longest counts.
    """
    import torch

    torch.set_num_threads(1)
    matrix, longest = torch.ones(32, 32), []

    def work() -> None:
        end = (now := time.perf_counter()) + 0.0025
        while now < end:
            torch.mm(matrix, matrix)
            previous, now = now, time.perf_counter()
            every.append(now - previous)

    os.environ["OTEL_SDK_DISABLED"] = str(url is None)
    chunks = []
    with tempfile.TemporaryDirectory() as folder:
        ot.init(endpoint=url, dir=folder)
        with ot.training_loop():
            for _ in range(2000):
                every: list[float] = []
                step(work)
                longest.append(max(every))
                chunks.append(numpy.array(every))
        ot.shutdown()
    operations = float(numpy.quantile(numpy.concatenate(chunks), 0.999))
    steps = numpy.quantile(longest[100:], (0.99, 0.999))
    return operations * 1000, float(steps[0]) * 1000, float(steps[1]) * 1000


def journal_bytes() -> float:
    """At ten steps a second, where frames are smallest."""
    with tempfile.TemporaryDirectory() as folder:
        ot.init(endpoint="none", dir=folder)
        with ot.training_loop():
            for _ in range(200):
                step(lambda: time.sleep(random.uniform(0.02, 0.03)))
        ot.shutdown()
        return sum(path.stat().st_size for path in Path(folder).rglob("*.journal")) / 200


def most_threads(url: str) -> list[str]:
    """The names of our threads in a rank 0 that sends spans and metrics, at their most."""
    most: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        ot.init(endpoint=url, dir=folder)
        with ot.training_loop():
            for _ in range(300):
                step(lambda: time.sleep(0.002))
                names = [thread.name for thread in threading.enumerate() if is_ours(thread)]
                most = max(most, names, key=len)
        ot.shutdown()
    return sorted(name.removeprefix("otel_train-") for name in most)


def switched_off() -> tuple[float, float]:
    """Microseconds for a phase, and for `nullcontext`."""
    import torch  # noqa: F401

    os.environ["OTEL_SDK_DISABLED"] = "true"
    ot.init()
    names = {"ot": ot, "nullcontext": nullcontext}
    ours, least = (
        min(timeit.repeat(f"with {call}: pass", globals=names, number=100_000, repeat=15)) * 10
        for call in ("ot.forward()", "nullcontext()")
    )
    return ours, least


def _train(url: str, folder: str, steps: int, last: Any) -> None:
    ot.init(endpoint=url, dir=folder)
    with ot.training_loop():
        for _ in range(steps):
            step(lambda: time.sleep(0.002))
            last.value = time.time()


def exit_s(listening: bool) -> float:
    """From the last step to the end of the process, with a mute collector or none."""
    context = multiprocessing.get_context("spawn")
    with socket.socket() as mute, tempfile.TemporaryDirectory() as folder:
        mute.bind(("127.0.0.1", 0))
        if listening:
            mute.listen()
        last, url = context.Value("d"), f"127.0.0.1:{mute.getsockname()[1]}"
        process = context.Process(target=_train, args=(url, folder, 50, last))
        process.start()
        process.join()
        return time.time() - last.value


def lost_to_a_kill_s(after_s: float) -> float:
    from otel_train.testing import Captured

    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        last = context.Value("d", lock=False)
        process = context.Process(target=_train, args=("none", folder, 10**6, last))
        process.start()
        time.sleep(after_s)
        process.kill()
        process.join()
        kept = Captured().load(Path(folder)).named("iteration")
        return last.value - kept[-1]["end_ns"] / 1e9


def main() -> None:
    with sink() as receiver:
        traced = in_new_process(waits_for_the_gil, receiver.url)
        threads = in_new_process(most_threads, receiver.url)
    plain = in_new_process(waits_for_the_gil, None)
    print("Stalls of the training thread at 100 steps a second, in ms, traced (and untraced)")
    for what, ours, base in zip(
        ("p99.9 of all operations", "p99 of each step's longest", "p99.9 of each step's longest"),
        traced,
        plain,
        strict=True,
    ):
        print(f"  {what}: {ours:.2f} ({base:.2f})")
    print(f"  {verdict(traced[1] < 1, 'p99 under 1 ms')}")
    size = in_new_process(journal_bytes)
    print(f"The journal: {size:.0f} bytes a step {verdict(size < 150, '150')}")
    print(f"Our threads: {len(threads)} ({', '.join(threads)}) {verdict(len(threads) <= 6, '6')}")
    ours, least = in_new_process(switched_off)
    met = verdict(ours < 0.3, "0.3 µs")
    print(f"Switched off: {ours:.2f} µs a phase, {ours / least:.2f} of nullcontext's {met}")
    absent, mute = exit_s(False), exit_s(True)
    met = verdict(max(absent, mute) < 5, "5 s")
    print(f"Exit: {absent:.1f} s with no collector, {mute:.1f} s with a mute one {met}")
    lost = [lost_to_a_kill_s(4 + turn / 6) for turn in range(6)]
    print(f"Lost to SIGKILL: {spread(lost, ' s')} {verdict(max(lost) < 2, '2 s')}")


if __name__ == "__main__":
    main()
