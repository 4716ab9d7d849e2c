"""GPT-2 small on a real GPU, eager and compiled: added step time, syncs, and phase times."""

import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.profiler import record_function
from transformers import GPT2Config, GPT2LMHeadModel

import otel_train as ot
from benchmarks.measuring import spread, verdict
from otel_train.cli.doctor.timing import compared
from otel_train.testing import capture

ROUNDS = 10
STEPS = 20


def make_loop(compiled: bool, device: str, config: GPT2Config, shape: tuple[int, int]) -> Any:
    model: Any = GPT2LMHeadModel(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model = torch.compile(model) if compiled else model
    tokens = torch.randint(config.vocab_size, shape, device=device)

    def loop(traced: bool, label: Callable[[str], Any] = nullcontext) -> None:
        for _ in range(STEPS):
            with label("forward"), torch.autocast(device, torch.bfloat16):
                loss = model(tokens, labels=tokens).loss
            with label("backward"):
                loss.backward()
            with label("optimizer_step"):
                optimizer.step()
            optimizer.zero_grad()
            if traced:
                ot.log(loss=loss, tokens=tokens.numel())

    return loop


def seconds(loop: Any, traced: bool) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    loop(traced)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def added_time(loop: Any) -> None:
    with capture():
        traced = ot.instrument(seconds)
        traced(loop, True)
        added = [(traced(loop, True) / seconds(loop, False) - 1) * 100 for _ in range(ROUNDS)]
    met = verdict(statistics.median(added) < 0.3, "0.3%")
    print(f"  added step time: {spread(added, '%', 2)} {met}")


def syncs(loop: Any) -> None:
    """The model's own code may synchronize, so this compares the counts."""
    counts = []
    torch.cuda.set_sync_debug_mode("warn")
    for traced in (False, True):
        with capture(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            (ot.instrument(loop) if traced else loop)(traced)
        counts.append(sum("synchroniz" in str(each.message) for each in caught))
    torch.cuda.set_sync_debug_mode("default")
    met = verdict(counts[1] <= counts[0], "none of ours")
    print(f"  device syncs: {counts[1]}, untraced {counts[0]} {met}")


def phase_times(loop: Any) -> None:
    """Against the time from the first to the last kernel that the host launched in a phase."""

    def labelled() -> None:
        seconds(lambda traced: loop(traced, record_function), True)

    for phase, (ours, theirs) in compared(labelled, gpu=True).items():
        off = (ours / theirs - 1) * 100
        print(f"  {phase}: {ours * 1000:.2f} ms, {off:+.1f}% {verdict(abs(off) < 2, 'within 2%')}")


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    for compiled in (False, True):
        print(
            f"GPT-2 small, {'compiled' if compiled else 'eager'}, on {torch.cuda.get_device_name()}"
        )
        loop = make_loop(compiled, "cuda", GPT2Config(), (8, 1024))
        loop(False)
        for measure in (added_time, syncs, phase_times):
            measure(loop)


if __name__ == "__main__":
    main()
